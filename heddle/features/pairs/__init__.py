"""What is known of a pair of nodes, as of a time."""
