"""The flat settings behind the flags, and how they become a Simulation."""
