"""What `task.problem` chooses for the image and text tasks, in place of one class for each sample."""
