kind: rdf
