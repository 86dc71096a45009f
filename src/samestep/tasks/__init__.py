"""The built-in tasks. Checkpoints store the paths of these modules, so they never move."""
