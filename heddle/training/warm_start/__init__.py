"""`init_from`: a run that starts from another run's model. See docs/refreshing.md."""
