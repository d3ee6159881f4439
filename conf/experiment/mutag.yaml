# @package _global_
# The R-GCN paper's settings. data.path is the folder of the graph and its two label files.
defaults:
  - override /model: rgcn
  - override /data: rdf

data:
  labels: {train: trainingSet.tsv, test: testSet.tsv, id: bond, column: label_mutagenic}
model: {input: one_hot, hidden_channels: 16, dropout: 0, num_bases: 30}
sampler: {fanouts: -1}
trainer: {epochs: 50, lr: 0.01, embedding_weight_decay: 5.0e-4}
