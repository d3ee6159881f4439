"""What every reader takes and offers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from heddle.data.dataset import RawGraph


@dataclass(frozen=True)
class ReadOptions:
    split_seed: int = 0
    task: str = "auto"
    # A trained model's encoders. With them, features are encoded as in its training, and no
    # labels are read.
    encoders: dict[str, Any] | None = None

    @property
    def implied_label_type(self) -> str | None:
        return {"regression": "numeric", "classification": "category"}.get(self.task.split("_")[-1])


class Reader(Protocol):
    def inputs(self) -> tuple[Any, list[Path]] | None:
        """A description and the files that together decide the graph; None if it is in memory."""

    def read(self, options: ReadOptions) -> RawGraph: ...
