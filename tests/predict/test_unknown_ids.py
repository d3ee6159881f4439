"""`unknown`: an id that the graph lacks is refused, left out, or scored without edges."""

from functools import cache

import pandas as pd
import pytest
import torch
from torch_geometric.data import Data

import heddle
from heddle.runtime.errors import HeddleError
from tests.predict.growing_shop import FORECAST, SEGMENT, TABLES, spec_of, trained, write

KNOWN = [row["customer"] for row in TABLES["customer"][:2]]
PRODUCT = TABLES["product"][0]["product"]
LINKS = {"edge": "bought"}
CASES = {
    "node": (spec_of(SEGMENT), "rgcn"),
    "forecast": (spec_of(FORECAST, timed=True), "rgcn"),
    "trees": (spec_of(FORECAST, timed=True), "trees"),
    "link": (spec_of(LINKS), "rgcn"),
    "paths": (spec_of(LINKS), "paths"),
    "timed link": (spec_of(LINKS, timed=True), "rgcn"),
    "link_forecast": (spec_of(LINKS | {"horizon": "14d"}, timed=True), "rgcn"),
}
RATING = LINKS | {"column": "rating", "type": "numeric"}
EVENTS = {"events": (spec_of(RATING, timed=True), "rgcn")}


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    @cache
    def train(name):
        (spec, model), folder = (CASES | EVENTS)[name], tmp_path_factory.mktemp(name)
        write(folder / "data", spec, TABLES)
        keys = {"trainer.max_steps": 2, "model.hidden_channels": 8, "trainer.evaluate": False}
        return heddle.train(
            folder / "data", model=model, run_dir=folder / "run", tracking="none", **keys
        )

    return train


def assert_same(found, expected):
    assert len(expected)
    pd.testing.assert_frame_equal(found.to_pandas(), expected.to_pandas(), atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_an_unknown_id_is_refused_skipped_or_cold(run_of, name):
    run, ids = run_of(name), [KNOWN[0], "new", KNOWN[1], "also new"]
    with pytest.raises(HeddleError, match=r"no customer 'new'.*unknown=skip or unknown=cold"):
        run.predict(ids=ids)
    assert_same(run.predict(ids=ids, unknown="skip"), run.predict(ids=KNOWN))
    assert not len(run.predict(ids=["new"], unknown="skip"))
    cold = run.predict(ids=ids, unknown="cold")
    assert list(dict.fromkeys(cold[0].to_pylist())) == ids
    known = cold.filter([id_ in KNOWN for id_ in cold[0].to_pylist()])
    assert_same(known, run.predict(ids=KNOWN))
    with pytest.raises(HeddleError, match="no customer 'new'"):  # It does not stay.
        run.predict(ids=["new"])


@pytest.mark.parametrize("name", ["node", "forecast"])
def test_a_cold_node_is_one_that_has_neither_a_row_nor_an_edge(run_of, name, tmp_path):
    """In the twin's graph only a sale names it, and that sale is dropped with its product."""
    spec = spec_of(CASES[name][0]["predict"], name == "forecast", bought={"dangling": "add"})
    spec["nodes"]["product"]["where"] = {"product": {"not": "left out"}}
    sale = TABLES["bought"][0] | {"customer": "new", "product": "left out", "amount": 1}
    product = TABLES["product"][0] | {"product": "left out"}
    write(tmp_path, spec, TABLES, {"bought": [sale], "product": [product]})
    run = run_of(name)
    assert_same(run.predict(ids=["new"], unknown="cold"), run.predict(tmp_path, ids=["new"]))


def test_a_cold_node_of_a_type_without_features_reads_the_same_constant(tmp_path):
    spec = spec_of(FORECAST, timed=True)
    del spec["nodes"]["customer"]["features"]
    keys = {"trainer.max_steps": 2, "trainer.evaluate": False, "model.trees": False}
    run = trained(tmp_path, spec, **keys)
    listed = run.embed("customer", ids=["new"], rows={"customer": [{"customer": "new"}]})
    assert run.embed("customer", ids=["new"], unknown="cold") == listed


def test_tables_of_examples_and_pairs_take_it_too(run_of):
    examples = pd.DataFrame({"id": ["new", KNOWN[0]], "time": ["2024-03-01", "2024-04-01"]})
    pairs = pd.DataFrame({"src": ["new", *KNOWN], "dst": [PRODUCT, "new", PRODUCT]})
    events = pairs.assign(time="2024-04-01", amount=1, channel=None)
    for name, table in (("forecast", examples), ("link", pairs), ("events", events)):
        run, key = run_of(name), "examples" if table is examples else "pairs"
        last = run.predict(**{key: table[-1:]})
        assert_same(run.predict(**{key: table}, unknown="skip"), last)
        assert_same(run.predict(**{key: table}, unknown="cold")[len(table) - 1 :], last)


def test_embeddings_take_new_rows_and_cold_ids(run_of, tmp_path):
    run, sale = run_of("forecast"), TABLES["bought"][0] | {"customer": "new", "amount": 1}
    rows = {"customer": [{"customer": "new", "age": 30}], "bought": [sale]}
    write(tmp_path, CASES["forecast"][0], TABLES, rows)
    found = run.embed("customer", ids=["new", "cold"], rows=rows, unknown="cold")["embedding"]
    cold = run.embed("customer", ids=["cold"], unknown="cold")["embedding"]
    new = run.embed("customer", tmp_path, ids=["new"])["embedding"]
    assert found.to_pylist() == [pytest.approx(each[0].as_py(), abs=1e-5) for each in (new, cold)]
    assert run.embed("maker", ids=["cold"], unknown="cold")["id"].to_pylist() == ["cold"]
    with pytest.raises(HeddleError, match="unknown=drop: not allowed"):
        run.embed("customer", unknown="drop")


def test_a_graph_without_tables_takes_cold_ids_too(tmp_path):
    data = Data(torch.randn(30, 4), torch.randint(30, (2, 90)), y=torch.arange(30) % 2)
    keys = {"trainer.max_steps": 1, "trainer.evaluate": False, "run_dir": tmp_path}
    run = heddle.train(data, tracking="none", **keys)
    assert run.predict(ids=[3, 99], unknown="cold")["id"].to_pylist() == ["3", "99"]
