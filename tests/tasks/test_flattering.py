"""Tables on which a careless protocol gives scores that are too good, and the warnings of it."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import HeteroData

import heddle
from heddle.data.dataset import TRAIN
from heddle.runtime.errors import HeddleError
from heddle.training.setup import build_trainer
from tests.graphs import settings_of
from tests.tables import dataset_of, graph_of, noise, table, train

QUICK = {"model.hidden_channels": 16, "sampler.batch_size": 256, "trainer.lr": 0.03}
DAYS = pd.date_range("2015-01-01", periods=60, freq="MS")
SPELLINGS = {
    "date": lambda days: days.strftime("%Y-%m-%d"),
    "YYYYMM": lambda days: days.strftime("%Y%m").astype(int),
    "YYYYMMDD": lambda days: days.strftime("%Y%m%d").astype(int),
    "YYYYMMDDhhmmss": lambda days: days.strftime("%Y%m%d%H%M%S").astype(int),
    "years": lambda days: days.year,
    "spreadsheet days": lambda days: (days - pd.Timestamp("1899-12-30")).days,
    "Unix seconds": lambda days: (days - pd.Timestamp(0)).days * 86_400,
    "Unix milliseconds": lambda days: (days - pd.Timestamp(0)).days * 86_400_000,
}


@pytest.mark.parametrize(("of_nodes", "of_edges"), list(itertools.permutations(SPELLINGS, 2)))
def test_times_in_two_spellings_keep_their_order_or_are_refused(of_nodes, of_edges):
    """Each user has an edge two years before their own time, and one two years after it."""
    users = pd.DataFrame({"s": range(60), "joined": SPELLINGS[of_nodes](DAYS), "y": [0, 1] * 30})
    edges = {
        name: table(
            {
                "s": range(60),
                "d": 0,
                "seen": SPELLINGS[of_edges](DAYS + pd.DateOffset(years=shift)),
            },
            time="seen",
        )
        for name, shift in (("after", 2), ("before", -2))
    }
    nodes = {"user": {"file": users, "id": "s", "time": "joined"}}
    try:
        dataset = dataset_of(graph_of(edges, {"node": "user", "column": "y"}, nodes))
    except HeddleError as error:
        assert "'joined'" in str(error) and "'seen'" in str(error)
        return
    graph = dataset.graph
    _, relation, user = graph.edge_list()
    own = user >= graph.start_of("user")
    visible = graph.time[own] <= dataset.time_of("user", user[own])
    assert visible.tolist() == [graph.relations[r].name == "before" for r in relation[own]]


def cliques(split=None):
    """Cliques of ten form one after another, beside three edges without a time."""
    pairs = [(c + a, c + b, c) for c in range(0, 300, 10) for a in range(10) for b in range(a)]
    edges = {
        "met": table(pd.DataFrame(pairs, columns=["s", "d", "t"]), "n", "n", time="t"),
        "related": table({"s": [0, 1, 2], "d": [11, 12, 13]}, "n", "n", static=True),
    }
    return graph_of(edges, {"edge": "all"} | ({"split": split} if split else {}))


def test_an_untimed_table_does_not_make_the_split_of_timed_links_random(tmp_path):
    examples = dataset_of(cliques()).examples
    assert examples.split.tolist() == [1] * 45 * 24 + [2] * 45 * 3 + [3] * 45 * 3 + [1] * 3
    assert train(cliques(), tmp_path, 3, **QUICK).summary["test"]["mrr"] < 0.05
    with pytest.raises(HeddleError, match="would hold the future"):
        dataset_of(cliques("random"))


def test_a_pair_listed_both_ways_does_not_train_as_the_mirror_of_a_held_out_one(tmp_path):
    once = noise(1500, 150).query("s < d").drop_duplicates(["s", "d"]).assign(y=lambda f: f.y % 2)
    rows = pd.concat([once, once.rename(columns={"s": "d", "d": "s"})], ignore_index=True)
    edges = {"e": table(rows, "n", "n", time="t", symmetric=True)}
    graph = graph_of(edges, {"edge": "e", "column": "y", "split": {"by": "time", "per": "src"}})
    split = dataset_of(graph).examples.split.view(2, -1)
    assert not ((split == TRAIN) & (split.flip(0) > TRAIN)).any()
    assert 0.35 < train(graph, tmp_path, 5, **QUICK).summary["test"]["roc_auc"] < 0.62


def test_a_random_split_does_not_train_on_a_copy_of_a_held_out_example():
    rows = noise(400, 60)
    predict = {"node": "user", "file": rows[["s", "y"]], "id": "s", "column": "y"}
    edges = {"e": table(rows[["s", "d"]])}
    examples = dataset_of(graph_of(edges, predict | {"type": "category"})).examples
    trained, *held = (set(rows.s[own.numpy()]) for own in examples.rows.values())
    assert len(trained) > 30 and all(own and not own & trained for own in held)


def timed_pyg(labels):
    data = HeteroData()
    data["user"].x, data["item"].x = torch.ones(150, 1), torch.ones(150, 1)
    rows = torch.tensor(noise(300).to_numpy().T)
    data["user", "e", "item"].edge_index, data["user", "e", "item"].time = rows[:2], rows[2]
    if labels == "nodes":
        data["user"].y = torch.arange(150) % 2
    else:
        data["item", "like", "item"].edge_index = rows[:2]
        data["item", "like", "item"].edge_label = rows[3]
    return heddle.load_graph(data)


def random_splits():
    rows, dated = noise(300, 30), noise(300, 30).assign(day=np.resize(DAYS, 300))
    users = pd.DataFrame({"s": range(30), "y": np.arange(30) % 2, "t": range(30)})
    on_users, listed = {"node": "user", "column": "y"}, {"file": users, "id": "s"}
    timed, other = {"e": table(rows, time="t")}, {"f": table(rows[:50], static=True)}
    added = {"file": users.assign(s=users.s + 100), "id": "s", "time": "t"}
    return {
        "timed nodes": lambda: graph_of(
            other, on_users | {"split": "random"}, {"user": listed | {"time": "t"}}
        ),
        "timed labels": lambda: graph_of(
            {"e": table(rows, static=True)},
            on_users | listed | {"time": "t", "horizon": 0, "split": "random"},
        ),
        "another timed table": lambda: graph_of(timed | other, {"edge": "f"}),
        "ends without times": lambda: graph_of(
            {"e": table(rows, dangling="add", static=True)}, {"edge": "e"}, {"user": added}
        ),
        "unused dates": lambda: graph_of({"e": table(dated)}, {"edge": "e"}),
        "dates as features": lambda: graph_of(
            {"e": table(dated, features={"day": "date"})}, {"edge": "e"}
        ),
        "PyG nodes": lambda: timed_pyg("nodes"),
        "PyG edges": lambda: timed_pyg("edges"),
    }


@pytest.mark.parametrize("case", random_splits())
def test_a_random_split_of_timed_or_dated_data_warns_once(case):
    dataset = dataset_of(random_splits()[case]())
    assert dataset.examples.split_at_random
    assert sum("The split is random" in warning for warning in dataset.warnings) == 1


@pytest.mark.parametrize("keys", [{}, {"time": "t"}])
def test_a_split_that_ignores_no_time_does_not_warn(keys):
    assert dataset_of(graph_of({"e": table(noise(300, 30), **keys)}, {"edge": "e"})).warnings == ()


@pytest.mark.parametrize(("joined", "warned"), [(19, "21 of the 40 labelled user"), (20, None)])
def test_mostly_isolated_labelled_nodes_warn(joined, warned):
    users = pd.DataFrame({"s": range(60), "y": ["a", "b"] * 20 + [None] * 20})
    edges = {"e": table({"s": range(joined), "d": "x"})}
    graph = graph_of(edges, {"node": "user", "column": "y"}, {"user": {"file": users, "id": "s"}})
    found = [warning[:26] for warning in dataset_of(graph).warnings if "no edge" in warning]
    assert found == [warned] * bool(warned)


@pytest.mark.parametrize(
    "predict",
    [{"repeats": True}, {"column": "y", "type": "numeric"}, {"horizon": 20, "repeats": True}],
)
def test_degrees_of_timed_links_count_nothing_from_the_future(predict):
    """Moving the later training edges to one item changes nothing about an early seed."""
    rows, outputs = noise(300, 10), []
    nodes = {name: {"degrees": True, "embedding": False} for name in ("user", "item")}
    for own in (rows, rows.assign(d=rows.d.where(~rows.t.between(101, 200), 0))):
        graph = graph_of({"e": table(own, time="t")}, {"edge": "e"} | predict, nodes)
        dataset = dataset_of(graph)
        assert any("`degrees` of item, user is left out" in text for text in dataset.warnings)
        settings = settings_of(
            sampler={"fanouts": -1}, model={"history": True, "history_width": None}
        )
        pipeline = build_trainer(settings, dataset).pipeline
        batch = pipeline.batch(torch.arange(20), 0, torch.full((20,), 100.0).double())
        outputs.append([inputs.fixed for inputs in batch.inputs] + list(batch.history.by_type))
        counts = batch.history.by_type[0][:, 0]
        assert counts.tolist() == np.bincount(rows.d[rows.t <= 100]).tolist()
    torch.testing.assert_close(*outputs, equal_nan=True)


@pytest.mark.parametrize("predict", [{}, {"horizon": 30}])
def test_min_degree_counts_no_held_out_edge(predict):
    rows = noise(300, 40)
    split = {"by": "time", "valid": 199.5, "test": 250}
    nodes = {"item": {"embedding": {"min_degree": 6}}}
    edges, predict = {"e": table(rows, time="t")}, {"edge": "e", "split": split} | predict
    dataset = dataset_of(graph_of(edges, predict, nodes))
    learned = dataset.ids_of("item").filter((dataset.features[0].embedding_rows >= 0).numpy())
    counts = rows.d[rows.t < 200].value_counts()
    assert set(map(int, learned.to_pylist())) == set(counts.index[counts >= 6])
