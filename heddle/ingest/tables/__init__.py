"""From the tables of a graph.yaml to nodes, edges, features and labels."""
