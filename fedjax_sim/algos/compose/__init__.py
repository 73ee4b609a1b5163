"""Federated averaging, written once, and the Parts by which a method changes it."""
