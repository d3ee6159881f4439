"""Text features from a pretrained model, which stays the same from training to prediction."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from heddle.data.dataset import Dataset
from heddle.data.mapped import RowWriter, first_not_finite
from heddle.features.text.folder import folder_revision
from heddle.features.text.model import TextModel
from heddle.ingest.cells import values
from heddle.ingest.cells.table import Table
from heddle.ingest.spec.spec import FeatureSpec
from heddle.ingest.tables.row_cells import ExtendedTable
from heddle.runtime.errors import HeddleError

FITTED_TEXTS = 10_000  # The centre and the scale come from at most so many.
_BLOCK_ROWS = 4096


def pretrained_vectors(
    table: Table, spec: FeatureSpec, fit_rows: np.ndarray, state: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    """`[rows, width]`, centred and scaled, and which rows are empty, and so zero.

    `state` names the model, and gets what it lacks of the revision, centre and scale.
    """
    cells = values.text(table, spec.column)
    texts = values.distinct(cells)
    codes = values.codes(cells, texts)
    missing, title = codes < 0, f"{table.source.file}, '{spec.column}'"
    try:
        if isinstance(table, ExtendedTable):
            vectors = _with_new_rows(spec, state, texts, codes[~table.are_new()], title)
        else:
            # A column without any text still needs the model's width.
            texts = texts if len(texts) else pa.array(["-"], values.TEXT)
            vectors = _cached_vectors(_model(spec, state), texts, title)
        if first_not_finite(vectors) is not None:
            raise HeddleError("it gives values that are not finite. Choose another model.")
    except HeddleError as error:
        problem = f"the text model '{state['model']}' cannot be used: {error}"
        raise table.column_error(spec.column, problem) from error
    if "centre" not in state:
        seen = np.unique(codes[fit_rows & ~missing])
        sample = vectors[seen[:: len(seen) // FITTED_TEXTS + 1] if len(seen) > 1 else [0]]
        centre = sample.mean(0) * (len(seen) > 1)
        spread = float(np.sqrt(np.square(sample - centre).sum(1).mean()))
        state.update(width=len(centre), centre=centre.tolist(), spread=spread or 1.0)
    centre, matrix = np.array(state["centre"], np.float32), RowWriter(len(codes))
    for block in np.array_split(codes, len(codes) // _BLOCK_ROWS + 1):
        rows = (vectors[block] - centre) / state["spread"]
        rows[block < 0] = 0
        matrix.append(torch.from_numpy(rows))
    return matrix.finish().numpy(), missing


def load_text_models(dataset: Dataset) -> None:
    """Ahead of the first new text. Loading from cached vectors has not needed them."""
    tables = *dataset.encoders.values(), *dataset.readings.get("edge_encoders", {}).values()
    for state in (state for states in tables for state in states if "revision" in state):
        folder = Path(state["folder"]) if state["folder"] else None
        TextModel(state["model"], state["revision"], folder).encode(["-"])


def _cached_vectors(model: TextModel, texts: pa.Array, title: str) -> np.ndarray:
    from heddle.features.text.cache import text_vectors  # Only text models need its library.

    return text_vectors(model, texts, title)


def _with_new_rows(
    spec: FeatureSpec, state: dict[str, Any], texts: pa.Array, old: np.ndarray, title: str
) -> np.ndarray:
    """Only the texts numbered in `old` go through the cache: a request's leave no trace."""
    vectors = np.zeros((len(texts) + 1, state["width"]), np.float32)
    is_old = np.isin(np.arange(len(texts)), old)
    if is_old.any():
        vectors[:-1][is_old] = _cached_vectors(_model(spec, state), texts.filter(is_old), title)
    if not is_old.all():
        vectors[:-1][~is_old] = _model(spec, state).encode(texts.filter(~is_old).to_pylist())
    return vectors


def _model(spec: FeatureSpec, state: dict[str, Any]) -> TextModel:
    name = state["model"]
    if "revision" not in state:
        model = TextModel.find(name, spec.folder, spec.revision)
        state.update(revision=model.revision, folder=model.folder and str(model.folder))
        return model
    if not state["folder"]:
        return TextModel(name, state["revision"])
    # The folder may have moved, to where the spec now says.
    places = [path for path in (spec.folder, Path(state["folder"])) if path and path.is_dir()]
    for folder in places:
        if folder_revision(folder) == state["revision"]:
            state["folder"] = str(folder)
            return TextModel(name, state["revision"], folder)
    if places:
        raise HeddleError(
            f"the files in {places[0]} have changed since training, and would give other vectors. "
            "Name a copy of the old ones as `model` in graph.yaml, or train again."
        )
    raise HeddleError(
        f"its folder {state['folder']} is gone. Name the new place as `model` in graph.yaml."
    )
