"""Where `heddle-train` and `heddle-predict` start, before the slow imports of `cli.py`."""

from heddle.first_run import compiling_ahead


def train() -> None:
    with compiling_ahead("train"):
        from heddle import cli

        cli.train()


def predict() -> None:
    with compiling_ahead("predict"):
        from heddle import cli

        cli.predict()
