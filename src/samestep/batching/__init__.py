"""Which samples each step holds and which rank loads them. Any layout gives the same global batches."""
