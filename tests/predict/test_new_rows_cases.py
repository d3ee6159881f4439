"""`rows=`: rows that change old ones, spellings, mistakes, and the work that a request takes."""

import datetime
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest

import heddle
from heddle import HeddleError
from heddle.data.merged_runs import MergedRuns
from heddle.data.sampler import NeighborSampler
from heddle.dataset.new_rows import RowReader
from heddle.ops.cpu.sampling import draw_positions
from heddle.predict.run import snapshot
from heddle.tasks.base import PredictionRequest
from tests.predict.growing_shop import (
    FORECAST,
    SEGMENT,
    TABLES,
    assert_same,
    end,
    grown,
    spec_of,
    trained,
    write,
)
from tests.specs import read

SALE, REVIEW = TABLES["bought"][0] | {"amount": 2}, TABLES["review"][0]
CUSTOMER, PRODUCT = TABLES["customer"][0], TABLES["product"][0]
TIMED = spec_of(FORECAST, True)


@pytest.fixture(scope="module")
def forecast(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("forecast"), TIMED)


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("node"), spec_of(SEGMENT), **{"model.label_input": True})


def appended(run, folder, spec, tables, rows, **question):
    graph = heddle.load_graph(write(folder / "appended", spec, tables, rows))
    return heddle.Run(run.run_dir, graph).predict(**question)


STRAY = {"bought": [SALE | {"customer": "stray"}, SALE | {"customer": "x"}]}
ARRIVES = {"customer": [CUSTOMER | {"customer": "stray"}]}
YOUNG = {"customer": {"where": {"age": {"not": 64}}}}
OLD = next(row for row in TABLES["customer"] if row["age"] == 64)
AGAIN = {"product": [PRODUCT | {"title": "big big", "maker": "m9"}], "bought": [SALE]}
# What graph.yaml says, what the old tables also hold, the rows, and whether those change old rows.
SPECIAL = {
    "an id that was added gets a row": ({"bought": {"dangling": "add"}}, STRAY, ARRIVES, True),
    "an id that was dropped gets a row": ({"bought": {"dangling": "drop"}}, STRAY, ARRIVES, True),
    "ids are added": (
        {"bought": {"dangling": "add"}},
        STRAY,
        {"bought": [SALE | {"customer": "t"}], "customer": [CUSTOMER | {"customer": "z"}]},
        False,
    ),
    "ids are dropped": ({"bought": {"dangling": "drop"}}, {}, STRAY, False),
    "an edge names a node that was left out": (
        YOUNG,
        {},
        {
            "bought": [SALE | {"customer": name} for name in (OLD["customer"], "new")],
            "customer": [OLD | {"customer": "new"}],
        },
        False,
    ),
    "the first row counts": ({"product": {"duplicates": "first"}}, {}, AGAIN, False),
    "the last row counts": ({"product": {"duplicates": "last"}}, {}, AGAIN, True),
    "a symmetric edge comes again, heavier": (
        {"knows": {"weight": "weight"}},
        {},
        {"knows": [TABLES["knows"][0] | {"weight": 9}]},
        True,
    ),
}


@pytest.mark.parametrize("case", SPECIAL)
def test_a_snapshot_takes_rows_that_meet_old_ones_without_its_files(
    case, forecast, tmp_path, monkeypatch
):
    changes, more, rows, changes_old_rows = SPECIAL[case]
    spec, tables = (
        spec_of(FORECAST, True, **changes),
        {k: v + more.get(k, []) for k, v in TABLES.items()},
    )
    tables["knows"] = [row | {"weight": 1} for row in tables["knows"]]
    predictor = snapshot(forecast, path=str(write(tmp_path / "old", spec, tables)))
    shutil.rmtree(tmp_path / "old")
    if not changes_old_rows:
        monkeypatch.delattr(RowReader, "whole")
    (found,) = predictor.answer(PredictionRequest(), rows)
    assert_same(found, appended(forecast, tmp_path, spec, tables, rows))


def test_a_node_of_training_that_comes_back_has_its_embedding_label_and_split(labelled, tmp_path):
    names = {"customer": {row["customer"] for row in TABLES["customer"][:4]}}
    names |= {"a": names["customer"], "b": names["customer"], "product": {PRODUCT["product"]}}
    rows = {
        entry: [row for row in TABLES[entry] if any(row.get(k) in v for k, v in names.items())]
        for entry in ("customer", "product", "bought", "knows")
    }
    rest = {entry: [row for row in TABLES[entry] if row not in rows[entry]] for entry in rows}
    graph = heddle.load_graph(write(tmp_path, spec_of(SEGMENT), rest))
    found = heddle.Run(labelled.run_dir, graph, accept=["history"]).predict(rows=rows)
    assert_same(found.sort_by("id"), labelled.predict().sort_by("id"))


@pytest.mark.parametrize("limit", [("CHUNK_BYTES", 20_000), ("memory_limit", lambda: 0)])
def test_small_chunks_and_no_room_to_remember_change_no_answer(labelled, limit, monkeypatch):
    rows = {"bought": [SALE], "customer": [CUSTOMER | {"customer": "new"}]}
    expected = labelled.predict(rows=rows)
    monkeypatch.setattr(f"heddle.engine.layerwise.{limit[0]}", limit[1])
    assert_same(heddle.Run(labelled.run_dir).predict(rows=rows), expected)


def test_rows_with_no_id_give_an_empty_table(forecast, labelled):
    for run in (forecast, labelled):
        assert len(run.predict(ids=[], rows={"bought": [SALE]})) == 0


def test_a_row_may_come_in_parts_under_the_entries_that_share_its_table(forecast):
    whole, ids = REVIEW | {"review": "new", "stars": 3}, [REVIEW["customer"]]
    parts = {
        "review_visit": [{"review": "new", "visit": whole["visit"]}],
        "review": [{"review": "new", "stars": 3}],
        "review_customer": [{"Review": "new", "Customer": whole["customer"]}],
    }
    expected = forecast.predict(ids=ids, rows={"review": [whole]})
    assert not expected.equals(forecast.predict(ids=ids))
    for rows in (parts, {name: [whole] for name in parts}, {"review": pd.DataFrame([whole])}):
        assert forecast.predict(ids=ids, rows=rows).equals(expected)


def test_cells_are_read_as_those_of_training_were(tmp_path):
    """Alone, 01/02/2024 and 1,250 could each mean two things."""
    spec = spec_of(FORECAST, True, product={"features": {"tags": "tags", "look": "vector"}})
    spec["nodes"]["product"]["features"]["look"] = {"type": "vector", "file": "look.npy"}
    spec["nodes"]["product"]["duplicates"] = "last"
    sales = [
        row
        | {
            "day": f"{pd.Timestamp(row['day']):%d/%m/%Y}",
            "amount": f"{row['amount']:.1f}".replace(".", ","),
        }
        for row in TABLES["bought"]
    ]
    tables, looks = TABLES | {"bought": sales}, np.random.default_rng(0).random((16, 2))
    for folder, count in (("data", 15), ("appended", 16)):
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "look.npy", looks[:count])
    run, ids = trained(tmp_path, spec, tables), [SALE["customer"]]
    for name in ("new", PRODUCT["product"]):
        sale, product = SALE | {"product": name}, PRODUCT | {"product": name, "tags": "red|cup"}
        written = {
            "bought": [sale | {"day": "01/02/2024", "amount": "1,250"}],
            "product": [product],
        }
        typed = {"bought": [sale | {"day": datetime.date(2024, 2, 1), "amount": 1.25}]}
        question = {"ids": ids, "at": "2024-02-01"}
        expected = appended(run, tmp_path, spec, tables, written, **question)
        for rows in (written, typed):
            rows = rows | {"product": [product | {"tags": ["red", "cup"], "look": looks[15]}]}
            assert_same(run.predict(rows=rows, **question), expected)


def sales(**cells):
    return {"bought": [SALE, SALE, {k: v for k, v in (SALE | cells).items() if v is not ...}]}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([SALE], "rows: expected {ENTRY"),
        ({"bougth": [SALE]}, "rows.bougth: .* Did you mean 'bought'"),
        ({"maker": [{}]}, "rows.maker: this type has no table"),
        ({"bought": "sales.csv"}, "rows.bought: expected a list"),
        ({"bought": ["sales.csv"]}, r"rows.bought\[0\]: expected {column"),
        (sales(amount="many"), r"rows.bought\[2\].amount: 'many' is not a finite number"),
        (sales(amount=float("inf")), r"rows.bought\[2\].amount: .* not a finite number"),
        (sales(amount={"file": "x"}), r"rows.bought\[2\].amount: expected text"),
        (sales(amount=...), r"rows.bought\[2\].amount: the row lacks"),
        (sales(channel=..., chanel="web"), r"rows.bought\[2\].chanel: .* Did you mean 'channel'"),
        (sales(channel=..., via="web"), r"rows.bought\[2\].via: the table has no such column"),
        (sales(coupon=None), r"rows.bought\[2\].coupon: the table has no such column"),
        (sales(channel="\ud800"), r"rows.bought\[2\].channel: .* UTF-8"),
        (sales(day="soon"), r"rows.bought\[2\].day: 'soon' is not a date"),
        (sales(day=...), r"rows.bought\[2\].day: this row has no valid time"),
        (sales(weight=0), r"rows.bought\[2\].weight: .* above zero"),
        (sales(product="p-1"), r"rows.bought\[2\].product: the product id 'p-1' is not in"),
        ({"customer": [CUSTOMER]}, r"rows.customer\[0\].customer: the graph has the customer"),
        ({"customer": [{"customer": None}]}, r"rows.customer\[0\].customer: this row has no id"),
        ({"customer": [{"customer": "n"}] * 2}, r"\[1\].customer: .* from rows.customer\[0\]"),
        ({"review": [{"review": "n"}]}, r"rows.review\[0\].review: .* is joined to 0 visit"),
    ],
)
def test_a_mistake_names_its_field(forecast, rows, message):
    with pytest.raises(HeddleError, match=message) as caught:
        forecast.predict(ids=[SALE["customer"]], rows=rows)
    assert str(forecast.run_dir.parent) not in str(caught.value)


@pytest.mark.parametrize("kind", ["csv", "parquet", "jsonl", "frame", "partition", "sqlite"])
def test_a_table_of_any_format_knows_its_unused_columns(tmp_path, kind):
    frame, path = pd.DataFrame({"s": ["a"], "d": ["b"], "Spare": [1]}), tmp_path / f"t.{kind}"
    place = {"file": frame if kind == "frame" else str(path)}
    if kind == "csv":
        frame.to_csv(path, index=False)
    elif kind == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif kind == "sqlite":
        with closing(sqlite3.connect(path)) as connection:
            frame.to_sql("t", connection, index=False)
        place = {"database": str(path), "table": "t"}
    elif kind != "frame":
        frame.to_parquet(path, partition_cols=["Spare"] if kind == "partition" else None)
    spec = {"edges": {"e": place | {"src": end("user", "s"), "dst": end("item", "d")}}}
    assert read(spec).readings["headers"] == {"edges.e": ["d", "s", "spare"]}


def test_a_new_node_is_gone_after_its_request(forecast):
    assert len(forecast.predict(ids=["new"], rows={"customer": [{"customer": "new"}]})) == 1
    with pytest.raises(HeddleError, match="no customer 'new'"):
        forecast.predict(ids=["new"])


@pytest.fixture
def edges_read(monkeypatch):
    """Counts the edges that samplers draw and that overlays look up."""
    counts, hop, look_up = [], NeighborSampler.hop, MergedRuns.edges_at

    def counted_hop(*args, **kwargs):
        counts.append(int((block := hop(*args, **kwargs)).degree.sum()))
        return block

    def counted_draw(*args):
        counts.append(len((drawn := draw_positions(*args))[1]))
        return drawn

    def counted_look_up(self, runs, places):
        counts.append(len(places))
        return look_up(self, runs, places)

    monkeypatch.setattr(NeighborSampler, "hop", counted_hop)
    monkeypatch.setattr("heddle.data.drawing.draw_positions", counted_draw)
    monkeypatch.setattr(MergedRuns, "edges_at", counted_look_up)

    def during(ask):
        counts.clear()
        ask()
        return sum(counts)

    return during


HUB_EDGES = 3000


def with_hub(run, spec, folder):
    """The customer and the product of `SALE` both become hubs."""
    more = grown(TABLES, np.random.default_rng(1), 0, 0, 2 * HUB_EDGES, 0)["bought"]
    ends = {"customer": SALE["customer"]}, {"product": SALE["product"]}
    more = [row | {"amount": 1} | ends[at % 2] for at, row in enumerate(more)]
    return heddle.Run(run.run_dir, heddle.load_graph(write(folder, spec, TABLES, {"bought": more})))


def test_a_forecast_reads_few_of_a_hubs_edges_even_where_rows_add_some(
    forecast, edges_read, tmp_path
):
    run, ids = with_hub(forecast, TIMED, tmp_path), [SALE["customer"]]
    for question in ({}, {"at": "2024-03-01"}, {"rows": {"bought": [SALE]}}):
        assert 0 < edges_read(lambda: run.predict(ids=ids, **question)) < HUB_EDGES / 2  # noqa: B023


def test_a_model_without_times_reads_a_hubs_edges_once(labelled, edges_read, tmp_path):
    run, ids = with_hub(labelled, spec_of(SEGMENT), tmp_path), [SALE["customer"]]
    assert edges_read(lambda: run.predict(ids=ids)) > HUB_EDGES
    assert edges_read(lambda: run.predict(ids=ids)) == 0
    elsewhere = {"product": [PRODUCT | {"product": "new"}]}
    assert edges_read(lambda: run.predict(ids=ids, rows=elsewhere)) < HUB_EDGES / 5
    assert_same(run.predict(ids=ids), run.predict().filter(pc.field("id") == ids[0]))
