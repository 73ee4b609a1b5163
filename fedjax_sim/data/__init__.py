"""Federated data: containers, readers, data sets, partitions and splits. Needs no JAX."""
