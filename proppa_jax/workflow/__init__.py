"""Jobs that are built from whole fits."""
