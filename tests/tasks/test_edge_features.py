"""Edge features, from the tables or PyG's `edge_attr` to the predictions."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch_geometric.data import HeteroData

import heddle
from heddle.engine.layerwise import Inference
from heddle.runtime.errors import HeddleError
from heddle.training.setup import build_trainer, training_data
from tests.graphs import settings_of
from tests.tables import graph_of, table, train

COUNT = 400
SECRET = np.random.default_rng(0).integers(2, size=COUNT)
# For each type of feature, cells that tell `SECRET`.
CELLS = {
    "numeric": SECRET * 10 + np.arange(COUNT) % 5,
    "category": np.array(["cash", "card"])[SECRET],
    "text": np.array(["came far too late", "came on time"])[SECRET],
    "date": np.array(["2019-03-04", "2023-08-20"])[SECRET],
}
BLANK = {name: {"embedding": False} for name in ("user", "item")}
QUICK = {"sampler.batch_size": 64, "model.hidden_channels": 16, "model.dropout": 0.0}
QUICK |= {"trainer.lr": 0.04}
ROWS = pd.DataFrame({"s": range(COUNT), "d": np.arange(COUNT) % 7, "y": SECRET})
KINDS = [*CELLS, "edge_attr"]


def pyg_graph(edge_attr, edge_label=None, y=None):
    data = HeteroData()
    data["user"].x, data["item"].x = (
        torch.ones(COUNT, 1),
        torch.ones(7, 1),
    )
    edges = data["user", "e", "item"]
    edges.edge_index = torch.tensor(ROWS[["s", "d"]].to_numpy().T)
    edges.edge_attr = torch.tensor(edge_attr, dtype=torch.float32).view(COUNT, -1)
    if edge_label is not None:
        edges.edge_label = torch.tensor(edge_label)
    if y is not None:
        data["user"].y = torch.tensor(y)
    return heddle.load_graph(data)


def node_graph(kind, **more_edges):
    if kind == "edge_attr":
        return pyg_graph(CELLS["numeric"] / 10, y=SECRET)
    nodes = BLANK | {"user": {"file": ROWS, "id": "s", "embedding": False}}
    edges = {"e": table(ROWS.drop(columns="y").assign(f=CELLS[kind]), features={"f": kind})}
    return graph_of(edges | more_edges, {"node": "user", "column": "y"}, nodes)


def each_model(kinds):
    """Each kind with one of the models in turn, and with the other among the slow tests."""
    cases = [
        pytest.param(kind, model, marks=[pytest.mark.slow] * ((at + number) % 2))
        for at, kind in enumerate(kinds)
        for number, model in enumerate(("rgcn", "graphsage"))
    ]
    return pytest.mark.parametrize(("kind", "model"), cases)


@each_model(KINDS)
def test_a_node_label_that_only_edge_features_tell_is_learned(tmp_path, kind, model):
    run = train(node_graph(kind), tmp_path, 6, model=model, **QUICK)
    assert run.summary["test"]["roc_auc"] > 0.99
    assert run.evaluate()["test"] == pytest.approx(run.summary["test"])


@each_model(["category", "edge_attr"])
def test_links_that_only_edge_features_tell_are_learned(tmp_path, kind, model):
    """Each user buys the one item that their edge to a shop names."""
    wanted = np.random.default_rng(0).integers(8, size=COUNT)
    if kind == "edge_attr":
        data = HeteroData()
        data["user"].x, data["item"].x = torch.ones(COUNT, 1), torch.eye(8)
        data["shop"].x = torch.ones(1, 1)
        bought, asked = data["user", "e", "item"], data["user", "asked", "shop"]
        bought.edge_index = torch.stack([torch.arange(COUNT), torch.tensor(wanted)])
        bought.test_mask, bought.val_mask = (torch.arange(COUNT) % 10 == n for n in range(2))
        asked.edge_index = bought.edge_index * torch.tensor([[1], [0]])
        asked.edge_attr = torch.eye(8)[wanted]
        graph = heddle.load_graph(data)
    else:
        asked = table(ROWS.assign(d=0, f=wanted), dst="shop", features={"f": kind})
        edges = {"e": table(ROWS.assign(d=wanted)), "asked": asked}
        graph = graph_of(edges, {"edge": "e"}, {"user": {"embedding": False}})
    run = train(graph, tmp_path, 8, model=model, **QUICK | {"task.k": 1, "model.num_layers": 1})
    assert run.summary["test"]["recall@1"] > 0.95 > 3 * run.summary["test"]["popularity_recall@1"]


@each_model(KINDS)
def test_an_edge_label_that_its_own_features_tell_is_learned(tmp_path, kind, model):
    """The pairs to score have the cells of other rows, and get those rows' labels."""
    pairs = ROWS[["s", "d"]].set_axis(["src", "dst"], axis=1)
    if kind == "edge_attr":
        amounts = np.c_[SECRET, CELLS["numeric"] / 10]  # The first column copies the label.
        graph, column, cells = pyg_graph(amounts, SECRET), kind, list(amounts * [0, 1])
    else:
        edges = {"e": table(ROWS.assign(f=CELLS[kind]), features={"f": kind})}
        graph = graph_of(edges, {"edge": "e", "column": "y"}, BLANK)
        column, cells = "f", CELLS[kind]
    run = train(graph, tmp_path, 5, model=model, **QUICK)
    assert run.summary["test"]["roc_auc"] > 0.99
    scored = run.predict(pairs=pairs.assign(**{column: cells[::-1]})).to_pandas()
    assert roc_auc_score(SECRET[::-1], scored.probability_1) > 0.99
    with pytest.raises(HeddleError, match=f"'{column}'"):
        run.predict(pairs=pairs)


@pytest.mark.parametrize("how", ["untimed", "edge_attr", "timed", "history", "some times"])
def test_a_noise_label_that_is_an_edge_feature_stays_at_chance(tmp_path, how):
    """Each user has one edge, so an edge that saw itself would give its label away."""
    rows, nodes, settings = ROWS.assign(t=np.arange(COUNT) // 3), BLANK, QUICK
    keys = {"time": "t"} if how in ("timed", "history") else {}
    if how in ("history", "some times"):
        settings = QUICK | {"model.history": True, "model.ages": True}
    if how == "some times":  # The users that their table lacks have always existed.
        nodes = BLANK | {"user": {"file": rows[::2][["s", "t"]], "id": "s", "time": "t"}}
        nodes["user"]["embedding"], keys = False, {"dangling": "add", "static": True}
    edges = {"e": table(rows, features={"y": "category"}, **keys)}
    graph = graph_of(edges, {"edge": "e", "column": "y"}, nodes)
    run = train(pyg_graph(SECRET, SECRET) if how == "edge_attr" else graph, tmp_path, 5, **settings)
    assert pd.read_json(tmp_path / "metrics.jsonl", lines=True)["train/loss"].min() > 0.55
    assert run.summary["test"]["roc_auc"] < 0.8
    pairs = rows.rename(columns={"s": "src", "d": "dst"})
    for asked in (pairs, pairs.drop(columns="t")):
        scored = run.predict(pairs=asked)["prediction"].to_numpy().astype(int)
        assert (scored == SECRET).mean() < 0.65


@pytest.mark.parametrize("model", ["rgcn sum", "rgcn max", "graphsage mean", "graphsage lstm"])
def test_inference_by_layers_equals_the_sampled_forward_pass(model):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(CELLS).assign(s=ROWS.s % 40, d=random.integers(9, size=COUNT))
    features = {kind: kind for kind in CELLS}
    more = {
        "all": table(rows[:150], features=features),
        "knows": table(rows[150:220], dst="user", symmetric=True, features={"text": "text"}),
        "plain": table(rows[220:260], src="tag"),
    }
    kind, aggr = model.split()
    settings = settings_of(model={"kind": kind, "aggr": aggr}, sampler={"fanouts": -1})
    pipeline = build_trainer(settings, training_data(settings, node_graph("date", **more))).pipeline
    nodes = torch.arange(pipeline.dataset.graph.num_nodes)
    expected = pipeline.model.eval()(pipeline.batch(nodes, 0)).detach()
    torch.testing.assert_close(Inference(pipeline, 64)(nodes), expected, rtol=1e-4, atol=1e-4)
    few = Inference(pipeline, remember=True)(nodes[2:4])
    torch.testing.assert_close(few, expected[2:4], rtol=1e-4, atol=1e-4)


def test_newer_data_may_lack_a_table_of_features_or_have_more(tmp_path):
    """Edge ids run through the tables by name, so each of these changes moves those of `e`."""
    rows = ROWS.drop(columns="y").assign(g=CELLS["text"][::-1], n=np.arange(COUNT))
    features = {"g": "text", "n": "numeric"}
    run = train(node_graph("category", a=table(rows[:9], features=features)), tmp_path, 1, **QUICK)

    def scores(drop=(), **edges):
        found = run.predict(node_graph("category", **edges), drop_relations=drop)
        return found["probability_1"].to_numpy()

    before, new = run.predict()["probability_1"].to_numpy(), table(rows, features=features)
    extra = table(rows[:9].assign(h=1), features=features | {"h": "numeric"})
    np.testing.assert_allclose(scores(["b"], a=extra, b=new), before, rtol=1e-5)
    np.testing.assert_allclose(scores(), scores(["a"], a=new), rtol=1e-5)
    np.testing.assert_allclose(scores(), scores(a=table(rows[:0], features=features)), rtol=1e-5)
    assert not np.allclose(scores(), before)
    with pytest.raises(HeddleError, match="lacks `g: text`"):
        scores(a=table(rows))
