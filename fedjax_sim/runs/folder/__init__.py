"""A run's folder: what is saved there, and when a run may resume from it."""
