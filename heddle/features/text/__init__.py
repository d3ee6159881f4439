"""Pretrained text models: their files, their use, and the cache of their vectors."""
