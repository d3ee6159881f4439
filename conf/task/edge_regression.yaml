kind: edge_regression
