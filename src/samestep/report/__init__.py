"""What a run shows to people: console text, predictions and HTML."""
