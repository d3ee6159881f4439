"""Links with times: ranked from candidates, on pair features and embeddings."""
