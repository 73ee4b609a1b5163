"""Round plans, the compiled round, client state and evaluation."""
