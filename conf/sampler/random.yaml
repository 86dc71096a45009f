pool: 0
