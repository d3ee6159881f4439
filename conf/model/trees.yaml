# @package _global_
# The trees alone. The network in the GNN's place is neither trained nor run, so it is tiny.
model: {kind: trees, hidden_channels: 2, embedding_channels: 1, num_layers: 1, id_embeddings: false}
sampler: {fanouts: 1}
