"""How the ranks' gradients meet."""
