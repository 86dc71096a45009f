"""The samples of a run: its splits, its hold-out, and what its first weights have seen."""
