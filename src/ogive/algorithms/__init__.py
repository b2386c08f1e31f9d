"""One file for each algorithm: its hyperparameters, `init`, and a pure `update`."""
