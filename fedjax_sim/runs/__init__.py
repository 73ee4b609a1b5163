"""Typed configuration and the run loop."""
