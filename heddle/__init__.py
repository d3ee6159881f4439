"""Heddle trains R-GCN and GraphSAGE on heterogeneous graphs."""
