pool: 0 # no sorting
