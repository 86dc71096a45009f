"""One small LightningModule for each kind of problem."""
