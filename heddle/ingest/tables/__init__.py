"""The tables of a graph.yaml, filtered and joined on their ids."""
