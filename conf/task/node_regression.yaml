kind: node_regression
