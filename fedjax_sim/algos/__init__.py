"""Federated algorithms, one to a file, and the parts they share."""
