"""The fit plan: which fits a run makes, and which of them it keeps."""

import math
from abc import ABC, abstractmethod
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from heddle.data.dataset import Dataset
from heddle.models.base import LayerSettings
from heddle.models.registry import ModelSettings
from heddle.overrides import as_command
from heddle.runtime.ranks import Ranks
from heddle.settings import ReportSettings, Settings, TrackingSettings
from heddle.training.budget import Budget
from heddle.training.fit import Fit
from heddle.training.folder import MLP
from heddle.training.resume import resumed_folder
from heddle.training.setup import build_trainer


class FitPlan(ABC):
    """A plan is made before the run has a folder, and refuses there whatever it can foresee.

    The run then asks it to `choose`, trains the chosen fit to its end, and tests it. No other fit
    has a say in the run's model, and none sees a test label before the choice is made.
    """

    budget: Budget
    replays = False  # Whether the chosen fit has taken steps that no dashboard has seen.

    @abstractmethod
    def choose(self, settings: Settings) -> Fit:
        """The fit to keep, in `settings.run_dir`, after any others that are needed to find it."""

    @abstractmethod
    def times(self, chosen: Fit, choosing: float) -> dict[str, float]:
        """The seconds of each part before the test. `choosing` passed until `choose` returned."""

    def command(self, settings: Settings, recipe: str | None) -> str:
        """What makes this run again."""
        return as_command(settings, recipe)

    def comparisons(self, chosen: Fit) -> dict[str, Settings]:
        """The fits that the report sets beside the chosen one. Each is a run in a subfolder."""
        settings = chosen.settings
        if not (settings.report.mlp and settings.model.has_network):
            return {}
        shared: Any = {key.name: getattr(settings.model, key.name) for key in fields(LayerSettings)}
        mlp = replace(
            settings,
            model=replace(
                ModelSettings(**shared | {"kind": "mlp", "trees": False}),
                history=False,
                label_input=False,
            ),
            trainer=replace(settings.trainer, backtest=0),
            tracking=TrackingSettings(),
            report=ReportSettings(enabled=False),
            run_dir=str(chosen.folder / MLP),
            init_from=None,
        )
        return {MLP: mlp}


class SingleFit(FitPlan):
    """The model that the settings name, from fresh weights or from those of `init_from`."""

    def __init__(self, settings: Settings, dataset: Dataset, ranks: Ranks, started: float) -> None:
        self.trainer = build_trainer(settings, dataset, ranks, resumed_folder(settings))
        self.budget = Budget(math.inf, started, ranks)

    def choose(self, settings: Settings) -> Fit:
        return Fit(settings, self.trainer, Path(str(settings.run_dir)), settings.resume)

    def times(self, chosen: Fit, choosing: float) -> dict[str, float]:
        return {"start_up": choosing} | chosen.trainer.progress.seconds
