"""Sweeps: many runs defined by one file, run in parallel locally or on Ray."""
