"""A table's cells, and what they mean: text, ids, numbers, dates and times."""
