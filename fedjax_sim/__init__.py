"""A federated-learning simulator in JAX."""
