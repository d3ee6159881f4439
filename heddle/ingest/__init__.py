"""From users' files and databases to a `RawGraph`, and through the cache to a data set."""
