"""Where a layer's output goes in inference: to the GPU, to the host's memory, or to a file."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from heddle.data.mapped import RowWriter
from heddle.data.placement import HOST
from heddle.engine.memory import output_budget
from heddle.engine.pipeline import Pipeline

AT_ONCE = 2  # Outputs: a layer's and the one it reads, or embeddings and a copy to rank against.


def collect(
    pipeline: Pipeline, parts: Iterator[Tensor], count: int, device: torch.device
) -> Tensor:
    """The `count` rows of one or more parts, on `device` if they fit there."""
    first = next(parts)
    if device != HOST and AT_ONCE * count * first[:1].nbytes <= pipeline.placement.spare:
        out, start = first.new_empty(count, first.shape[1], device=device), 0
        for rows in chain([first], parts):
            out[start : start + len(rows)] = rows
            start += len(rows)
        return out
    writer = RowWriter(count, output_budget(pipeline.settings))
    for rows in chain([first], parts):
        writer.append(rows)
    return writer.finish()
