"""Reading a graph from a user's tables, as a `graph.yaml` describes them."""
