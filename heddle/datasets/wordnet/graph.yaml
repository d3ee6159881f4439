# The verb synsets of WordNet 3.0, their lemmas and the synsets they point to.
# Copyright Princeton University; see LICENSE. scripts/build_wordnet.py makes the tables.
nodes:
  verb:
    file: verbs.csv.gz
    delimiter: ","  # The definitions hold semicolons too.
    id: id
    features:
      definition: text
  # lemma, noun and adjective have no file. They take their ids from the edges, and each of their
  # nodes gets a learned embedding.

edges:
  names:
    file: lemmas.csv.gz
    src: {type: lemma, column: lemma}
    dst: {type: verb, column: verb}
  to_verb:
    file: verb_pointers.csv.gz
    src: {type: verb, column: verb}
    dst: {type: verb, column: target}
    relation: pointer  # One relation for each value: to_verb:hypernym, to_verb:antonym, ...
  to_noun:
    file: noun_pointers.csv.gz
    src: {type: verb, column: verb}
    dst: {type: noun, column: target}
    relation: pointer
  to_adjective:
    file: adjective_pointers.csv.gz
    src: {type: verb, column: verb}
    dst: {type: adjective, column: target}
    relation: pointer

predict: {node: verb, column: lexicographer_file, type: category}
