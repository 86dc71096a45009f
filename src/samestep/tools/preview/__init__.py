"""What the model will get, without training."""
