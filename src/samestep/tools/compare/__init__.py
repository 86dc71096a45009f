"""`samestep compare`."""
