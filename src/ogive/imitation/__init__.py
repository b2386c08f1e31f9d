"""Training that starts from the user's own policy, the baseline, and is compared with it."""
