"""Advice in place of a traceback, when memory runs out in spite of the estimate."""

import errno
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from heddle.runtime.errors import HeddleError
from heddle.runtime.host import memory_limit, size

# For each part of a `MemoryEstimate`.
ADVICE = {
    "process": "Most of it is Python and its libraries. Raise the limit, or use fewer ranks.",
    "examples": "Keep fewer examples or only the commoner tags, or set model.history=false.",
    "tables": "Lower model.embedding_channels, or in graph.yaml set `embedding: false` or "
    "`embedding: {min_degree: 5}` on the large node types.",
    "layers": "Lower model.hidden_channels or model.heads, or share weights with a small "
    "model.num_bases.",
    "batch": "Lower sampler.batch_size, sampler.fanouts or "
    "model.hidden_channels; for links, use fewer negatives.",
    "evaluation": "Hold out fewer rows, keep only the commoner classes, or lower "
    "trainer.inference_memory_gb.",
    "pinned": "Use devices.features=cpu or disk, which the ranks share.",
}
# On the host, torch raises a plain RuntimeError.
_TORCH = re.compile("DefaultCPUAllocator|std::bad_alloc|Cannot allocate memory")
_ON_THE_HOST = {
    "training": f"{ADVICE['batch']} {ADVICE['tables']} Or use fewer rows, or more memory.",
    "prediction": "Ask about fewer nodes at once with ids=[...], read the features with "
    "devices.features=disk, or use more memory.",
    "reading": "Use fewer or smaller files, or more memory.",
}


class OutOfMemory(HeddleError):
    pass


def lacks_memory(error: BaseException | None) -> bool:
    """Whether the host's memory running out is this error, or its cause.

    NumPy's and Arrow's errors are kinds of `MemoryError`.
    """
    if error is None:
        return False
    duckdb = sys.modules.get("duckdb")
    return (
        isinstance(error, (MemoryError, getattr(duckdb, "OutOfMemoryException", MemoryError)))
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and bool(_TORCH.search(str(error))))
        or lacks_memory(error.__cause__)
    )


@contextmanager
def memory_advice(work: Literal["training", "prediction", "reading"]) -> Iterator[None]:
    """Also a decorator."""
    try:
        yield
    except OutOfMemory:
        raise
    except Exception as error:
        if (torch := sys.modules.get("torch")) and isinstance(error, torch.OutOfMemoryError):
            advice = ADVICE["batch"] if work == "training" else "Or use devices=cpu."
            message = f"The GPU ran out of memory. Try devices=host_features. {advice}"
            raise OutOfMemory(message) from error
        if not lacks_memory(error):
            raise
        limit = size(memory_limit())
        message = f"Heddle ran out of memory, of which there is {limit}. {_ON_THE_HOST[work]}"
        raise OutOfMemory(message) from error
