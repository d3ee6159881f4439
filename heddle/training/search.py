"""`model=auto`: train candidates in turn, and leave the best as a run that is ready to be tested.

Each candidate first gets a share of the time. Those that were still learning when their share ran
out then go on, the best first, for as long as the budget allows. Nothing here reads a test label.
"""

import gc
import logging
import shutil
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch import distributed

from heddle.data.dataset import Dataset
from heddle.dataset.readers.base import Reader
from heddle.engine.assembly import job_of
from heddle.engine.checkpoint import BEST, load_checkpoint, read_tensors, save_checkpoint
from heddle.engine.out_of_memory import memory_advice
from heddle.models.embedding import divided_among
from heddle.overrides import defaults_for
from heddle.reporting.compare import SEARCH_STATE
from heddle.runtime.errors import HeddleError, Stopped
from heddle.runtime.ranks import Ranks
from heddle.runtime.terminal import silenced
from heddle.settings import Settings
from heddle.tasks.base import Task
from heddle.tasks.registry import build_task
from heddle.training import folder as run_folder
from heddle.training import setup
from heddle.training.budget import Budget
from heddle.training.candidates import Candidate, Status, candidates_for, settings_of, users_keys
from heddle.training.digests import data_digests
from heddle.training.fit import Fit
from heddle.training.plan import FitPlan
from heddle.training.referee import Halt, Referee, reserve
from heddle.training.resume import refuse_differences, stored_reading
from heddle.training.search_state import SearchState
from heddle.training.trainer import Trainer, merit

log = logging.getLogger(__name__)

LEADERS_SHARE = 2.0  # Kept back for going on with the best candidate, as `Candidate.share` counts.
MOST_DEATHS = 2
BATCH = "sampler.batch_size"
FAILURE_WAIT = timedelta(seconds=60)  # For the other ranks to meet the same error.


class Search(FitPlan):
    """Every rank calls its methods, and the first alone touches the files.

    Args:
        named: The keys that the user gave, even if with their default values.
    """

    replays = True

    def __init__(
        self,
        settings: Settings,
        named: Collection[str],
        reader: Reader,
        dataset: Dataset,
        ranks: Ranks,
        started: float,
    ) -> None:
        self.named, self.reader, self.ranks = named, reader, ranks
        self.budget = Budget(settings.trainer.budget_minutes, started, ranks)
        self.loaded: tuple[Any, Dataset] | None = _reading(settings), dataset
        self.described = False
        if self.ranks.size > 1:
            self.failures = distributed.new_group(backend="gloo", timeout=FAILURE_WAIT)
        with divided_among(self.ranks):
            task = build_task(dataset, job_of(settings, self.ranks))
        if "valid" not in task.splits:
            raise HeddleError(
                "model=auto chooses on validation rows, and this data has none. Give it a valid "
                "split, or name a model, such as model=rgcn."
            )
        candidates = _distinct(task, users_keys(settings, reader.recipe, named), reader.recipe)
        metric = settings.trainer.metric or task.default_metric
        self.state = SearchState({}, data_digests(dataset), self.ranks.size, metric, candidates)

    def choose(self, settings: Settings) -> Fit:
        """The winner, whose files have become those of the run."""
        self.folder, state = Path(str(settings.run_dir)), self.state
        self.held = users_keys(settings, self.reader.recipe, self.named)
        state.settings = asdict(settings)
        state = self.state = self.ranks.lead(lambda: self._open(settings))
        self.budget.started -= state.seconds
        for candidate in state.trials if state.ranks != self.ranks.size else ():
            self._batch_size(candidate)  # It may refuse, and must do so before any candidate fails.
        if state.winner is None:
            state.budget_minutes = self.budget.seconds / 60
            for candidate in state.trials:
                while candidate.status == "waiting":
                    self._give_time(candidate, is_last=False)
            while unfinished := self._next_to_finish():
                self._give_time(unfinished, is_last=True)
            self._name_winner()
        assert state.winner is not None
        winner = state.trials[state.winner]
        self.ranks.lead(lambda: self._promote(winner))
        log.info("Winner: %s", winner.label)
        settings = self._settings(winner)
        return Fit(settings, self._build(settings, self.folder), self.folder, resumes=True)

    def times(self, chosen: Fit, choosing: float) -> dict[str, float]:
        return {"search": choosing}  # The winner's training is part of that.

    def _open(self, settings: Settings) -> SearchState:
        stored, config = SearchState.read(self.folder), run_folder.stored_config(self.folder)
        if stored or config:
            before = vars(stored) if stored else vars(self.state) | {"settings": config}
            # Unless the user gives the batch size, `_settings` fits each candidate's to the ranks.
            ranks = self.ranks.size if BATCH in self.held else (stored or self.state).ranks
            refuse_differences(self.folder, before, settings, self.state.data, ranks)
        if not stored or stored.winner is None:
            run_folder.write_config(self.folder, settings)
        return stored or self.state

    def _save(self) -> None:
        self.state.seconds = self.budget.spent()
        self.ranks.lead(lambda: self.state.write(self.folder))

    # Who trains next, and for how long

    def _merit(self, candidate: Candidate) -> tuple[float, float]:
        return merit(candidate.valid, self.state.metric)

    def _best(self, *statuses: str, but: Candidate | None = None) -> Candidate | None:
        """Of equals, the first."""
        trials = (t for t in self.state.trials if t.status in statuses and t.valid and t is not but)
        return max(trials, key=self._merit, default=None)

    def _next_to_finish(self) -> Candidate | None:
        finished, paused = self._best("finished"), self._best("paused")
        if finished is None:  # A dropped one stands in where all that were ahead of it have failed.
            return paused or self._best("dropped")
        if paused and (self._merit(paused) > self._merit(finished) or self._has_time(paused)):
            return paused
        return None

    def _has_time(self, like: Candidate) -> bool:
        """Whether a candidate as slow as this one could be built, trained and validated."""
        left = self._deadline(like) - self.budget.spent()
        return left > 2 * (like.build_seconds + like.validation_seconds)

    def _deadline(self, candidate: Candidate) -> float:
        contenders = filter(None, (candidate, self._best("finished", "paused")))
        return self.budget.seconds - max(reserve(one, self.budget) for one in contenders)

    def _fraction(self, candidate: Candidate, decays: bool) -> float:
        """Of the time that is left, for a candidate's first stretch. One whose learning rate decays
        can use no second stretch, so as the last in the list it gets all."""
        waiting = (other for other in self.state.trials if other.status == "waiting")
        later = sum(other.share for other in waiting if other is not candidate)
        leader = self._best("finished", "paused")
        if later or (leader and leader.status == "paused" and not decays):
            later += LEADERS_SHARE
        return candidate.share / (candidate.share + later)

    # Training one candidate

    def _give_time(self, candidate: Candidate, is_last: bool) -> None:
        leader = self._best("finished", "paused", but=candidate)
        if candidate.deaths >= MOST_DEATHS:
            candidate.status = "failed"
            candidate.note = "The process died in it twice. Is memory short?"
        elif leader and not is_last and not self._has_time(leader):
            candidate.status, candidate.note = "skipped", "No time was left for it."
        else:
            number, count = self.state.trials.index(candidate) + 1, len(self.state.trials)
            log.info("Candidate %d of %d: %s", number, count, candidate.label)
            candidate.deaths += 1
            self._save()
            with self._surviving(candidate), memory_advice("training"):
                self._train(candidate, leader, is_last)
            candidate.deaths = 0
            gc.collect()
        self._save()
        if candidate.status == "failed":
            log.warning("Warning: %s failed, and is left out. %s", candidate.label, candidate.note)
        elif candidate.status != "waiting":
            metric, valid = self.state.metric, candidate.valid
            value = f", with valid/{metric} {valid[metric]:.4f}" if valid else ""
            log.info("%s: %s%s. %s", candidate.label, candidate.status, value, candidate.note)

    @contextmanager
    def _surviving(self, candidate: Candidate) -> Iterator[None]:
        started, before = self.budget.spent(), candidate.seconds
        try:
            yield
        except Stopped as stop:
            candidate.deaths, candidate.seconds = 0, before + self.budget.spent() - started
            self._save()
            advice = f"Add resume=true run_dir={self.folder} to go on."
            raise Stopped(f"Stopped during the search. {advice}", stop.signal) from None
        except (KeyboardInterrupt, SystemExit):  # Outside the steps, so the ranks have not agreed.
            candidate.deaths = 0
            if self.ranks.leads:
                self.state.write(self.folder)
            raise
        except Exception as error:
            if not self._all_ranks_failed():
                raise
            known = isinstance(error, HeddleError)
            note = str(error) if known else f"{type(error).__name__}: {error}"
            candidate.status, candidate.note = "failed", self.ranks.gather(note)[0]
            if not known:
                log.warning("Warning: a candidate crashed.", exc_info=True)
        candidate.seconds = before + self.budget.spent() - started

    def _all_ranks_failed(self) -> bool:
        """Where only some have, the others wait in a collective, and the job cannot go on."""
        try:
            if self.ranks.size > 1:
                distributed.barrier(self.failures)
        except RuntimeError:
            return False
        return True

    def _train(self, candidate: Candidate, leader: Candidate | None, is_last: bool) -> None:
        started, settings = self.budget.spent(), self._settings(candidate)
        place = self._place(candidate)
        trainer = self._build(settings, place)
        fit = Fit(
            settings,
            trainer,
            place,
            resumes=self.ranks.lead(lambda: run_folder.prepare_subfolder(place)),
        )
        candidate.build_seconds = self.budget.spent() - started
        start, saved_at = started - candidate.seconds, fit.resumer.saved_at
        fraction = 1.0 if is_last else self._fraction(candidate, settings.trainer.lr_decay)

        def end() -> float:
            return start + fraction * (self._deadline(candidate) - start)

        to_beat = self._merit(leader)[0] if leader else None
        referee = Referee(candidate, trainer, self.budget, to_beat, end, is_last)

        def watch() -> None:
            nonlocal saved_at
            if fit.resumer.saved_at != saved_at:
                candidate.deaths, saved_at = 1, fit.resumer.saved_at
                self._save()
            referee.after_step()

        with closing(fit.open_trackers(dashboards=False)) as trackers:
            try:
                fit.train(trackers, watch)
                self._record(candidate, trainer, "finished")
            except Halt as halt:
                if halt.status == "waiting":
                    self.ranks.lead(lambda: run_folder.make_empty(place))
                else:
                    fit.resumer.save()
                    self._record(candidate, trainer, halt.status, halt.note)

    def _record(
        self, candidate: Candidate, trainer: Trainer, status: Status, note: str = ""
    ) -> None:
        candidate.valid, candidate.steps = trainer.progress.best or {}, trainer.progress.step
        if status == "paused" and not candidate.valid:
            # Not through the trainer's own validation, which the winner's command could not repeat.
            before = self.budget.spent()
            with trainer.optimizer.averaged():
                candidate.valid = trainer.measure()
            candidate.validation_seconds = self.budget.spent() - before
        candidate.status, candidate.note = status, note
        if status == "finished" and candidate.steps == candidate.limits.get("trainer.max_steps"):
            candidate.note = "The budget set its length."

    def _settings(self, candidate: Candidate) -> Settings:
        keys = candidate.keys | self.held | candidate.limits | {BATCH: self._batch_size(candidate)}
        return settings_of(candidate.model, keys, self.reader.recipe)

    def _batch_size(self, candidate: Candidate) -> int:
        """A search that resumes on other ranks keeps each candidate's items of a step."""
        if BATCH in self.held:
            return self.held[BATCH]
        size = (defaults_for(candidate.model, self.reader.recipe) | candidate.keys)[BATCH]
        if (total := size * self.state.ranks) % self.ranks.size:
            raise HeddleError(
                f"resume=true: the search in {self.folder} began on {self.state.ranks} ranks, and "
                f"{self.ranks.size} cannot divide the {total} items of a step of "
                f"{candidate.label}. Use a number of ranks that can."
            )
        return total // self.ranks.size

    def _place(self, candidate: Candidate) -> Path:
        return self.folder / run_folder.CANDIDATES / str(self.state.trials.index(candidate))

    def _build(self, settings: Settings, folder: Path) -> Trainer:
        """The data is described once, and only the last data set is kept."""
        if not self.loaded or self.loaded[0] != _reading(settings):
            self.loaded = None
            stored = self.ranks.lead(lambda: stored_reading(settings))
            self.loaded = _reading(settings), setup.training_data(settings, self.reader, stored)
        with silenced(setup.log, self.described):
            self.described = True
            return setup.build_trainer(settings, self.loaded[1], self.ranks, folder)

    # The end

    def _name_winner(self) -> None:
        winner, trials = self._best("finished"), self.state.trials
        if winner is None:
            self.ranks.lead(self._clear)
            raise HeddleError(f"model=auto: no candidate could be trained. {trials[0].note}")
        for candidate in trials:
            if candidate.status == "paused":
                candidate.status, candidate.note = "dropped", "It was behind when the time ran out."
        self.state.winner = trials.index(winner)
        self._save()

    def _clear(self) -> None:
        """Leave the folder free for the next try."""
        shutil.rmtree(self.folder / run_folder.CANDIDATES, ignore_errors=True)
        for name in (SEARCH_STATE, "config.yaml"):
            (self.folder / name).unlink()

    def _promote(self, winner: Candidate) -> None:
        """Move the winner's files up. After an interruption, this does what is left to do."""
        place = self._place(winner)
        if winner.limits and (place / BEST).exists():
            description, weights = load_checkpoint(place / BEST, lazily=True)
            limited = replace(description, settings=self._settings(winner))
            step = read_tensors(place / BEST, lazily=True)["step"]
            save_checkpoint(place / BEST, limited, weights, step)
        for name in ("metrics.jsonl", BEST.parent):
            with suppress(FileNotFoundError):
                (place / name).replace(self.folder / name)
        shutil.rmtree(place.parent, ignore_errors=True)


def _distinct(task: Task, held: dict[str, Any], recipe: str | None) -> list[Candidate]:
    """The user's keys may make two candidates the same."""
    distinct: dict[str, Candidate] = {}
    for listed in candidates_for(task, recipe):
        keys = {key: value for key, value in listed.keys.items() if key not in held}
        candidate = Candidate(listed.model, keys, listed.share)
        distinct.setdefault(candidate.label, candidate)
    return list(distinct.values())


def _reading(settings: Settings) -> tuple[bool, bool]:
    """The keys in which candidates differ, and by which the data is read."""
    return settings.model.history, settings.model.ages
