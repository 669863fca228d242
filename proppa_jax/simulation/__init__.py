"""Step rules, and the observers that act at output times."""
