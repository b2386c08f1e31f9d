"""The mathematics of return distributions, as pure functions."""
