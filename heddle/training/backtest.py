"""`trainer.backtest`: the same settings, fitted afresh and tested at earlier origins.

Each origin is a run of its own, in a subfolder. Its tables are read again under an earlier split,
so that scalers, vocabularies and the choice of history know nothing later than its training rows.
"""

import json
import logging
import re
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from heddle.data.dataset import TEST, TRAIN, UNUSED, VALID, Dataset, Examples, RawGraph
from heddle.dataset.prediction_inputs import show_times
from heddle.dataset.readers.base import Reader
from heddle.dataset.readers.tables import TablesReader
from heddle.engine.checkpoint import BEST, SUMMARY, is_finished
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.spec.spec import TimeSplit
from heddle.runtime.errors import HeddleError, Stopped
from heddle.settings import ReportSettings, Settings, TrackingSettings
from heddle.training import budget
from heddle.training.breakdowns import time_names
from heddle.training.fit import Fit
from heddle.training.folder import stored_config
from heddle.training.plan import SingleFit
from heddle.training.setup import training_data
from heddle.training.weak_spots import is_much_worse

log = logging.getLogger(__name__)

FOLDER = "backtest"
Record = dict[str, Any]


@dataclass(frozen=True)
class Origin:
    """When its validation begins, and its test, and the next origin's test."""

    valid: float
    test: float
    end: float


def origins_of(settings: Settings, reader: Reader, dataset: Dataset) -> list[Origin]:
    """The earliest first. Refuses a backtest that cannot be had, so call it before any slow work.

    The whole split moves back in steps as long as the test, counted in the examples' distinct
    times. The steps are shorter where the first fit would be left with too little to learn from.
    """
    if not (count := settings.trainer.backtest):
        return []
    examples = dataset.examples
    if (
        not (isinstance(reader, TablesReader) and examples and _follows_the_clock(examples))
        or settings.task.kind == "unsupervised"
    ):
        raise settings.trainer.error(
            "backtest",
            "this needs a graph.yaml whose `predict` has times, and a split in which validation "
            "follows training and the test follows both, such as `split: {by: time}`.",
        )
    for step in _steps(examples, count):
        if found := _shifted(examples, count, step):
            return found
    most = next((n for n in range(min(count, 1000) - 1, 0, -1) if _shifted(examples, n, 1)), 0)
    raise settings.trainer.error(
        "backtest",
        f"the examples before validation have times for only {most} earlier origins. Ask for "
        "fewer, or make more examples with a shorter `every`.",
    )


def _follows_the_clock(examples: Examples) -> bool:
    if examples.time is None or not all(map(len, examples.rows.values())):
        return False
    train, valid, test = (examples.time[rows] for rows in examples.rows.values())
    return bool(train.max() <= valid.min() <= valid.max() <= test.min() > valid.min())


def _times(examples: Examples) -> tuple[np.ndarray, int, int]:
    """The distinct ones, and the positions at which validation and the test begin."""
    assert examples.time is not None
    times = np.unique(examples.time[examples.time.isfinite()].numpy())
    valid, test = (float(examples.time[examples.rows[name]].min()) for name in ("valid", "test"))
    return times, int(times.searchsorted(valid)), int(times.searchsorted(test))


def _steps(examples: Examples, count: int) -> list[int]:
    """The lengths to try, the longest first."""
    assert examples.time is not None
    length = len(examples.time[examples.rows["test"]].unique())
    longest = max(1, min(length, _times(examples)[1] // (count + 1)))
    return [longest >> halvings for halvings in range(longest.bit_length())]


def _shifted(examples: Examples, count: int, step: int) -> list[Origin]:
    """Empty unless every origin has labels that are known in time to train and to validate."""
    assert examples.time is not None and examples.known_at is not None
    (times, valid, test), found = _times(examples), []
    time, known = examples.time.numpy(), examples.known_at.numpy()
    for back in range(count * step, 0, -step):
        if back >= valid:
            return []
        origin = times[test - back]
        start = min(times[valid - back], time[known <= origin].max(initial=-np.inf))
        if not (known[np.isfinite(time)] <= start).any():
            return []
        found.append(Origin(float(start), float(origin), float(times[test - back + step])))
    return found


class _EarlierSplit(TablesReader):
    def read(self, options: ReadOptions) -> RawGraph:
        """The audits have passed on the run's own split, where they had more rows to judge by."""
        return super().read(replace(options, accepts_suspect=True))


def _reader_at(origin: Origin, reader: TablesReader, dataset: Dataset) -> Reader:
    shown = show_times(np.array([origin.valid, origin.test]), dataset.readings).to_pylist()
    valid, test = (
        np.format_float_positional(t, trim="-") if isinstance(t, float) else str(t) for t in shown
    )
    assert reader.spec.predict is not None
    split = TimeSplit(by="time", valid=valid, test=test)
    predict = reader.spec.predict.model_copy(update={"split": split})
    return _EarlierSplit(reader.spec.model_copy(update={"predict": predict}))


def _within(origin: Origin, dataset: Dataset, whole: Examples) -> Dataset:
    """Without the examples of later origins, and those that a column of splits left out."""
    examples = dataset.examples
    assert examples and examples.time is not None
    unused = examples.time >= origin.end
    if torch.equal(examples.subjects, whole.subjects) and whole.known_at is not None:
        time, known = examples.time, whole.known_at
        starts = (time[whole.split == part].min() for part in (VALID, TEST))
        straddles = torch.stack([(time < start) & (known > start) for start in starts]).any(0)
        unused |= (whole.split == UNUSED) & ~straddles
    split = examples.split.masked_fill(unused, UNUSED)
    if not all((split == part).any() for part in (TRAIN, VALID, TEST)):
        raise HeddleError("one of its splits has no labels.")
    return replace(dataset, examples=replace(examples, split=split), notes=(), warnings=())


def backtest(
    chosen: Fit, reader: Reader, summary: Record, carry_out: Callable[..., Record]
) -> None:
    """Add the results to the run's `summary`. `carry_out` turns a plan into a finished run."""
    dataset, started = chosen.trainer.pipeline.dataset, budget.clock()
    if not (origins := origins_of(chosen.settings, reader, dataset)):
        return
    assert isinstance(reader, TablesReader)
    names = time_names(dataset, np.array([*(origin.test for origin in origins), origins[-1].end]))
    for origin, name, end in zip(origins, names, names[1:], strict=False):
        folder = chosen.folder / FOLDER / re.sub(r"[: ]", "-", f"{name}_to_{end}")
        log.info("Backtest from %s to %s:", name, end)
        try:
            found = _fitted(origin, folder, chosen, reader, carry_out)
        except Stopped as stop:
            advice = f"Add resume=true run_dir={chosen.folder} to go on."
            raise Stopped(f"Stopped during the backtest. {advice}", stop.signal) from None
        except HeddleError as error:  # The run's own model is trained, and must not be lost.
            summary["warnings"].append(f"The backtest from {name} failed: {error}")
            log.warning("Warning: %s", summary["warnings"][-1])
            found = {"valid": {}, "test": {}}
        record = {"origin": name, "until": end, "valid": found["valid"], "test": found["test"]}
        summary.setdefault("backtest", []).append(record)
        metric = chosen.trainer.item_metric
        value = found["test"].get(metric)
        if value is not None and is_much_worse(metric, value, summary["test"][metric]):
            spot = {"name": name, "metric": metric, "value": value}
            summary.setdefault("weak_spots", []).append(spot)
    summary["time"]["backtest"] = budget.clock() - started


def _fitted(
    origin: Origin,
    folder: Path,
    chosen: Fit,
    reader: TablesReader,
    carry_out: Callable[..., Record],
) -> Record:
    """The summary of an origin's run. Its predictions are kept, and its model is not."""
    settings, ranks, started = _afresh(chosen.settings, folder), chosen.ranks, budget.clock()
    if summary := ranks.lead(lambda: _finished(folder, settings)):
        return summary
    whole = chosen.trainer.pipeline.dataset
    earlier = _reader_at(origin, reader, whole)
    assert whole.examples is not None
    dataset = _within(origin, training_data(settings, earlier), whole.examples)
    plan = SingleFit(settings, dataset, ranks, started)
    summary = carry_out(plan, settings, earlier, ranks, started)
    ranks.lead(lambda: shutil.rmtree((folder / BEST).parent))
    return summary


def _afresh(settings: Settings, folder: Path) -> Settings:
    """An earlier run's weights have seen the future, and a refit on all rows is never measured."""
    refit = settings.trainer.refit
    return replace(
        settings,
        trainer=replace(settings.trainer, backtest=0, refit="none" if refit == "all" else refit),
        tracking=TrackingSettings(),
        report=ReportSettings(enabled=False),
        run_dir=str(folder),
        resume=True,
        init_from=None,
        accept=[],
    )


def _finished(folder: Path, settings: Settings) -> Record | None:
    """The summary of an origin that is done. A run that resumes to be longer fits it again."""
    if not is_finished(folder):
        return None
    if (stored_config(folder) or {}).get("trainer") == asdict(settings.trainer):
        return json.loads((folder / SUMMARY).read_text())
    shutil.rmtree(folder)
    return None
