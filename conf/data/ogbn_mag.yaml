kind: pyg
name: OGB_MAG
