"""`python -m heddle` trains, so that `torchrun -m heddle` works from an installed package."""

from heddle.cli import train

train()
