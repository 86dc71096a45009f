"""What runs beside training: checkpoints, signals, the watchdog and the logs."""
