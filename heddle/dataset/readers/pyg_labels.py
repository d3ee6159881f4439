"""The labels and splits of a PyG graph."""

from collections.abc import Sequence

import numpy as np
import torch

from heddle.data.dataset import TEST, TRAIN, VALID, Labels
from heddle.dataset.readers.pyg_store import Store
from heddle.ingest.read_options import ReadOptions
from heddle.runtime.errors import HeddleError

PART_NAMES = {TRAIN: ("train",), VALID: ("val", "valid"), TEST: ("test",)}


def has_node_labels(store: Store, count: int) -> bool:
    listed = "y" in store.keys and store.allows("y_index")
    return listed or store.shape("y")[:1] == (count,) or "train_y" in store.keys


def node_labels(store: Store, count: int) -> np.ndarray:
    """`y` with a row for each node, where -1 or NaN stands for no label."""
    if "y" in store.keys and store.allows("y_index"):
        parts = [("y_index", "y")]
        store.chosen.append("y_index")
    elif store.shape("y")[:1] == (count,):
        return store.array("y")
    else:  # As PyG's RDF data sets hold them.
        parts = [
            (f"{name}_idx", f"{name}_y") for name in ("train", "test") if f"{name}_y" in store.keys
        ]
        if valid := next(filter(store.allows, ("val_y", "valid_y")), None):
            parts.append((valid[:-1] + "idx", valid))
            store.chosen.append(valid)
    first = store.array(parts[0][1])
    has_classes = first.dtype.kind != "f" and first.size == len(first)
    y = np.full((count, *first.shape[1:]), -1 if has_classes else np.nan)
    for index, key in parts:
        if index not in store.keys:
            raise HeddleError(f"PyG's {store.full(key)} needs {index}, the nodes that it labels.")
        rows, known = _positions(store, index, count), store.array(key)
        if known.shape != y[rows].shape:
            raise store.error(key, f"have a row for each node of {index}")
        y[rows] = known
    return y


def takes_classes_from_split(options: ReadOptions) -> bool:
    """Runs of earlier releases took every value as a class, and go on doing so."""
    return options.readings is None or "classes_from_split" in options.readings


def as_labels(
    store: Store, key: str, array: np.ndarray, split: np.ndarray | None, options: ReadOptions
) -> tuple[Labels, np.ndarray]:
    """The labels, and which rows have one. NaN, and a negative class, mark a row without.

    So does a value that occurs in no part of the data's own `split`, as one for "unknown" would.
    """
    if 0 in array.shape[1:]:
        raise HeddleError(f"PyG's {store.full(key)} has no columns.")
    y = torch.tensor(array.astype(np.int64) if array.dtype.kind == "u" else array.copy())
    y = y.flatten(1).squeeze(1) if y.dim() > 1 else y
    if y.dim() == 2:
        if not ((y == 0) | (y == 1) | y.isnan()).all():
            raise HeddleError(
                f"PyG's {store.full(key)} has several columns, so it must hold only 0 and 1: "
                "one for each class."
            )
        names = tuple(map(str, range(y.shape[1])))
        return Labels("multilabel", names, y == 1), y.isfinite().all(1).numpy()
    implied = options.implied_label_type
    if implied == "numeric" or (y.is_floating_point() and implied is None):
        return Labels("regression", (), y.double().nan_to_num(0, 0, 0)), y.isfinite().numpy()
    labelled = y.isfinite() & (y >= 0)
    if split is not None and takes_classes_from_split(options):
        whole = y.long()
        labelled &= torch.isin(whole, whole[labelled & torch.from_numpy(split > 0)].unique())
    if options.readings is None and (y == -1).any() and y[labelled].unique().tolist() == [1]:
        raise HeddleError(
            f"PyG's {store.full(key)} holds -1 and +1. Negative labels count as unlabelled, so "
            f"only one class is left. For two classes, write 0 and 1: ({key} > 0).long()."
        )
    classes, numbers = y[labelled].long().unique(return_inverse=True)
    values = torch.zeros(len(y), dtype=torch.int64).masked_scatter(labelled, numbers)
    kind = "binary" if len(classes) == 2 else "multiclass"
    return Labels(kind, tuple(map(str, classes.tolist())), values), labelled.numpy()


def given_split(store: Store, forms: Sequence[str], count: int) -> np.ndarray | None:
    """The split from masks or index lists, whose names follow `forms`, such as `{}_mask`.

    Of several columns of masks, the first is used.
    """
    split = np.zeros(count, np.int8)
    for part, names in PART_NAMES.items():
        if (key := store.first([form.format(name) for name in names for form in forms])) is None:
            continue
        rows = _mask(store, key, count) if "mask" in key else _positions(store, key, count)
        if split[rows].any():
            raise HeddleError(
                f"PyG's {store.full(key)} overlaps another split. Each row may be in only one."
            )
        split[rows] = part
    return split if split.any() else None


def _mask(store: Store, key: str, count: int) -> np.ndarray:
    mask = store.array(key)
    mask = mask.T if mask.shape == (1, count) else mask
    if len(mask) != count or mask.ndim > 2 or mask.size < count:
        raise store.error(key, f"have one flag for each of the {count:,} rows")
    return (mask[:, 0] if mask.ndim == 2 else mask).astype(bool)


def _positions(store: Store, key: str, count: int) -> np.ndarray:
    if store.array(key).dtype == bool:
        return np.flatnonzero(_mask(store, key, count))
    rows = store.integers(key)
    if ((rows < -count) | (rows >= count)).any():
        raise store.error(key, f"hold positions below {count:,}")
    return (rows[:, :1] if rows.ndim == 2 and len(rows) > 1 else rows).ravel()
