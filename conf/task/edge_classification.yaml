kind: edge_classification
