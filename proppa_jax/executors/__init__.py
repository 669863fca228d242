"""Run any step rule over a batch of paths. Executors own the loops and know no chemistry."""
