"""Between the weights that the ranks hold and those of a checkpoint, however either is divided.

Every rank calls these functions. Hosts need not share the run folder: the first rank reads all
pieces and passes them on, and it writes them all unless every rank sees the folder.
"""

import shutil
import uuid
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from heddle.engine.checkpoint import TABLES, Description, save_checkpoint
from heddle.engine.stored_tables import (
    StoredTable,
    pieces_of,
    replacing,
    tables_in,
    with_tables,
)
from heddle.models.embedding import copy_overlap, named_tables, whole_shapes
from heddle.runtime.errors import HeddleError
from heddle.runtime.ranks import Ranks
from heddle.runtime.slices import Slices

_ID_LENGTH = 12  # In the name of a folder of tables.


def weights_of(module: nn.Module) -> dict[str, Any]:
    """The `state_dict`, with `Slices` for each sharded table."""
    sharded = {name: table.slices for name, table in named_tables(module).items() if table.slices}
    return module.state_dict() | sharded


def store_slices(contents: Any, path: Path, ranks: Ranks) -> Any:
    """Write all `Slices` into a new folder beside `path`, and put a `StoredTable` in their place.

    No checkpoint names the folder yet, so a kill meanwhile loses nothing.
    """
    if not (names := _names(contents)):
        return contents
    from heddle.training.table_writer import write_slices  # Its imports take a second.

    def make_folder() -> Path:
        folder = path.with_name(f"{path.stem}-{uuid.uuid4().hex[:_ID_LENGTH]}{TABLES}")
        folder.mkdir(parents=True)
        return folder

    folder = ranks.lead(make_folder)
    try:
        stored = write_slices({name: slices for slices, name in names.items()}, folder, ranks)
    except HeddleError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return replacing(contents, lambda value: isinstance(value, Slices), lambda s: stored[names[s]])


def _names(value: Any, prefix: str = "") -> dict[Slices, str]:
    """The dotted path to each."""
    if isinstance(value, Slices):
        return {value: prefix[:-1]}
    if not isinstance(value, dict | list):
        return {}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        slices: name
        for key, item in items
        for slices, name in _names(item, f"{prefix}{key}.").items()
    }


def remove_unused_tables(folder: Path) -> None:
    """On the first rank: those that no checkpoint in `folder` names any more, or ever did."""
    if not (unused := set(folder.resolve().glob(f"*-{'?' * _ID_LENGTH}{TABLES}"))):
        return
    for path in folder.glob("*.pt"):
        try:
            stored = with_tables(torch.load(path, "meta", weights_only=True), path)
        except Exception:  # It may be readable again later, and then needs its tables.
            return
        unused -= {table.folder for table in tables_in(stored)}
    for place in unused:
        shutil.rmtree(place, ignore_errors=True)


def save_model(
    path: Path, description: Description, module: nn.Module, step: int, ranks: Ranks
) -> None:
    weights = store_slices(weights_of(module), path, ranks)
    ranks.lead(lambda: save_checkpoint(path, description, weights, step))
    ranks.lead(lambda: remove_unused_tables(path.parent))


def load_weights(module: nn.Module, stored: dict[str, Any], ranks: Ranks) -> None:
    """Only the first rank's `stored` counts."""
    tables, weights = named_tables(module), module.state_dict()

    def load_layers() -> None:
        if {name: tuple(value.shape) for name, value in stored.items()} != whole_shapes(module):
            raise HeddleError("The checkpoint in the run folder is that of another model.")
        module.load_state_dict(stored | {name: weights[name] for name in tables})

    ranks.lead(load_layers)
    ranks.copy_lead_([value for name, value in weights.items() if name not in tables])
    for name, table in tables.items():
        load_rows(weights[name], table.part, stored.get(name), ranks)


def load_rows(rows: Tensor, part: slice, stored: StoredTable | Tensor | None, ranks: Ranks) -> None:
    """Fill `rows` with that `part` of the table that the first rank has `stored`."""
    pieces = pieces_of(stored) if ranks.leads and stored is not None else iter(())
    arrays = ((start, values.numpy()) for start, values in pieces)
    while piece := ranks.lead(lambda: next(arrays, None)):
        copy_overlap(rows, part.start, torch.from_numpy(piece[1]), piece[0])
