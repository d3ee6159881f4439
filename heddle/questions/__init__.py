"""From `predict` and the tables to `Examples`: their labels, times and splits. See question.py."""
