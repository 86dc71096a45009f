"""Evaluation and logged values. They are summed exactly, so no score depends on the number of ranks."""
