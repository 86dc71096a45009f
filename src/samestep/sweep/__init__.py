"""Several jobs in one directory: grids, Optuna searches and SLURM submission."""
