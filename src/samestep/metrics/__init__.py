"""The torchmetrics of the built-in tasks."""
