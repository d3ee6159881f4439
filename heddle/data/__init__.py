"""The graph, its feature tables, the sampler, the loader, and where each is placed."""
