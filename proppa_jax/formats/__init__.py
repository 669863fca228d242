"""Model, data, configuration and result files."""
