"""Figures, tables and terminal output from run folders. Needs no JAX."""
