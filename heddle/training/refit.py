"""`trainer.refit=valid|all`: every member is fitted afresh, with held-out rows as training rows."""

import logging
import math
import shutil
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from heddle.data.dataset import SPLITS, TRAIN
from heddle.engine.checkpoint import BEST, SUMMARY
from heddle.overrides import with_values
from heddle.runtime.errors import Stopped
from heddle.runtime.files import atomic_write
from heddle.runtime.terminal import silenced
from heddle.training import setup
from heddle.training.fit import Fit
from heddle.training.folder import prepare_subfolder
from heddle.training.resume import providers_of

log = logging.getLogger(__name__)

JOINING = {"valid": ("valid",), "all": ("valid", "test")}
FOLDER = "refit"  # Inside the run's, until the refit is done.
CHOSEN = BEST.with_name("chosen.pt")  # The model that validation chose, for a resumed run.


def refit(chosen: Fit) -> Fit | None:
    """Train for as many epochs as validation chose, and make the result the run's model.

    Its checkpoint marks the added rows as trained on, so nothing measures it on them later.
    None if the settings add no row.
    """
    old, ranks, place = chosen.trainer, chosen.ranks, chosen.folder / FOLDER
    if not (joining := [s for s in JOINING.get(old.settings.refit, ()) if s in old.task.splits]):
        return None
    log.info("Fitting again, with the %s rows too.", " and ".join(joining))
    examples = old.task.examples
    split = examples.split.clone()
    for name in joining:
        split[split == SPLITS.index(name)] = TRAIN
    dataset = replace(old.pipeline.dataset, examples=replace(examples, split=split), warnings=())
    growth = int((split == TRAIN).sum()) / len(examples.rows["train"])
    steps = max(1, round(old.progress.best_step * growth))
    length = {"trainer.max_steps": steps, "trainer.epochs": steps}
    length["trainer.decay_steps"] = max(1, math.ceil(old.decay_steps * growth))
    with silenced(setup.log, True):
        settings, providers = with_values(chosen.settings, length), providers_of(old)
        trainer = setup.build_trainer(settings, dataset, ranks, providers=providers)
    fit = Fit(chosen.settings, trainer, place, ranks.lead(lambda: prepare_subfolder(place)))
    with closing(fit.open_trackers(dashboards=False)) as trackers:
        try:
            fit.train(trackers)
        except Stopped as stop:
            advice = f"Add resume=true run_dir={chosen.folder} to go on."
            raise Stopped(f"Stopped during the refit. {advice}", stop.signal) from None
    fit.take_up_best()
    fit.take_choices_of(chosen)
    ranks.lead(lambda: _keep_chosen(chosen.folder))
    fit.folder = chosen.folder
    fit.write_best()
    ranks.lead(lambda: shutil.rmtree(place))
    return fit


def _keep_chosen(folder: Path) -> None:
    with atomic_write(folder / CHOSEN) as scratch:
        shutil.copyfile(folder / BEST, scratch)


def undo_refit(folder: Path) -> None:
    """A resumed run goes on from the model that validation chose, and refits again at its end."""
    with suppress(FileNotFoundError):
        (folder / CHOSEN).replace(folder / BEST)
        (folder / SUMMARY).unlink()
