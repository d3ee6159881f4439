kind: pyg
