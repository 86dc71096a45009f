"""What `task.problem` chooses for the image and text tasks."""
