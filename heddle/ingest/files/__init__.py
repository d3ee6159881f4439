"""File formats: from a file or a data frame to columns of cells."""
