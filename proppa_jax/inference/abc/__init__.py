"""Approximate Bayesian computation: keep the parameters whose simulations come close to the data."""
