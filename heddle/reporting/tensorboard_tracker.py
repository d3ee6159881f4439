"""TensorBoard: a live dashboard with no account."""

from pathlib import Path
from typing import Any


class TensorBoardTracker:
    def __init__(self, folder: Path, first_step: int) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise ImportError("install it with `pip install tensorboard`") from error
        # Purging hides what a killed run logged after the state that it resumes from.
        self.writer = SummaryWriter(
            str(folder / "tensorboard"), purge_step=first_step + 1, flush_secs=5
        )
        self.step = first_step

    def log(self, record: dict[str, Any]) -> None:
        self.step = record["step"]
        for name, value in record.items():
            if "/" in name:
                self.writer.add_scalar(name, value, self.step)

    def summarise(self, summary: dict[str, Any]) -> None:
        self.log({"step": self.step} | {f"test/{k}": v for k, v in summary["test"].items()})

    def close(self, status: int) -> None:
        self.writer.close()
