kind: rgcn
