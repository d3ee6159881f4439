graph: cpu
features: cpu
compute: cpu
