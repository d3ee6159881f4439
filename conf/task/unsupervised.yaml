# The objective of the GraphSAGE paper.
kind: unsupervised
decoder: dot
loss: binary
