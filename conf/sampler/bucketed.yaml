pool: 50 # global batches sorted by length together
