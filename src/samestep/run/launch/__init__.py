"""Starting a job: whether it has anything to do, what is imported beforehand, and the life of each rank."""
