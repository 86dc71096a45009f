"""Data sets, their splits and their readers."""
