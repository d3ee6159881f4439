"""What training and prediction share: a model on a graph, and how it is stored."""
