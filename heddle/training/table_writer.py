"""Writing sharded tables with `torch.distributed.checkpoint`, in pieces of a few megabytes."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import (
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)

from heddle.engine.stored_tables import Piece, StoredTable, piece_digest, piece_rows
from heddle.runtime.errors import HeddleError
from heddle.runtime.ranks import Ranks
from heddle.runtime.slices import Slices


def write_slices(tables: dict[str, Slices], folder: Path, ranks: Ranks) -> dict[str, StoredTable]:
    """Where all ranks see `folder`, each writes its own rows. Otherwise the first writes all."""
    if all(ranks.gather(folder.is_dir())):
        by_rank = ranks.gather(_write(tables, folder, ranks.rank))
    else:
        by_rank = [ranks.lead(lambda: _write(tables, folder, None))]
    return {
        name: StoredTable(folder, table.shape, tuple(p for found in by_rank for p in found[name]))
        for name, table in tables.items()
    }


def _write(tables: dict[str, Slices], folder: Path, rank: int | None) -> dict[str, list[Piece]]:
    """The rows of this `rank`, along with the other ranks; or with None all rows, alone."""
    planner = _Planner(tables, rank)
    writer = checkpoint.FileSystemWriter(folder, per_thread_copy_ahead=0)
    try:
        metadata: Any = checkpoint.save(
            {}, storage_writer=writer, planner=planner, no_dist=rank is None
        )
    except checkpoint.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise HeddleError(
            f"{folder} could not be written, and the earlier checkpoints are intact. "
            f"Is the disk full? ({cause.__context__ or cause})"
        ) from error
    found: dict[str, list[Piece]] = {name: [] for name in tables}
    for index, digest in sorted(planner.digests.items(), key=lambda entry: entry[0].offset or ()):
        place = metadata.storage_data[index]
        found[index.fqn].append(Piece(place.relative_path, place.offset, place.length, digest))
    return found


class _Planner(checkpoint.DefaultSavePlanner):
    """Fetches each piece only when it is written."""

    def __init__(self, tables: dict[str, Slices], rank: int | None) -> None:
        super().__init__(flatten_state_dict=False)
        self.tables, self.rank = tables, rank
        self.digests: dict[MetadataIndex, str] = {}

    def create_local_plan(self) -> SavePlan:
        items = []
        for name, table in self.tables.items():
            step, kind = piece_rows(table.shape[1]), TensorProperties(table.held.dtype)
            for part in table.parts if self.rank is None else [table.parts[self.rank]]:
                for start in range(part.start, part.stop, step):
                    sizes = torch.Size([min(step, part.stop - start), table.shape[1]])
                    chunk = ChunkStorageMetadata(torch.Size([start, 0]), sizes)
                    data = TensorWriteData(chunk, kind, torch.Size(table.shape))
                    index = MetadataIndex(name, chunk.offsets)
                    items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        assert write_item.tensor_data
        table, chunk = self.tables[write_item.index.fqn], write_item.tensor_data.chunk
        ids = torch.arange(chunk.sizes[0], device=table.held.device) + chunk.offsets[0]
        if self.rank is None:
            rows = table.read(ids).cpu()
        else:
            rows = table.held.index_select(0, ids - table.part.start).cpu()
        self.digests[write_item.index] = piece_digest(rows)
        return rows
