"""No cell that is not yet known at a time moves a prediction at or before it.

Both models are trained afresh, with the default settings. So this also covers what is fitted:
scalers, vocabularies, the choice of history's columns, trees and thresholds.
"""

import pandas as pd
import pytest
from pyarrow import parquet

from tests.tables import train
from tests.timed_shop import DAY, KEYS, QUESTIONS, SPLIT, Shop

FIRST = {"node event": 0, "edge event": 1}  # These seeds are quick tests.
CASES = [
    pytest.param(question, seed, marks=() if FIRST.get(question) == seed else pytest.mark.slow)
    for question in QUESTIONS
    for seed in range(2)
]


def answers(shop, run, folder, now, asked):
    """Of the examples up to `now`, and of new questions at `now`."""
    if "link" in shop.question:
        pairs = [(c, p) for c in range(KEYS["customer"]) for p in range(KEYS["product"])]
        return [run.predict(pairs=pd.DataFrame(pairs, columns=["src", "dst"]).assign(time=now))]
    written = parquet.read_table(folder / "predictions.parquet").to_pandas()
    written = written[written.time <= now]
    if "edge event" in shop.question:
        pairs = shop.tables["visits"].iloc[asked].drop(columns=["y", "late", "done"])
        earlier = written[written.time < now.normalize()]
        return [earlier, run.predict(pairs=pairs), run.explain(pairs=pairs[:1])]
    if shop.question == "node event":
        own = written[(written.time < now.normalize()) | written.id.astype(int).isin(asked)]
        return [own, run.predict(ids=asked[:1]), run.explain(ids=asked[:1])]
    ids = [written.id.iloc[0]]
    return [
        written,
        run.predict(at=now),
        run.predict(ids=ids, at=now),
        run.explain(ids=ids, at=now),
    ]


def check(question, seed, tmp_path, peek=0 * DAY):
    shop, asked = Shop(question, seed), []
    now = pd.Timestamp(SPLIT["test"]) + 4 * DAY + pd.Timedelta(hours=9 * (seed % 2))
    if "event" in question:  # One event is asked, and the others of its day may change.
        events = shop.tables["order" if question == "node event" else "visits"]
        asked = [int(events["at"][events["at"] >= now].idxmin())]
        now = events["at"][asked[0]]
    found = []
    for name, tables in (("same", None), ("changed", shop.changed_after(now - peek, asked))):
        run = train(shop.graph(tables), tmp_path / name, epochs=2)
        tables = answers(shop, run, tmp_path / name, now, asked)
        found.append([t if isinstance(t, pd.DataFrame) else t.to_pandas() for t in tables])
    for same, changed in zip(*found, strict=True):
        assert len(same)
        # The label that is shown beside a prediction is no input.
        same, changed = (t.drop(columns="label", errors="ignore") for t in (same, changed))
        same, changed = same.reset_index(drop=True), changed.reset_index(drop=True)
        pd.testing.assert_frame_equal(same, changed, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("question", "seed"), CASES)
def test_no_cell_that_is_not_yet_known_moves_a_prediction(question, seed, tmp_path):
    check(question, seed, tmp_path)


@pytest.mark.slow
def test_cells_that_are_known_do_move_them(tmp_path):
    with pytest.raises(AssertionError, match="are different"):
        check("timed labels", 0, tmp_path, peek=2 * DAY)
