"""The training loop, its iterations, and the evaluation and checkpoints between them."""
