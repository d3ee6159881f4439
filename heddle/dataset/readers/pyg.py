"""The readers for PyG: a `Data`, `HeteroData` or `TemporalData` object, and a data set by name."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from heddle.data.dataset import RawGraph
from heddle.dataset.readers.base import FileReaderSettings, NamedReaderSettings, Reader, Same
from heddle.dataset.readers.pyg_datasets import load_pyg_dataset
from heddle.dataset.readers.pyg_graph import PygImport
from heddle.ingest.read_options import ReadOptions
from heddle.runtime.options import setting


@dataclass
class PygReaderSettings(NamedReaderSettings, FileReaderSettings):
    target: str | None = setting(None, "PyG: the node type to predict, if several have `y`.")
    normalize: bool = setting(False, "PyG: scale each row of `x` to sum to 1.")
    options: dict[str, Any] = setting({}, "PyG: more arguments, as `+data.options.split=full`.")
    ignore: list[str] = setting([], "PyG: attributes to leave out, such as `[time]`.")

    def open(self, trusted: bool = True) -> Reader:
        root = self.location if self.path else None
        data = load_pyg_dataset(str(self.name), root, self.options, trusted)
        return PygReader(data, self.target, self.normalize, self.ignore)


@dataclass(eq=False, repr=False)
class PygReader(Reader):
    """A node's id is its position. The notes name every attribute that is left out."""

    data: Any
    target: str | None = None
    normalize: bool = False
    ignore: Sequence[str] = ()

    def inputs(self) -> None:
        return None

    def version(self) -> Any:
        marks = [(place, _mark(value)) for place, value in self._attributes()]
        return marks, self.target, self.normalize, tuple(self.ignore)

    def digest(self) -> str:
        """torch does not count the writes that go through NumPy or `.data`."""
        digest = xxhash.xxh3_128()
        for _, value in self._attributes():
            if isinstance(value, Tensor) and value.layout == torch.strided:
                digest.update(_bytes_of(value).data)
        return digest.hexdigest()

    def _attributes(self) -> list[tuple[Any, Any]]:
        stores = self.data.stores
        return [((store._key, name), value) for store in stores for name, value in store.items()]

    def read(self, options: ReadOptions) -> RawGraph:
        data = _from_events(self.data) if hasattr(self.data, "train_val_test_split") else self.data
        return PygImport(data, options, self.ignore).run(self.target, self.normalize)


def _mark(value: Any) -> Any:
    """A tensor counts its own changes in place. Arrays and lists do not, and are hashed."""
    if isinstance(value, Tensor):
        if not value.is_inference():
            return Same(value), value._version
        value = value.shape, _bytes_of(value.to_dense())
    try:
        return xxhash.xxh3_128_hexdigest(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    except (pickle.PicklingError, TypeError, AttributeError):  # Nothing that we read is like this.
        return Same(value)


def _bytes_of(tensor: Tensor) -> np.ndarray:
    flat = tensor.as_subclass(Tensor).detach().cpu().contiguous().flatten()
    return flat.view(torch.uint8).numpy() if len(flat) else np.empty(0)


def _from_events(events: Any) -> Any:
    """A `TemporalData` as a `Data`. Its `y` has a row for each event, so it labels no node."""
    from torch_geometric.data import Data

    names = {"t": "edge_time", "msg": "edge_attr", "y": "event_y"}
    rest = {names.get(k, k): v for k, v in events.to_dict().items() if k not in ("src", "dst")}
    return Data(**(rest | {"edge_index": events.edge_index, "num_nodes": events.num_nodes}))
