"""The columns that a model reads beside its messages, and the names of all of its inputs."""
