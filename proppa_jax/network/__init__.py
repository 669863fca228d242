"""The symbolic reaction network that every method is derived from."""
