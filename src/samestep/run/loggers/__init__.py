"""Lightning's loggers, set up so that a resumed run continues the same record."""
