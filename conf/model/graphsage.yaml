kind: graphsage
