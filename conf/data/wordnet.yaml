kind: wordnet
