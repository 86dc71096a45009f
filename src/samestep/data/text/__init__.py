"""Tokenising texts once, and padding them for each micro-batch."""
