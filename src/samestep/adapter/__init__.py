"""Running an ordinary LightningModule as a task. It sees what it would see in one process, with the global batch."""
