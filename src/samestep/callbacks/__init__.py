"""The Lightning callbacks that the runner installs."""
