"""One job: its directory, and on each rank its task, its data and its Trainer."""
