"""`python -m heddle` is `heddle-train`."""

from heddle.cli import train

train()
