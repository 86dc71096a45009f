pool: 50
