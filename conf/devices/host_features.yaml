# The graph stays with the features, so no id crosses to the GPU.
graph: cpu
features: cpu
compute: cuda
