"""From users' files, databases and graph.yaml to typed tables."""
