"""Sweeps: grids of trials, and comparisons that tune each arm and rerun it over seeds."""
