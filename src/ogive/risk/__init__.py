"""The CVaR budget that an agent observes, and the frontier of its initial values."""
