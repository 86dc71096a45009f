"""The base task, its optimizer step and exact evaluation, and the checkpoint format."""
