"""Listing, decoding and augmenting image files."""
