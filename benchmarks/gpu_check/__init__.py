"""`make check-gpu`: checks results on a real card, and times the engine's choices there."""
