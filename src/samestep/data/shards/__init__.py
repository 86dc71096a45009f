"""WebDataset tar shards: packing, indexing and reading them."""
