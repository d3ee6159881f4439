"""Tasks: the seeds, loss, metrics and predictions of each kind of job."""
