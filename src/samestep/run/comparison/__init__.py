"""Comparing runs by the files in their directories. Nothing here imports torch."""
