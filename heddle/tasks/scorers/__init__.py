"""The ways to score pairs of nodes. The tasks on pairs work with any of them."""
