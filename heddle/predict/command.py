"""The `heddle-predict` command."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from heddle.dataset.readers.registry import open_reader
from heddle.engine.out_of_memory import memory_advice
from heddle.predict.database_output import DatabaseOutput
from heddle.predict.explain.page import write_page
from heddle.predict.explain.table import DEFAULT_TOP, as_table, explanations
from heddle.predict.output import choose_output, recorded_write
from heddle.predict.predictor import Predictor
from heddle.predict.run import Run
from heddle.reporting.export import write_tables
from heddle.reporting.trackers import to_json
from heddle.runtime.errors import HeddleError
from heddle.settings import PredictSettings
from heddle.tasks.base import PredictionRequest


@memory_advice("prediction")
def run_prediction(settings: PredictSettings) -> str:
    """Do what the settings ask for. Returns where it wrote, or the metrics as JSON."""
    run = Run(
        str(settings.run_dir),
        devices=vars(settings.devices),
        layer=settings.model.layer,
        accept=settings.accept,
    )
    predictor = run._predictor(None, settings.data.drop_relations, settings.data.path)
    if settings.evaluate:
        return to_json(predictor.evaluate(settings.threshold))
    readers, trained = [predictor.reader], predictor.description.settings.data
    if settings.data.path and trained.kind == "tables":
        with suppress(HeddleError, OSError):  # The graph of training may be gone.
            readers.append(open_reader(trained))
    asked = PredictionRequest(
        settings.explain or settings.ids,
        settings.at,
        settings.examples,
        settings.pairs,
        settings.top_k,
        settings.relation,
        settings.candidates,
        settings.exclude,
        settings.similar,
        None if settings.similar is None else settings.embeddings,
    )
    if settings.table:
        DatabaseOutput.of(settings, readers).write(_tables(predictor, asked, settings))
        return str(settings.output)
    output, suffix = choose_output(settings, readers), Path(settings.output or "").suffix
    with recorded_write(output, settings) as scratch:
        if suffix.lower() == ".html":
            write_page(scratch, list(explanations(predictor, asked, settings.top or DEFAULT_TOP)))
        else:
            write_tables(scratch, _tables(predictor, asked, settings), suffix)
    return str(output)


def _tables(
    predictor: Predictor, asked: PredictionRequest, settings: PredictSettings
) -> Iterable[pa.Table]:
    if settings.explain is not None:
        return [as_table(explanations(predictor, asked, settings.top or DEFAULT_TOP))]
    if settings.embeddings and settings.similar is None:
        return predictor.embeddings(settings.embeddings, asked, None, settings.unknown)
    return predictor.answer(asked, None, settings.threshold, settings.unknown)
