"""`python -m heddle` is `heddle-train`, in the form that `torchrun -m heddle` starts."""

from heddle.main import train

train()
