kind: triples
