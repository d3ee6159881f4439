graph: cuda
features: cuda
compute: cuda
