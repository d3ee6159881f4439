"""`rows=` gives what batch scoring gives once the rows are in the files."""

import numpy as np
import pandas as pd
import pytest

import heddle
from heddle.dataset.new_rows import RowReader
from tests.predict.growing_shop import (
    FORECAST,
    SEGMENT,
    TABLES,
    assert_same,
    grown,
    spec_of,
    trained,
    write,
)

DATES = {"by": "time", "valid": "2024-03-15", "test": "2024-04-05"}
LINKS, RATING = {"edge": "bought"}, {"edge": "bought", "column": "rating", "type": "numeric"}
NEXT = LINKS | {"horizon": "14d", "repeats": True, "split": DATES}
DEGREES = {"customer": {"degrees": True}, "maker": {"degrees": True}}
FEW = {"fanouts": 3}
CASES = {
    "node": (spec_of(SEGMENT, **DEGREES), {"data": {"feature_dtype": "float16"}}),
    "node-deep-sage": (spec_of(SEGMENT), {"model": "graphsage", "model.num_layers": 3}),
    "node-weighted": (spec_of(SEGMENT), {"sampler": FEW | {"strategy": "weighted"}}),
    "node-at": (spec_of(SEGMENT, True), {"sampler": FEW}),
    "node-lstm": (
        spec_of(SEGMENT, True),
        {"model": "graphsage", "model.aggr": "lstm", "sampler": FEW},
    ),
    "node-labels": (spec_of(SEGMENT), {"model.label_input": True}),
    "forecast-labels": (spec_of(FORECAST, True), {"model.label_input": True}),
    "node-rgat": (spec_of(SEGMENT), {"model": "rgat"}),
    "forecast-hgt": (spec_of(FORECAST, True), {"model": "hgt"}),
    "forecast": (spec_of(FORECAST, True), {}),
    "forecast-total": (spec_of(FORECAST, True), {"sampler": {"fanout_scope": "total"}}),
    "edge": (spec_of(RATING, **DEGREES), {}),
    "edge-history": (spec_of(RATING, True), {"model.history": True, "sampler": FEW}),
    "link": (spec_of(LINKS), {}),
    "link-forecast": (spec_of(NEXT, True), {}),
}


def questions(spec, rows, random):
    sales = rows["bought"] + [TABLES["bought"][i] for i in random.integers(500, size=3)]
    pairs, timed = pd.DataFrame(sales).drop(columns="rating"), "time" in spec["edges"]["bought"]
    ids, at = list(pairs["customer"][:2]), {"at": "2024-03-01"} if timed else {}
    if "node" in spec["predict"]:
        return [{"ids": ids[:1]}, {"ids": ids} | at, {}]
    asked = [{"pairs": pairs.drop(columns="day")}, *[{"pairs": pairs}] * timed]
    return asked + [{"ids": ids, "top_k": 4}, at] * ("column" not in spec["predict"])


@pytest.mark.parametrize("case", CASES)
def test_new_rows_give_what_appending_them_to_the_files_gives(case, tmp_path, monkeypatch):
    spec, settings = CASES[case]
    folder, moved = trained(tmp_path, spec, **settings).run_dir, 0
    # A few of the new rows come weeks after all others.
    run, batch = (heddle.Run(folder, accept=["stale"]) for _ in range(2))
    random = np.random.default_rng(len(case))
    monkeypatch.delattr(RowReader, "tables")  # None of these rows needs the old ones.
    monkeypatch.setattr("heddle.predict.loaded.FEW_EDGES", 0)  # So batch scoring has no overlay.
    old = questions(spec, {"bought": []}, random)[0]
    before = run.predict(**old)
    for trial, sizes in enumerate([(0, 0, 2, 0), (3, 2, 30, 6)]):
        rows = grown(TABLES, random, *sizes, days=140)
        graph = heddle.load_graph(write(tmp_path / str(trial), spec, TABLES, rows))
        rows = {name: own for name, own in rows.items() if name in spec["nodes"] | spec["edges"]}
        for question in [old, *questions(spec, rows, random)]:
            assert_same(run.predict(rows=rows, **question), batch.predict(graph, **question))
        moved += not run.predict(rows=rows, **old).equals(before)
    assert moved
    assert run.predict(**old).equals(before)
