"""Distributions over a finite, or truncated, set of states."""
