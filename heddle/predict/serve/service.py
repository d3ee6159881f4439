"""The version of a run that is being served, the line of requests for it, and its replacement."""

import asyncio
import gc
import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from heddle.engine.checkpoint import is_finished
from heddle.engine.out_of_memory import memory_advice
from heddle.features.pretrained import load_text_models
from heddle.features.text.model import encoding_on
from heddle.predict.predictor import Predictor
from heddle.predict.run import Run, snapshot
from heddle.predict.serve.redact_paths import private_places
from heddle.predict.serve.settings import ServeSettings
from heddle.runtime.errors import HeddleError
from heddle.tasks.base import PredictionRequest, ids_column
from heddle.tasks.pairs import PairTask

log = logging.getLogger(__name__)
T = TypeVar("T")


class Busy(Exception):
    """Too many requests are waiting."""


@dataclass(frozen=True)
class Version:
    """One checkpoint on one state of the data."""

    number: int  # From 1.
    predictor: Predictor
    begun: float  # When its loading began, by `time.perf_counter`.
    places: re.Pattern[str]  # What its errors must not show.

    def run(self, job: Callable[[], T]) -> T:
        try:
            with memory_advice("prediction"):
                return job()
        except HeddleError as error:
            raise type(error)(self.places.sub("", str(error))) from None


class Line:
    """Jobs that take turns on one thread, so that the event loop stays free to refuse more."""

    def __init__(self, most_waiting: int) -> None:
        self.thread, self.most_waiting = ThreadPoolExecutor(1), most_waiting
        self.length = 0  # With the running job. Only the event loop changes it.

    @contextmanager
    def place(self) -> Iterator[None]:
        """One request's place in the line, for any number of turns."""
        if self.length > self.most_waiting:
            raise Busy
        self.length += 1
        try:
            yield
        finally:
            self.length -= 1

    async def turn(self, job: Callable[..., T], *arguments: Any) -> T:
        """If the caller is cancelled while it waits, the job is never run."""
        return await asyncio.wrap_future(self.thread.submit(job, *arguments))


class Service:
    """A job reads `current` once, and a reload replaces it whole, so no answer mixes versions."""

    def __init__(self, settings: ServeSettings) -> None:
        self.settings = settings
        self.current = self._load(1, None)
        self.questions, self._reloads = (Line(settings.limits.waiting) for _ in range(2))
        self._stepping = asyncio.Lock()

    def __enter__(self) -> "Service":
        return self

    def __exit__(self, *_: object) -> None:
        for line in (self._reloads, self.questions):
            line.thread.shutdown(cancel_futures=True)

    async def ask(self, job: Callable[[Predictor], T]) -> tuple[int, T]:
        """The number of the version that answered, and its answer."""

        def whole() -> tuple[int, T]:
            version = self.current
            return version.number, version.run(lambda: job(version.predictor))

        with self.questions.place():
            return await self.questions.turn(whole)

    async def ask_in_steps(self, job: Callable[[Predictor], Iterable[T]]) -> tuple[int, list[T]]:
        """Each item takes a turn of its own. Only one such turn is in the line at a time, so an
        `ask` waits for at most one item, however many long jobs there are."""
        version, found = self.current, list[T]()

        def steps() -> Iterator[bool]:
            for item in job(version.predictor):
                found.append(item)
                yield True

        step, more = partial(next, steps(), False), True
        with self.questions.place():
            while more:
                async with self._stepping:
                    more = await self.questions.turn(version.run, step)
        return version.number, found

    async def reload(self) -> bool:
        """Whether the files, as they are now or later, are being served. The log says why not."""
        asked = time.perf_counter()
        with self._reloads.place():
            return await self._reloads.turn(lambda: self.current.begun > asked or self._replace())

    def _replace(self) -> bool:
        try:
            self.current = self._load(self.current.number + 1, self.current.predictor)
        except Exception as error:
            crashed = not isinstance(error, HeddleError | OSError)
            log.error("The reload failed: %s", error, exc_info=crashed)
            return False
        finally:
            # A predictor holds cycles. By this turn, no question uses the old one any more.
            self.questions.thread.submit(gc.collect)
        return True

    @memory_advice("prediction")
    def _load(self, number: int, replaced: Predictor | None) -> Version:
        settings, begun = self.settings, time.perf_counter()
        folder = Path(str(settings.run_dir)).expanduser().resolve()  # A link may move meanwhile.
        run = Run(
            folder,
            devices=vars(settings.devices),
            layer=settings.model.layer,
            accept=settings.accept,
        )
        _require_finished(folder)
        predictor = snapshot(run, settings.data.drop_relations, settings.data.path)
        _require_finished(folder)  # A resumed training may have replaced the model meanwhile.
        predictor.require_data_of(replaced or predictor)
        _rehearse(predictor)
        log.info("Loaded version %s in %.1f s.", number, time.perf_counter() - begun)
        return Version(number, predictor, begun, private_places(predictor.reader))


def _require_finished(folder: Path) -> None:
    if not is_finished(folder):
        raise HeddleError(
            f"The run in {folder} has not finished: it has no summary.json. Wait for it, or finish "
            "it with resume=true."
        )


def _rehearse(predictor: Predictor) -> None:
    """Ask about one node. That proves the model can answer, and spares the first request the
    loading of kernels and the building of indexes."""
    stored = predictor.description.task
    task, _ = predictor._unlabelled(PredictionRequest())
    try:
        with encoding_on(predictor.settings.devices.compute):
            load_text_models(task.dataset)
    except HeddleError as error:
        log.warning("Warning: rows with new text will be refused: %s", error)
    # Reasons quote the tables' cells. Read later, those could be of another version.
    _ = predictor.cells._tables
    node_type = stored.target.get("node_type") or task.dataset.graph.node_types[0]
    node_type = task.relations[0].src if isinstance(task, PairTask) else node_type
    nodes = task.dataset.graph.nodes_of(node_type)
    asked = PredictionRequest(ids_column(task.dataset, nodes[task.dataset.is_asked(nodes)][:1]))
    if not stored.name.startswith(("edge_", "unsupervised")):
        list(predictor.answer(asked))
    elif task.embeds_nodes and task.job.has_network:  # Pairs would need columns of their own.
        list(predictor.embeddings(node_type, asked))
