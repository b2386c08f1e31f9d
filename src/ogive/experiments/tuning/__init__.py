"""`ogive.tune`: hyperparameter search."""
