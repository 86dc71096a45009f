"""What a run gives back: console text, predictions and reports."""
