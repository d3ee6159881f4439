"""The attributes of a PyG graph as arrays, with a record of those that were not read."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from heddle.runtime.errors import HeddleError


class Store:
    """The attributes of one node type, one edge type, or a whole `Data`.

    Args:
        name: How messages and `chosen` call it. Empty for a `Data`.
        allowed: The full names of the optional attributes that may be read. None allows all.
        ignored: Attributes to treat as absent.
    """

    def __init__(
        self, name: str, store: Any, allowed: Collection[str] | None, ignored: Collection[str]
    ) -> None:
        self.name, self.pyg, self._allowed = name, store, allowed
        keys = [key for key in store.keys() if key != "num_nodes"]  # noqa: SIM118
        self.keys = [key for key in keys if key not in ignored and self.full(key) not in ignored]
        # The attributes not read so far, each with the reason if there is a special one.
        self.unread = {key: "" if key in self.keys else "in data.ignore" for key in keys}
        self.chosen: list[str] = []  # The optional attributes that were read.

    def full(self, key: str) -> str:
        return f"{self.name}.{key}" if self.name else key

    def allows(self, key: str) -> bool:
        """Whether this optional attribute is here, and may be read."""
        return key in self.keys and (self._allowed is None or self.full(key) in self._allowed)

    def first(self, keys: Sequence[str]) -> str | None:
        return next((key for key in keys if key in self.keys), None)

    def shape(self, key: str) -> tuple[int, ...]:
        value = self.pyg[key] if key in self.keys else None
        return (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())

    def error(self, key: str, need: str) -> HeddleError:
        value, shape = self.pyg[key], list(self.shape(key))
        kind = getattr(value, "dtype", type(value).__name__)
        return HeddleError(
            f"PyG's {self.full(key)} must {need}. It has shape {shape} and type {kind}."
        )

    def array(self, key: str) -> np.ndarray:
        """A tensor, array or list of numbers, without copying where that is possible."""
        self.unread.pop(key, None)
        value = self.pyg[key]
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu().to_dense()
            value = value.float() if value.dtype == torch.bfloat16 else value
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise self.error(key, "be a tensor or an array of numbers") from error
        if array.dtype.kind not in "biuf" or array.ndim == 0:
            raise self.error(key, "be a tensor or an array of numbers")
        return array

    def integers(self, key: str) -> np.ndarray:
        array = self.array(key)
        if (
            array.dtype.kind == "f"
            and not ((np.abs(array) < 2**53) & (array == array.round())).all()
        ):
            raise self.error(key, "hold whole numbers")
        return array if array.dtype.kind == "i" else array.astype(np.int64)

    def optional(
        self, keys: Sequence[str], count: int, convert: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray | None:
        """The first of these with a row for each of `count` items, unless `convert` refuses it."""
        for key in keys:
            if not (self.allows(key) and key in self.unread):
                continue
            try:
                array = self.array(key)
                array = array.T if array.shape == (1, count) else array
                if len(array) != count:
                    raise ValueError(f"it has {len(array):,} rows, not {count:,}")
                array = convert(array)
            except HeddleError:
                self.unread[key] = "it is no array of numbers"
            except ValueError as problem:
                self.unread[key] = str(problem)
            else:
                self.chosen.append(key)
                return array
        return None

    def give_up(self, keys: Collection[str], reason: str) -> None:
        """Count these optional attributes as left out after all."""
        self.unread |= {key: reason for key in self.chosen if key in keys}
        self.chosen = [key for key in self.chosen if key not in keys]


def one_number_each(array: np.ndarray) -> np.ndarray:
    if array.size != len(array) or not np.isfinite(array).all():
        raise ValueError("it does not hold one finite number in each row")
    return array.ravel().astype(np.float64)


def feature_rows(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        rows = np.ascontiguousarray(array, np.float32).reshape(
            len(array), np.prod(array.shape[1:], dtype=int)
        )
    if not torch.from_numpy(rows).isfinite().all():
        raise ValueError("some of its numbers are not finite")
    return rows
