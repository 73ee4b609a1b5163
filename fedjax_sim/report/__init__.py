"""Statistics over run folders. Needs no JAX."""
