"""What is done with a task beside training it: scoring, predicting, exporting and previewing."""
