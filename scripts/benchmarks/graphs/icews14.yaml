# The political events of 2014, in their usual split by time.
edges:
  fact:
    file: {train: train.csv.gz, valid: valid.csv.gz, test: test.csv.gz}
    src: {type: entity, column: head}
    dst: {type: entity, column: tail}
    relation: relation
    time: day
