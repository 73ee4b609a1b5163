"""Stages: faults, compression, robust aggregation and privacy, around any method's updates."""
