"""A sample of a forecast's examples, where there are more than training would ever look at.

Epochs and trees draw fewer rows than are kept here, but every example would be stored with the run
and scored at its end. The test split stays whole, so its metrics are those of all its examples.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch

from heddle.data.dataset import SPLITS, TEST, TRAIN, VALID, NodeTarget
from heddle.data.hashing import id_keys, mix
from heddle.runtime import pieces

MOST_EXAMPLES = 1_000_000  # Of training, and of validation.
RARE_SHARE = 0.1  # Of those: what a class keeps at least, if it has so many.
MOST_CLASSES = 32  # With more, no class is favoured.


def thinned(target: NodeTarget, ids: pa.Array, seed: int, notes: list[str]) -> NodeTarget:
    """Each example is drawn by a hash of its id and time, so the order of rows has no say.

    Training keeps more of a rare class, and each of its examples then weighs as many as it stands
    for. Validation gives metrics, so it keeps the same share of every class.
    """
    split, labels = target.split.numpy(), target.labels
    sizes = pieces.count_each(split, len(SPLITS))
    if max(sizes[TRAIN], sizes[VALID]) <= MOST_EXAMPLES:
        return target
    assert target.nodes is not None and target.time is not None
    has_classes = 0 < len(labels.classes) <= MOST_CLASSES
    classes = labels.values.numpy() if has_classes else np.zeros(len(split), np.int8)
    width = len(labels.classes) if has_classes else 1
    counts = np.array([np.bincount(classes[split == s], minlength=width) for s in range(TEST + 1)])
    even = MOST_EXAMPLES / sizes.clip(min=1)[:, None]
    chances = np.maximum(even, RARE_SHARE * MOST_EXAMPLES / counts.clip(min=1)).clip(max=1)
    chances[VALID] = chances[VALID, counts[VALID] > 0].max(initial=0)
    chances[0], chances[TEST] = 0, 1
    keys = mix(id_keys(ids) ^ mix(np.array([seed % 2**64], np.uint64)))

    def drawn(nodes: np.ndarray, time: np.ndarray, part: np.ndarray, of: np.ndarray) -> np.ndarray:
        draws = mix(keys[nodes] ^ mix((time + 0.0).view(np.uint64))) >> np.uint64(11)
        return draws < chances[part, of] * 2.0**53

    kept = pieces.rowwise(drawn, target.nodes.numpy(), target.time.numpy(), split, classes)
    rows = torch.from_numpy(np.flatnonzero(kept))
    columns = {k: v[rows] for k, v in vars(target).items() if isinstance(v, torch.Tensor)}
    is_weighted = np.ptp(chances[TRAIN, counts[TRAIN] > 0]) > 0 if sizes[TRAIN] else False
    if is_weighted:
        weight = torch.from_numpy(1 / chances[split[kept], classes[kept]])
        columns["weight"] = weight * columns.get("weight", 1)
    left = np.bincount(split[kept], minlength=len(SPLITS))
    notes.append(
        f"There are very many examples, so the run keeps a random {left[TRAIN]:,} of the "
        f"{sizes[TRAIN]:,} for training{', weighted by class,' * bool(is_weighted)} and "
        f"{left[VALID]:,} of the {sizes[VALID]:,} for validation. The test keeps all."
    )
    labels = replace(labels, values=labels.values[rows])
    return replace(target, labels=labels, **columns)  # type: ignore[arg-type]
