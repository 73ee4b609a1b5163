"""Rounds other than a synchronous star of equal clients: buffers, graphs and tiers."""
