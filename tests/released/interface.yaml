commands: [heddle-train, heddle-predict, heddle-serve, heddle-compare, heddle-init]
names:
  heddle: [HeddleError, Run, load_graph, train]
  heddle.ops: [deduplicate, grouped_matmul, padded_indices, segment_matmul, segment_reduce,
    segment_softmax]
  heddle.models: [Bags, Block, Layer, LayerShape, Needs, RGCNConv, Reduced, RelationEdges,
    root_rows]
  heddle.testing: [check_layer, check_model]
parameters:
  heddle:Run:
  - [run_dir, POSITIONAL_OR_KEYWORD, null]
  - [graph, POSITIONAL_OR_KEYWORD, None]
  - [devices, KEYWORD_ONLY, None]
  - [layer, KEYWORD_ONLY, None]
  heddle:load_graph:
  - [source, POSITIONAL_OR_KEYWORD, null]
  - [target, KEYWORD_ONLY, None]
  heddle:train:
  - [graph, POSITIONAL_ONLY, None]
  - [settings, VAR_KEYWORD, null]
  heddle.ops:deduplicate:
  - [ids, POSITIONAL_OR_KEYWORD, null]
  heddle.ops:grouped_matmul:
  - [inputs, POSITIONAL_OR_KEYWORD, null]
  - [others, POSITIONAL_OR_KEYWORD, null]
  - [biases, POSITIONAL_OR_KEYWORD, None]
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
  heddle.ops:segment_softmax:
  - [inputs, POSITIONAL_OR_KEYWORD, null]
  - [ptr, POSITIONAL_OR_KEYWORD, null]
  heddle.models:Bags:
  - [index, POSITIONAL_OR_KEYWORD, null]
  - [bag_ptr, POSITIONAL_OR_KEYWORD, null]
  - [ptr, POSITIONAL_OR_KEYWORD, null]
  - [host_ptr, POSITIONAL_OR_KEYWORD, null]
  - [dst, POSITIONAL_OR_KEYWORD, null]
  - [roots, POSITIONAL_OR_KEYWORD, null]
  - [by_length, POSITIONAL_OR_KEYWORD, None]
  - [host_edge_ptr, POSITIONAL_OR_KEYWORD, None]
  - [edges, POSITIONAL_OR_KEYWORD, None]
  - [edge_attr, POSITIONAL_OR_KEYWORD, None]
  heddle.models:Block:
  - [bags, POSITIONAL_OR_KEYWORD, null]
  - [dst_ptr, POSITIONAL_OR_KEYWORD, null]
  - [dst_bags, POSITIONAL_OR_KEYWORD, null]
  - [degree, POSITIONAL_OR_KEYWORD, null]
  heddle.models:Layer:
  - [shape, POSITIONAL_OR_KEYWORD, null]
  heddle.models:LayerShape:
  - [in_channels, POSITIONAL_OR_KEYWORD, null]
  - [out_channels, POSITIONAL_OR_KEYWORD, null]
  - [relations, POSITIONAL_OR_KEYWORD, null]
  - [edge_channels, POSITIONAL_OR_KEYWORD, null]
  - [backend, POSITIONAL_OR_KEYWORD, '''auto''']
  heddle.models:Needs:
  - [by_relation, POSITIONAL_OR_KEYWORD, 'True']
  - [reduce, POSITIONAL_OR_KEYWORD, None]
  - [each_edge, POSITIONAL_OR_KEYWORD, 'False']
  - [ordered, POSITIONAL_OR_KEYWORD, 'False']
  - [uses_edges, POSITIONAL_OR_KEYWORD, 'True']
  - [one_hot_rows, POSITIONAL_OR_KEYWORD, None]
  - [gathers, POSITIONAL_OR_KEYWORD, 'False']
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
  heddle.models:Reduced:
  - [bags, POSITIONAL_OR_KEYWORD, null]
  - [roots, POSITIONAL_OR_KEYWORD, null]
  heddle.models:RelationEdges:
  - [src_type, POSITIONAL_OR_KEYWORD, null]
  - [dst_type, POSITIONAL_OR_KEYWORD, null]
  - [edge_index, POSITIONAL_OR_KEYWORD, null]
  - [edge_attr, POSITIONAL_OR_KEYWORD, null]
  heddle.models:root_rows:
  - [source, POSITIONAL_OR_KEYWORD, null]
  - [bags, POSITIONAL_OR_KEYWORD, null]
  heddle.testing:check_layer:
  - [layer, POSITIONAL_ONLY, null]
  - [options, VAR_KEYWORD, null]
  heddle.testing:check_model:
  - [settings, POSITIONAL_OR_KEYWORD, null]
  heddle:Run.predict:
  - [self, POSITIONAL_OR_KEYWORD, null]
  - [graph, POSITIONAL_OR_KEYWORD, None]
  - [drop_relations, KEYWORD_ONLY, ()]
  - [pairs, KEYWORD_ONLY, None]
  - [top_k, KEYWORD_ONLY, None]
  - [relation, KEYWORD_ONLY, None]
  - [ids, KEYWORD_ONLY, None]
  - [at, KEYWORD_ONLY, None]
  - [examples, KEYWORD_ONLY, None]
  - [rows, KEYWORD_ONLY, None]
  heddle:Run.embed:
  - [self, POSITIONAL_OR_KEYWORD, null]
  - [node_type, POSITIONAL_OR_KEYWORD, null]
  - [graph, POSITIONAL_OR_KEYWORD, None]
  - [drop_relations, KEYWORD_ONLY, ()]
  - [ids, KEYWORD_ONLY, None]
  - [at, KEYWORD_ONLY, None]
  heddle:Run.explain:
  - [self, POSITIONAL_OR_KEYWORD, null]
  - [ids, POSITIONAL_OR_KEYWORD, None]
  - [graph, POSITIONAL_OR_KEYWORD, None]
  - [drop_relations, KEYWORD_ONLY, ()]
  - [pairs, KEYWORD_ONLY, None]
  - [relation, KEYWORD_ONLY, None]
  - [at, KEYWORD_ONLY, None]
  - [top, KEYWORD_ONLY, '10']
  heddle:Run.evaluate:
  - [self, POSITIONAL_OR_KEYWORD, null]
  - [graph, POSITIONAL_OR_KEYWORD, None]
  - [drop_relations, KEYWORD_ONLY, ()]
  heddle.models:Layer.forward:
  - [self, POSITIONAL_OR_KEYWORD, null]
  - [sources, POSITIONAL_OR_KEYWORD, null]
  - [block, POSITIONAL_OR_KEYWORD, null]
  heddle.models:Layer.relation_edges:
  - [self, POSITIONAL_OR_KEYWORD, null]
  - [block, POSITIONAL_OR_KEYWORD, null]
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
  model.residual: false
  model.norm: false
  model.label_input: false
  model.id_embeddings: true
  model.history: false
  model.ages: false
  model.frontier: 2048
  model.heads: null
  model.aggr: mean
  model.layer: null
  model.layer_options: {}
  model.num_bases: null
  model.num_blocks: null
  model.input: features
  data.kind: wordnet
  data.cache_dir: null
  data.split_seed: 0
  data.drop_relations: []
  data.symmetric: []
  data.feature_dtype: auto
  data.path: null
  data.order: auto
  data.labels.train: null
  data.labels.valid: null
  data.labels.test: null
  data.labels.id: null
  data.labels.column: null
  data.name: null
  data.target: null
  data.normalize: false
  data.options: {}
  data.ignore: []
  data.scale: 1.0
  task.kind: auto
  task.class_weights: null
  task.num_negatives: null
  task.decoder: distmult
  task.reciprocal: false
  task.negatives: shared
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
  devices.tables: auto
  ops.segment_matmul: auto
  trainer.epochs: 100
  trainer.max_steps: null
  trainer.budget_minutes: null
  trainer.lr: 0.01
  trainer.lr_decay: false
  trainer.decay_steps: null
  trainer.weight_decay: 0.0
  trainer.embedding_lr: null
  trainer.embedding_weight_decay: 0.0
  trainer.average: 0.0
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
  init_from: null
predict:
  run_dir: null
  data.path: null
  data.drop_relations: []
  model.layer: null
  devices.graph: auto
  devices.features: auto
  devices.compute: auto
  devices.tables: auto
  output: null
  embeddings: null
  top_k: null
  relation: null
  pairs: null
  ids: null
  at: null
  examples: null
  evaluate: false
  explain: null
  top: null
serve:
  run_dir: null
  data.path: null
  data.drop_relations: []
  model.layer: null
  devices.graph: auto
  devices.features: auto
  devices.compute: auto
  devices.tables: auto
  host: 127.0.0.1
  port: 8000
  limits.body_bytes: 1048576
  limits.ids: 10000
  limits.explained: 100
  limits.targets: 100000
  limits.waiting: 128
  limits.stop_seconds: 60
options:
  model=auto: {model.kind: auto}
  model=custom: {model.kind: custom}
  model=graphsage: {model.kind: graphsage}
  model=hgt: {model.kind: hgt, model.norm: true}
  model=mlp: {model.kind: mlp}
  model=paths: {model.kind: paths, model.hidden_channels: 32, model.num_layers: 4,
    model.dropout: 0.0, model.residual: true, model.norm: true, sampler.batch_size: 16,
    trainer.epochs: 10, trainer.max_steps: 3000, trainer.lr_decay: true, trainer.log_every: 200,
    report.max_ablations: 6}
  model=pyg: {model.kind: pyg}
  model=rgat: {model.kind: rgat, model.norm: true}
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
  task=link_forecast: {task.kind: link_forecast}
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
  experiment=codex_s_paths: {model.kind: paths, model.hidden_channels: 32, model.num_layers: 4,
    model.dropout: 0.0, model.residual: true, model.norm: true, data.kind: triples,
    task.kind: link_prediction, sampler.batch_size: 16, trainer.epochs: 10, trainer.max_steps: 2000,
    trainer.lr: 0.005, trainer.lr_decay: true, trainer.log_every: 200, report.max_ablations: 6}
  experiment=cora: {model.kind: graphsage, model.aggr: gcn, data.kind: pyg, data.name: Cora,
    data.normalize: true, sampler.fanouts: -1, trainer.epochs: 200, trainer.weight_decay: 0.0005,
    trainer.patience: 50}
  experiment=cora_unsupervised: {model.kind: graphsage, model.hidden_channels: 256,
    model.aggr: gcn, data.kind: pyg, data.name: Cora, data.normalize: true, task.kind: unsupervised,
    task.decoder: dot, task.loss: binary, sampler.fanouts: -1, trainer.epochs: 30,
    trainer.lr: 0.003, trainer.patience: 5}
  experiment=fb15k237: {model.hidden_channels: 192, model.num_layers: 1, model.num_bases: '${heddle_unless:${model.num_blocks},1}',
    data.kind: triples, task.kind: link_prediction, task.num_negatives: 2048, task.decoder: complex,
    task.reciprocal: true, task.penalty: 0.03, sampler.fanouts: 2, trainer.epochs: 12,
    trainer.lr: 0.005, trainer.lr_decay: true, trainer.embedding_lr: 0.01, trainer.eval_every: 4,
    report.max_ablations: 6}
  experiment=fb15k237_paths: {model.kind: paths, model.hidden_channels: 32, model.num_layers: 3,
    model.dropout: 0.0, model.residual: true, model.norm: true, model.frontier: 4096,
    data.kind: triples, task.kind: link_prediction, task.num_negatives: 256, sampler.batch_size: 16,
    trainer.epochs: 10, trainer.max_steps: 3500, trainer.lr: 0.007, trainer.lr_decay: true,
    trainer.log_every: 200, report.max_ablations: 6}
  experiment=inductive: {model.kind: paths, model.hidden_channels: 32, model.num_layers: 6,
    model.dropout: 0.0, model.residual: true, model.norm: true, data.kind: triples,
    task.kind: link_prediction, sampler.batch_size: 16, trainer.epochs: 4, trainer.max_steps: 3000,
    trainer.lr: 0.005, trainer.lr_decay: true, trainer.log_every: 200, report.max_ablations: 6}
  experiment=mutag: {model.hidden_channels: 16, model.dropout: 0.0, model.num_bases: 30,
    model.input: one_hot, data.kind: rdf, data.labels.train: trainingSet.tsv, data.labels.test: testSet.tsv,
    data.labels.id: bond, data.labels.column: label_mutagenic, sampler.fanouts: -1,
    trainer.epochs: 50, trainer.embedding_weight_decay: 0.0005}
  experiment=ogbn_mag:
    model.embedding_channels: 128
    data.kind: pyg
    data.symmetric: [cites]
    data.name: OGB_MAG
    trainer.epochs: 3
  experiment=ratings: {model.num_layers: 1, data.kind: tables, task.kind: edge_regression,
    sampler.fanouts: 50, trainer.epochs: 4, trainer.lr: 0.003}
  experiment=recommend: {model.num_layers: 1, data.kind: tables, task.kind: link_prediction,
    task.num_negatives: 1024, task.decoder: dot, sampler.fanouts: 10, sampler.strategy: recent,
    trainer.epochs: 14, trainer.lr: 0.003, trainer.eval_every: 2}
  experiment=umls: {model.num_layers: 1, model.input_dropout: 0.6, model.output_dropout: 0.1,
    model.num_bases: 4, data.kind: triples, task.kind: link_prediction, task.decoder: complex,
    task.negatives: all, sampler.fanouts: -1, sampler.batch_size: 512, trainer.epochs: 120,
    trainer.lr: 0.005, trainer.lr_decay: true, trainer.patience: null, trainer.eval_every: 5}
  experiment=umls_paths: {model.kind: paths, model.hidden_channels: 32, model.num_layers: 3,
    model.dropout: 0.0, model.residual: true, model.norm: true, data.kind: triples,
    task.kind: link_prediction, task.negatives: all, sampler.batch_size: 16, trainer.epochs: 4,
    trainer.max_steps: 3000, trainer.lr_decay: true, trainer.log_every: 200, report.max_ablations: 6}
  experiment=wn18rr_paths: {model.kind: paths, model.hidden_channels: 32, model.num_layers: 6,
    model.dropout: 0.0, model.residual: true, model.norm: true, model.frontier: 1024,
    data.kind: triples, task.kind: link_prediction, sampler.batch_size: 16, trainer.epochs: 10,
    trainer.max_steps: 2000, trainer.lr_decay: true, trainer.log_every: 200, report.max_ablations: 6}
  recipe=forecast: {model.hidden_channels: 128, model.dropout: 0.2, model.embedding_channels: 32,
    model.residual: true, model.norm: true, model.history: true, model.ages: true,
    sampler.fanouts: 4, sampler.fanout_scope: relation, sampler.batch_size: 256, sampler.strategy: recent,
    trainer.epochs: 40, trainer.lr: 0.002, trainer.average: 0.99, trainer.patience: 5}
  recipe=link_forecast: {model.num_layers: 1, model.dropout: 0.1, model.residual: true,
    model.norm: true, model.history: true, model.ages: true, sampler.fanouts: 8, sampler.fanout_scope: relation,
    sampler.batch_size: 256, sampler.strategy: recent, trainer.epochs: 20, trainer.lr: 0.003,
    trainer.average: 0.98, trainer.patience: 3}
  recipe=none: {}
