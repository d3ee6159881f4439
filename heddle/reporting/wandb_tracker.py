"""Weights & Biases. Nothing leaves the machine unless the user asks for online mode."""

import os
from pathlib import Path
from typing import Any


class WandbTracker:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        settings = config["tracking"]
        mode = settings["mode"] or os.environ.get("WANDB_MODE") or "offline"
        if mode != "online":  # wandb reports on itself even when a run is offline.
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.run = wandb.init(
            dir=str(folder),
            mode=mode,  # type: ignore[arg-type]
            project=settings["project"] or os.environ.get("WANDB_PROJECT") or "heddle",
            name=os.environ.get("WANDB_NAME") or folder.name,
            config=config,
            reinit="create_new",
            settings=wandb.Settings(silent=mode != "online", console="off"),
        )
        # wandb drops a row whose own step is not new, so ours are ordinary fields.
        self.run.define_metric("train/*", step_metric="step")
        self.run.define_metric("speed/*", step_metric="step")
        self.run.define_metric("valid/*", step_metric="epoch")

    def log(self, record: dict[str, Any]) -> None:
        self.run.log(record)

    def summarise(self, summary: dict[str, Any]) -> None:
        for split in ("valid", "test"):
            self.run.summary.update({f"{split}/{k}": v for k, v in summary[split].items()})

    def close(self) -> None:
        self.run.finish()
