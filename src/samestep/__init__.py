"""A training template whose result does not depend on how many devices it is spread over."""

__version__ = "0.1.0"
