"""Scoring the global model, or each client's own, on a split."""
