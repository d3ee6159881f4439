"""A small step runs on one thread."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Below this, a step is some dozens of operations of a tenth of a millisecond each. Idle threads
# sleep between those, and waking them takes as long as they would save.
LEAST_SHARED_WORK = 2_000_000


@contextmanager
def threads_for(work: float) -> Iterator[None]:
    """`work` is the number of values in the step's rows and edges."""
    if work >= LEAST_SHARED_WORK or (before := torch.get_num_threads()) == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
