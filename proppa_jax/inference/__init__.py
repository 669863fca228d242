"""Samplers, and the results that they return."""
