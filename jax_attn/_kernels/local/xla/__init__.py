"""Local attention in plain JAX."""
