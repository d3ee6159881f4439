"""From a reader to a `Dataset`: the order of the stages below this package, and the cache."""
