"""graph.yaml: its schema, and the checks that keep a label from becoming an input."""
