"""`heddle-init`: a commented `graph.yaml` for a folder of tables or a database."""
