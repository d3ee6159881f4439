"""The training loop, inference, checkpoints and run folders."""
