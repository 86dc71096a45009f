"""What a run gives back: console text and predictions."""
