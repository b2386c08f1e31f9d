"""Many runs at once: sweeps, hyperparameter tuning and reports."""
