"""Return distributions fitted to a frozen policy's rollouts, or estimated from a dataset."""
