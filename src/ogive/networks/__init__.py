"""Encoders, heads, policies, and the models composed of them."""
