"""Long tables are read in pieces and kept in files. That must change nothing in the result."""

import mmap

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import heddle
from heddle.data.dataset import TEST, TRAIN, VALID
from heddle.dataset.load import load_dataset
from heddle.dataset.readers.registry import DataSettings
from heddle.ingest.files import limits
from heddle.ingest.read_options import ReadOptions
from heddle.questions import thinning
from heddle.runtime import pieces
from heddle.runtime.errors import HeddleError
from heddle.training.digests import data_digests

FORECAST = {"of": "bought", "aggregate": "any"}


def use_small_pieces(patch):
    for name, value in (("ROWS", 257), ("HELD_BYTES", 1000), ("_FEW_TO_SORT", 10)):
        patch.setattr(pieces, name, value)


@pytest.fixture
def small_pieces(monkeypatch):
    use_small_pieces(monkeypatch)


def sales(count=3000):
    """In order of time, with empty cells, returns and rows that repeat."""
    random = np.random.default_rng(0)
    hours = np.sort(random.integers(0, 24 * 200, count // 3)).repeat(3)
    return pd.DataFrame(
        {
            "customer": pd.Series(random.zipf(1.2, count) % 150, dtype="Int64").mask(
                random.random(count) < 0.05
            ),
            "product": [f"p{n}" for n in random.zipf(1.5, count) % 20],
            "at": pd.Timestamp("2023-01-01") + pd.to_timedelta(hours, "h"),
            "quantity": random.integers(-1, 6, count),
            "price": np.where(random.random(count) < 0.1, np.nan, random.random(count).round(1)),
            "channel": random.choice(["web", "shop", ""], count),
        }
    )


def write(folder, frame, kind="parquet", forecast=FORECAST):
    folder.mkdir(exist_ok=True)
    if kind == "folder":
        (folder / "sales.folder").mkdir()
        for at in range(0, len(frame), 600):
            frame[at : at + 600].to_parquet(folder / f"sales.folder/{at:05}.parquet", index=False)
    elif kind == "csv":  # The first piece has only days that could be months.
        frame.to_csv(folder / "sales.csv", index=False, date_format="%d/%m/%Y %H:%M")
    else:
        frame.to_parquet(folder / "sales.parquet", index=False)
    bought = {
        "file": f"sales.{kind}",
        "src": {"type": "customer", "column": "customer"},
        "dst": {"type": "product", "column": "product"},
        "time": "at",
        "features": {"quantity": "numeric", "price": "numeric", "channel": "category"},
        "where": {"quantity": {"above": 0}},
    }
    predict = {"node": "customer", "forecast": forecast, "horizon": "10d"}
    spec = {"edges": {"bought": bought}, "predict": predict}
    (folder / "graph.yaml").write_text(yaml.safe_dump(spec))
    return folder


def load(folder, cache):
    settings = DataSettings(cache_dir=str(cache))
    return load_dataset(heddle.load_graph(folder), settings, ReadOptions(history=True))


@pytest.mark.parametrize(
    ("kind", "forecast"),
    [
        ("parquet", FORECAST),
        ("csv", {"of": "bought", "aggregate": "sum", "column": "price"}),
        ("folder", FORECAST | {"where": {"channel": "web"}}),
    ],
)
def test_pieces_give_the_same_data_set(tmp_path, monkeypatch, kind, forecast):
    frame = sales()
    frame.loc[:299, "at"] = frame["at"][0] + pd.Timedelta("1h")
    folder = write(tmp_path / "data", frame, kind, forecast)
    whole = load(folder, tmp_path / "a")
    use_small_pieces(monkeypatch)
    cut = load(folder, tmp_path / "b")
    assert data_digests(cut) == data_digests(whole)
    assert (cut.readings, cut.notes, cut.warnings) == (whole.readings, whole.notes, whole.warnings)
    assert torch.equal(cut.examples.order, whole.examples.order)


@pytest.mark.usefixtures("small_pieces")
def test_an_error_in_a_late_piece_names_its_row(tmp_path):
    frame = sales().assign(quantity=1)
    frame["at"] = frame["at"].astype(str)
    frame.loc[2500, "at"] = "soon"
    with pytest.raises(HeddleError, match="row 2502, column 'at': 'soon'"):
        load(write(tmp_path / "data", frame, "csv"), tmp_path / "cache")


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("count", [0, 9, 200, 5000])
def test_sorting_in_pieces_is_numpys(count):
    random = np.random.default_rng(count)
    floats = random.choice([np.nan, -np.inf, -0.0, 0.0, 1.5, 1e300], count)
    wide = random.choice([-(2**63), 0, 2**63 - 1], count)
    keys = [floats, wide, np.ones(count), (random.zipf(1.3, count) % 90 - 5).astype(np.int32)]
    parts = list(pieces.sorted_pieces(keys))
    np.testing.assert_array_equal(np.concatenate(parts), np.lexsort(keys))
    assert sum(len(set(keys[-1][part])) for part in parts) == len(set(keys[-1]))
    assert len(parts) > 1 or count <= pieces.ROWS


@pytest.mark.usefixtures("small_pieces")
def test_a_long_column_lies_in_a_file_that_has_no_name(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "cache_root", lambda: tmp_path)
    matrix, short = np.arange(3000.0).reshape(-1, 3), np.arange(9)
    kept = pieces.spilled(matrix)
    np.testing.assert_array_equal(kept, matrix)
    assert isinstance(kept.base.base.obj, mmap.mmap) and not list(tmp_path.iterdir())
    assert pieces.spilled(kept) is kept and pieces.spilled(short) is short
    monkeypatch.setattr(pieces, "cache_root", lambda: tmp_path / "gone")
    with pytest.raises(HeddleError, match="choose another folder with HEDDLE_CACHE_DIR"):
        pieces.spilled(matrix)


@pytest.mark.parametrize("kind", ["parquet", "csv", "folder"])
def test_too_many_rows_are_refused_as_they_are_read(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(limits, "memory_limit", lambda: 2000 * limits.BYTES_PER_ROW)
    with pytest.raises(HeddleError, match=r"has about [\d,]+ rows, and the limit .* is 2,000"):
        load(write(tmp_path / "data", sales(), kind), tmp_path / "cache")


def rows_of(dataset, split):
    examples = dataset.examples
    columns = examples.subjects[0], examples.time, examples.labels.values
    return set(zip(*(column[examples.split == split].tolist() for column in columns), strict=True))


def test_very_many_examples_are_sampled_but_the_test_stays_whole(tmp_path, monkeypatch):
    folder = write(tmp_path / "data", sales())
    whole = load(folder, tmp_path / "a")
    monkeypatch.setattr(thinning, "MOST_EXAMPLES", 200)
    thin = load(folder, tmp_path / "b")
    assert rows_of(thin, TEST) == rows_of(whole, TEST) and thin.examples.weight is None
    for split in (TRAIN, VALID):
        assert rows_of(thin, split) < rows_of(whole, split)
        assert 150 < len(rows_of(thin, split)) < 250
    assert any("keeps a random" in note for note in thin.notes)
    shuffled = load(
        write(tmp_path / "other", sales().sample(frac=1, random_state=0)), tmp_path / "c"
    )
    assert rows_of(shuffled, TRAIN) == rows_of(thin, TRAIN)


def test_a_rare_class_is_kept_and_the_weights_undo_that(tmp_path, monkeypatch):
    forecast = {"of": "bought", "aggregate": "count", "above": 8}
    folder = write(tmp_path / "data", sales(), forecast=forecast)
    whole = load(folder, tmp_path / "a").examples
    monkeypatch.setattr(thinning, "MOST_EXAMPLES", 600)
    thin = load(folder, tmp_path / "b").examples
    before, after = (e.labels.values[e.rows["train"]] for e in (whole, thin))
    assert 0 < before.sum() == after.sum() <= 60 and len(after) < len(before) / 2
    weighted = np.average(after, weights=thin.weight[thin.rows["train"]])
    assert weighted == pytest.approx(float(before.double().mean()), rel=0.1)
