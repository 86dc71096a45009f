"""One folder for each task, with its data, its model and its loss."""
