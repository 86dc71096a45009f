"""Running again in the directory of an earlier run: what may differ, and where the run continues."""
