"""The checkpoint format, saving, and first weights."""
