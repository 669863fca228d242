"""Step rules that fire many reactions at once: tau-leaping, the Langevin equation, and a hybrid."""
