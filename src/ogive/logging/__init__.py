"""A run's output: checkpoints, logs, progress display and the run directory."""
