"""The plan, the cut, the sampler, the data module and the readers."""
