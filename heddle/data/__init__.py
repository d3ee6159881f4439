"""Graphs, their readers and cache, the sampler and the loader."""
