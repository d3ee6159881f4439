"""The fit plan, the training loop, resuming, the run folder and the search."""
