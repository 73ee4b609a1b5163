"""The run folder's format. Needs no JAX."""
