"""Config checks, starting ranks, and building and running a Trainer."""
