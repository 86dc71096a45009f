"""WebDataset tar shards: packing, indexing and reading them."""

from samestep import released

__getattr__ = released.moved_names(__name__)
