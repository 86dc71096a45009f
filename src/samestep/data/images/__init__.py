"""Listing, decoding and augmenting image files."""

from samestep import released

__getattr__ = released.moved_names(__name__)
