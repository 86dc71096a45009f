"""Classifying texts, or pairs of texts."""
