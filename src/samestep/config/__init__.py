"""From a command line and conf/, or from a checkpoint, to checked settings."""
