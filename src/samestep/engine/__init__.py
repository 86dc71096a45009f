"""The base task: weighted step, exact metrics, optimizers and the checkpoint format."""
