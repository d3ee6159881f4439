kind: node_classification
