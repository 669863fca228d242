"""Rate equations, the linear noise approximation, moment closure and steady states."""
