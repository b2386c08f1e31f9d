"""Adapters from any supported environment to validated batches of transitions."""
