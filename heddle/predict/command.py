"""The `heddle-predict` command."""

from contextlib import suppress
from pathlib import Path

from heddle.dataset.readers.registry import open_reader
from heddle.engine.out_of_memory import memory_advice
from heddle.predict.explain.page import write_page
from heddle.predict.explain.table import DEFAULT_TOP, as_table, explanations
from heddle.predict.output import choose_output, recorded_write
from heddle.predict.run import Run
from heddle.reporting.export import write_tables
from heddle.reporting.trackers import to_json
from heddle.runtime.errors import HeddleError
from heddle.settings import PredictSettings
from heddle.tasks.base import PredictionRequest


@memory_advice("prediction")
def run_prediction(settings: PredictSettings) -> str:
    """Do what the settings ask for. Returns the file that was written, or the metrics as JSON."""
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
    output = choose_output(settings, readers)
    asked = PredictionRequest(
        settings.explain or settings.ids,
        settings.at,
        settings.examples,
        settings.pairs,
        settings.top_k,
        settings.relation,
    )
    suffix = Path(settings.output or "").suffix
    with recorded_write(output, settings) as scratch:
        if settings.explain is not None:
            found = explanations(predictor, asked, settings.top or DEFAULT_TOP)
            if suffix.lower() == ".html":
                write_page(scratch, list(found))
            else:
                write_tables(scratch, [as_table(found)], suffix)
        elif settings.embeddings:
            write_tables(scratch, predictor.embeddings(settings.embeddings, asked), suffix)
        else:
            write_tables(scratch, predictor.answer(asked, None, settings.threshold), suffix)
    return str(output)
