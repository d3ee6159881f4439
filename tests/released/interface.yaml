commands: [heddle-train, heddle-predict, heddle-compare, heddle-init]
names:
  heddle: [HeddleError, Run, load_graph, train]
  heddle.ops: [deduplicate, padded_indices, segment_matmul, segment_reduce]
  heddle.models: [RGCNConv]
parameters:
  heddle:Run:
  - [run_dir, POSITIONAL_OR_KEYWORD, null]
  - [graph, POSITIONAL_OR_KEYWORD, None]
  - [devices, KEYWORD_ONLY, None]
  heddle:load_graph:
  - [source, POSITIONAL_OR_KEYWORD, null]
  - [target, KEYWORD_ONLY, None]
  heddle:train:
  - [graph, POSITIONAL_ONLY, None]
  - [settings, VAR_KEYWORD, null]
  heddle.ops:deduplicate:
  - [ids, POSITIONAL_OR_KEYWORD, null]
  heddle.ops:padded_indices:
  - [ptr, POSITIONAL_OR_KEYWORD, null]
  heddle.ops:segment_matmul:
  - [inputs, POSITIONAL_OR_KEYWORD, null]
  - [ptr, POSITIONAL_OR_KEYWORD, null]
  - [other, POSITIONAL_OR_KEYWORD, null]
  - [bias, POSITIONAL_OR_KEYWORD, None]
  - [backend, KEYWORD_ONLY, '''auto''']
  heddle.ops:segment_reduce:
  - [inputs, POSITIONAL_OR_KEYWORD, null]
  - [ptr, POSITIONAL_OR_KEYWORD, null]
  - [index, POSITIONAL_OR_KEYWORD, None]
  - [weights, POSITIONAL_OR_KEYWORD, None]
  - [reduce, KEYWORD_ONLY, '''sum''']
  heddle.models:RGCNConv:
  - [in_channels, POSITIONAL_OR_KEYWORD, null]
  - [out_channels, POSITIONAL_OR_KEYWORD, null]
  - [num_relations, POSITIONAL_OR_KEYWORD, null]
  - [num_bases, POSITIONAL_OR_KEYWORD, None]
  - [num_blocks, POSITIONAL_OR_KEYWORD, None]
  - [aggr, POSITIONAL_OR_KEYWORD, '''mean''']
  - [root_weight, POSITIONAL_OR_KEYWORD, 'True']
  - [is_sorted, POSITIONAL_OR_KEYWORD, 'False']
  - [bias, POSITIONAL_OR_KEYWORD, 'True']
  - [flow, KEYWORD_ONLY, '''source_to_target''']
  - [backend, KEYWORD_ONLY, '''auto''']
  heddle:Run.predict:
  - [self, POSITIONAL_OR_KEYWORD, null]
  - [graph, POSITIONAL_OR_KEYWORD, None]
  - [drop_relations, KEYWORD_ONLY, ()]
  - [pairs, KEYWORD_ONLY, None]
  - [top_k, KEYWORD_ONLY, None]
  - [relation, KEYWORD_ONLY, None]
  heddle:Run.embed:
  - [self, POSITIONAL_OR_KEYWORD, null]
  - [node_type, POSITIONAL_OR_KEYWORD, null]
  - [graph, POSITIONAL_OR_KEYWORD, None]
  - [drop_relations, KEYWORD_ONLY, ()]
  heddle.models:RGCNConv.forward:
  - [self, POSITIONAL_OR_KEYWORD, null]
  - [x, POSITIONAL_OR_KEYWORD, null]
  - [edge_index, POSITIONAL_OR_KEYWORD, null]
  - [edge_type, POSITIONAL_OR_KEYWORD, None]
train:
  model.kind: rgcn
  model.hidden_channels: 64
  model.num_layers: 2
  model.dropout: 0.5
  model.input_dropout: 0.0
  model.output_dropout: 0.0
  model.embedding_channels: null
  model.aggr: mean
  model.num_bases: null
  model.num_blocks: null
  model.input: features
  data.kind: wordnet
  data.path: null
  data.name: null
  data.cache_dir: null
  data.split_seed: 0
  data.drop_relations: []
  data.symmetric: []
  data.feature_dtype: auto
  data.labels.train: null
  data.labels.valid: null
  data.labels.test: null
  data.labels.id: null
  data.labels.column: null
  data.target: null
  data.normalize: false
  data.options: {}
  data.scale: 1.0
  task.kind: auto
  task.class_weights: null
  task.decoder: distmult
  task.reciprocal: false
  task.negatives: shared
  task.num_negatives: null
  task.loss: softmax
  task.penalty: 0.0
  task.k: 20
  task.eval_negatives: null
  sampler.fanouts: [25, 20]
  sampler.fanout_scope: total
  sampler.batch_size: 1024
  sampler.strategy: uniform
  sampler.prefetch: null
  devices.graph: auto
  devices.features: auto
  devices.compute: auto
  ops.segment_matmul: auto
  trainer.epochs: 100
  trainer.max_steps: null
  trainer.lr: 0.01
  trainer.lr_decay: false
  trainer.weight_decay: 0.0
  trainer.embedding_lr: null
  trainer.embedding_weight_decay: 0.0
  trainer.patience: 10
  trainer.metric: null
  trainer.precision: fp32
  trainer.evaluate: true
  trainer.eval_every: 1
  trainer.log_every: 50
  trainer.checkpoint_minutes: 10.0
  trainer.checkpoint_steps: null
  trainer.inference_memory_gb: 2.0
  tracking.wandb: true
  tracking.tensorboard: false
  tracking.mode: null
  tracking.project: null
  tracking.entity: null
  tracking.group: null
  tracking.tags: []
  tracking.log_checkpoint: false
  report.enabled: true
  report.mlp: false
  report.max_ablations: 12
  seed: 0
  run_dir: null
  resume: false
predict:
  run_dir: null
  data.path: null
  data.drop_relations: []
  devices.graph: auto
  devices.features: auto
  devices.compute: auto
  output: null
  embeddings: null
  top_k: null
  relation: null
  pairs: null
options:
  model=graphsage: {model.kind: graphsage}
  model=mlp: {model.kind: mlp}
  model=rgcn: {}
  data=ogbn_mag: {data.kind: pyg, data.name: OGB_MAG}
  data=pyg: {data.kind: pyg}
  data=rdf: {data.kind: rdf}
  data=synthetic: {data.kind: synthetic, data.name: mag}
  data=tables: {data.kind: tables}
  data=triples: {data.kind: triples}
  data=wordnet: {}
  task=auto: {}
  task=edge_classification: {task.kind: edge_classification}
  task=edge_regression: {task.kind: edge_regression}
  task=link_prediction: {task.kind: link_prediction}
  task=node_classification: {task.kind: node_classification}
  task=node_regression: {task.kind: node_regression}
  task=unsupervised: {task.kind: unsupervised, task.decoder: dot, task.loss: binary}
  devices=auto: {}
  devices=cpu: {devices.graph: cpu, devices.features: cpu, devices.compute: cpu}
  devices=gpu: {devices.graph: cuda, devices.features: cuda, devices.compute: cuda}
  devices=host_features: {devices.graph: cpu, devices.features: cpu, devices.compute: cuda}
  tracking=none: {tracking.wandb: false}
  tracking=tensorboard: {tracking.wandb: false, tracking.tensorboard: true}
  tracking=wandb: {}
  experiment=aifb: {model.hidden_channels: 16, model.dropout: 0.0, model.input: one_hot,
    data.kind: rdf, data.labels.train: trainingSet.tsv, data.labels.test: testSet.tsv,
    data.labels.id: person, data.labels.column: label_affiliation, sampler.fanouts: -1,
    trainer.epochs: 50}
  experiment=codex_s: {model.hidden_channels: 256, model.num_layers: 1, model.num_bases: 1,
    data.kind: triples, task.kind: link_prediction, task.decoder: complex, task.reciprocal: true,
    task.negatives: all, task.penalty: 0.03, sampler.fanouts: 2, trainer.epochs: 110,
    trainer.lr: 0.003, trainer.lr_decay: true, trainer.embedding_lr: 0.006, trainer.eval_every: 5}
  experiment=cora: {model.kind: graphsage, model.aggr: gcn, data.kind: pyg, data.name: Cora,
    data.normalize: true, sampler.fanouts: -1, trainer.epochs: 200, trainer.weight_decay: 0.0005,
    trainer.patience: 50}
  experiment=cora_unsupervised: {model.kind: graphsage, model.hidden_channels: 256,
    model.aggr: gcn, data.kind: pyg, data.name: Cora, data.normalize: true, task.kind: unsupervised,
    task.decoder: dot, task.loss: binary, sampler.fanouts: -1, trainer.epochs: 30,
    trainer.lr: 0.003, trainer.patience: 5}
  experiment=fb15k237: {model.hidden_channels: 128, model.num_layers: 1, model.output_dropout: 0.2,
    model.num_blocks: 16, data.kind: triples, task.kind: link_prediction, task.reciprocal: true,
    task.num_negatives: 1024, task.penalty: 0.003, sampler.fanouts: 10, trainer.epochs: 8,
    trainer.lr: 0.005, trainer.eval_every: 2, report.max_ablations: 6}
  experiment=mutag: {model.hidden_channels: 16, model.dropout: 0.0, model.num_bases: 30,
    model.input: one_hot, data.kind: rdf, data.labels.train: trainingSet.tsv, data.labels.test: testSet.tsv,
    data.labels.id: bond, data.labels.column: label_mutagenic, sampler.fanouts: -1,
    trainer.epochs: 50, trainer.embedding_weight_decay: 0.0005}
  experiment=ogbn_mag:
    model.embedding_channels: 128
    data.kind: pyg
    data.name: OGB_MAG
    data.symmetric: [cites]
    trainer.epochs: 3
  experiment=ratings: {model.num_layers: 1, data.kind: tables, task.kind: edge_regression,
    sampler.fanouts: 50, trainer.epochs: 4, trainer.lr: 0.003}
  experiment=recommend: {model.num_layers: 1, data.kind: tables, task.kind: link_prediction,
    task.decoder: dot, task.num_negatives: 1024, sampler.fanouts: 10, sampler.strategy: recent,
    trainer.epochs: 14, trainer.lr: 0.003, trainer.eval_every: 2}
  experiment=umls: {model.num_layers: 1, model.input_dropout: 0.6, model.output_dropout: 0.1,
    model.num_bases: 4, data.kind: triples, task.kind: link_prediction, task.decoder: complex,
    task.negatives: all, sampler.fanouts: -1, sampler.batch_size: 512, trainer.epochs: 120,
    trainer.lr: 0.005, trainer.lr_decay: true, trainer.patience: null, trainer.eval_every: 5}
