"""A small compiler from a traced step rule to vector instructions, and its link to XLA."""
