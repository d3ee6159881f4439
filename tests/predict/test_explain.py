"""Reasons against their plain reference: edit the user's table, and predict again."""

import numpy as np
import pandas as pd
import pytest

import heddle
from heddle.predict.explain import cells, effects
from heddle.predict.explain.table import as_table, explanations
from heddle.predict.run import snapshot
from heddle.runtime.errors import HeddleError
from heddle.tasks.base import PredictionRequest
from tests.tables import train

AT = "2024-03-10"
ENDS = {"src": {"type": "user", "column": "user"}, "dst": {"type": "item", "column": "item"}}
SPLIT = {"by": "time", "valid": "2024-03-10", "test": "2024-03-25"}
WINDOW = {"horizon": "10d", "split": SPLIT}
CLASSES = {"node": "user", "column": "group"}
FORECAST = {"node": "user", "forecast": {"of": "bought", "aggregate": "any"}, **WINDOW}


@pytest.fixture(autouse=True)
def keep_every_reason(monkeypatch):
    """Even the smallest must be exact. test_planted_causes.py checks that those are left out."""
    monkeypatch.setattr("heddle.predict.explain.table.NEGLIGIBLE", 0)


def shop():
    random = np.random.default_rng(0)
    users = pd.DataFrame({"user": [f"u{n}" for n in range(30)], "age": random.integers(18, 80, 30)})
    users["group"], users["spend"] = random.choice(list("abc"), 30), random.normal(50, 20, 30)
    items = pd.DataFrame({"item": [f"i{n}" for n in range(25)]})
    items["price"] = [f"{price:.2f}0" for price in random.uniform(1, 9, 25)]
    items["title"] = [f"The {random.choice(['Red', 'Blue'])} thing, no. {n}!" for n in range(25)]
    hours = pd.to_timedelta(random.choice(2400, 200, replace=False), "h")
    sales = pd.DataFrame(
        {name: random.choice(t[name], 200) for name, t in [("user", users), ("item", items)]}
    )
    sales["day"] = (pd.Timestamp("2024-01-01 00:30") + hours).astype(str)
    sales["amount"], sales["stars"] = random.integers(1, 50, 200), random.integers(1, 6, 200)
    friends = pd.DataFrame({"a": users.user, "b": np.roll(users.user, 1)})
    return {"user": users, "item": items, "bought": sales, "knows": friends}


def graph_of(tables, predict, timed=True):
    bought = {"file": tables["bought"], **ENDS, "features": {"amount": "numeric"}}
    knows = {end: {"type": "user", "column": name} for end, name in (("src", "a"), ("dst", "b"))}
    features = {"user": {"age": "numeric"}, "item": {"price": "numeric", "title": "text"}}
    if "node" in predict and "column" in predict and "time" not in predict:
        predict = predict | {"static": True}
    return heddle.load_graph(
        {
            "nodes": {k: {"file": tables[k], "id": k, "features": v} for k, v in features.items()},
            "edges": {
                "bought": bought | ({"time": "day"} if timed else {}),
                "knows": {"file": tables["knows"], "symmetric": True, "static": True, **knows},
            },
            "predict": predict,
        }
    )


def trained(folder, predict, timed=True, **settings):
    quick = {"trainer.max_steps": 3, "trainer.lr": 0.01, "report.enabled": False}
    quick |= {"model.hidden_channels": 8, "sampler.fanouts": -1, "tracking": "none"}
    return heddle.train(graph_of(shop(), predict, timed), run_dir=str(folder), **quick | settings)


def without(reason):
    """The tables, edited as the reason says."""
    tables, src, dst = shop(), reason["src"], reason["dst"]
    if reason["relation"] is None:
        table = tables[reason["src_type"]]
        rows = table[reason["src_type"]] == src
    elif reason["relation"] == "knows":
        table = tables["knows"]
        rows = table.a.isin([src, dst]) & table.b.isin([src, dst])
    else:
        table = tables["bought"]
        rows = (table.user == src) & (table.item == dst)
        if rows.sum() > 1 and reason["kind"] == "edge":
            rows &= ("amount=" + table.amount.astype(str)).map(reason["value"].endswith)
        elif rows.sum() > 1:
            rows &= table.amount == int(reason["value"])
    assert rows.sum() == 1
    if reason["kind"] == "edge":
        tables[reason["relation"]] = table[~rows]
    else:
        assert str(table[reason["column"]][rows].item()) == reason["value"]
        table[reason["column"]] = table[reason["column"]].astype(str).mask(rows, reason["blank"])
    return tables


def is_history(reason):
    return reason["kind"] == "feature" and reason["column"] not in (
        "age",
        "price",
        "title",
        "amount",
    )


def score_of(table, reason):
    names = f"probability_{reason['label']}", "score", "prediction"
    return table[next(name for name in names if name in table.column_names)][0].as_py()


def check_against_edits(run, predict, timed=True, count=4, **question):
    """The strongest reasons of each sort. Returns all reasons."""
    reasons = run.explain(**question, top=1000).to_pylist()
    sizes = [abs(reason["effect"]) for reason in reasons]
    assert sizes == sorted(sizes, reverse=True)
    assert reasons[0]["score"] == pytest.approx(
        score_of(run.predict(**question), reasons[0]), abs=1e-5
    )
    dataset = run._predictor(None, ())._unlabelled(PredictionRequest([]))[0].dataset
    states = [*dataset.encoders.values(), *dataset.readings["edge_encoders"].values()]
    medians = {s["column"]: str(s.get("scale", ["unheard"])[0]) for own in states for s in own}
    sorts = {}
    for reason in reasons:
        if not is_history(reason):
            sorts.setdefault((reason["relation"], reason["column"]), reason)
    assert len(sorts) >= count
    for reason in list(sorts.values())[:count]:
        graph = graph_of(without(reason | {"blank": medians.get(reason["column"])}), predict, timed)
        edited = score_of(run.predict(graph, **question), reason)
        assert reason["score_without"] == pytest.approx(edited, abs=2e-5), reason
        assert np.sign(reason["score"] - edited) == np.sign(reason["effect"])
    return reasons


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("classes"), CLASSES, timed=False)


@pytest.fixture(scope="module")
def forecast(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("forecast"), FORECAST, **{"model.trees": False})


def test_each_effect_on_a_class_is_that_of_editing_the_table(classes):
    check_against_edits(classes, CLASSES, False, 6, ids=["u3"])


def test_each_effect_on_a_forecast_is_that_of_editing_the_table(forecast):
    reasons = check_against_edits(forecast, FORECAST, count=6, ids=["u3"], at=AT)
    sales = shop()["bought"].query("user == 'u3' and day <= @AT")
    history = {own["column"]: own["value"] for own in reasons if is_history(own)}
    days = (pd.Timestamp(AT) - pd.Timestamp(sales.day.max())) / pd.Timedelta("1D")
    assert (
        history["time since the last of this user's items (bought)"] == f"{round(days, 2):g} days"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"model": "graphsage", "model.aggr": "max", "model.num_layers": 3},
        {"model": "graphsage", "model.aggr": "lstm"},
        {"model": "rgat"},
        {"model": "hgt"},
        {"model": "pyg", "model.layer": "GATv2Conv"},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_any_layer_is_explained(tmp_path, settings):
    predict = {"node": "user", "column": "spend", "type": "numeric"}
    check_against_edits(trained(tmp_path, predict, **settings), predict, count=2, ids=["u3"])


@pytest.mark.parametrize(
    "settings",
    [
        {"sampler.strategy": "recent", "sampler.fanouts": [3, 1]},
        {"sampler.fanouts": [2, 3], "model.ages": True},
        {"model.input": "one_hot"},
        {"model": "mlp"},
    ],
    ids=str,
)
def test_the_score_is_the_predictions_whatever_is_drawn(tmp_path, settings):
    run = trained(tmp_path, CLASSES, **settings)
    for at in (None, AT):
        found = run.explain(["u3", "u4"], at=at, top=1)["score"].to_pylist()
        wanted = run.predict(ids=["u3", "u4"], at=at)["confidence"].to_pylist()
        assert found == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize(
    "predict",
    [CLASSES, {"node": "user", "column": "spend", "type": "numeric"}, FORECAST],
    ids=["classes", "amounts", "forecast"],
)
def test_a_neighbours_training_label_is_a_reason_and_a_nodes_own_is_not(tmp_path, predict):
    # The labels' weights start at zero, so the checkpoint of the first step must not be the best.
    settings = {"model.label_input": True, "model.trees": False, "trainer.eval_every": 3}
    run, at = trained(tmp_path, predict, **settings), "2024-02-20"
    ids, column = ["u3", "u4", "u5"], predict.get("column", "label")
    reasons, predicted = run.explain(ids, at=at, top=1000).to_pylist(), run.predict(ids=ids, at=at)
    assert "train" in predicted["split"].to_pylist() or predict is FORECAST
    for row, name in enumerate(ids):
        first = next(reason for reason in reasons if reason["id"] == name)
        assert first["score"] == pytest.approx(score_of(predicted[row:], first), abs=1e-4)
    labels = [reason for reason in reasons if reason["column"] == column]
    assert labels
    users, stored = (
        shop()["user"].set_index("user"),
        pd.read_parquet(tmp_path / "predictions.parquet"),
    )
    for reason in labels:
        own = stored[(stored.id == reason["src"]) & (stored.split == "train")]
        if predict is FORECAST:
            known = own[own.time + pd.Timedelta("10D") <= at].sort_values("time")
            assert reason["value"] == ", ".join(known.label)
            continue
        assert reason["src"] != reason["id"] and len(own)
        truth = users.at[reason["src"], column]
        assert type(truth)(reason["value"]) == pytest.approx(truth, abs=1e-3)


def a_sale():
    """One whose pair also has an earlier and a later sale."""
    sales = shop()["bought"].sort_values("day")
    user, item = sales.groupby(["user", "item"]).size().idxmax()
    sales = sales[(sales.user == user) & (sales.item == item)]
    assert len(sales) >= 3
    return sales.iloc[1:2]


def edges_between(reasons, sale):
    ends = sale.user.item(), sale.item.item()
    return [own for own in reasons if own["kind"] == "edge" and (own["src"], own["dst"]) == ends]


def test_a_link_is_not_explained_by_itself(tmp_path):
    predict, sale = {"edge": "bought"}, a_sale()[["user", "item"]]
    run = trained(tmp_path, predict, timed=False)
    reasons = check_against_edits(run, predict, False, 2, pairs=sale)
    assert not edges_between(reasons, sale)
    best = run.predict(ids=["u5", "u1"], top_k=1).to_pydict()
    found = run.explain(["u5", "u1"], top=1).to_pydict()
    assert (found["id"], found["target"]) == (best["src"], best["dst"])
    assert found["score"] == pytest.approx(best["score"], abs=1e-5)


@pytest.mark.parametrize("timed", [False, True])
def test_a_hidden_pair_leaves_degrees_and_history_as_its_prediction_does(tmp_path, timed):
    tables, sale = shop(), a_sale()[["user", "item"]]
    bought = {"file": tables["bought"], **ENDS} | ({"time": "day"} if timed else {})
    spec = {"nodes": {"user": {"degrees": not timed}}, "edges": {"bought": bought}}
    graph = heddle.load_graph(spec | {"predict": {"edge": "bought"}})
    run = train(graph, tmp_path, 2, **{"model.history": timed, "sampler.fanouts": 3})
    reasons = run.explain(pairs=sale, top=1000).to_pylist()
    assert reasons[0]["score"] == pytest.approx(run.predict(pairs=sale)["score"][0].as_py(), 1e-4)
    assert not edges_between(reasons, sale)
    others = tables["bought"].merge(sale[["user"]]).query(f"item != '{sale.item.item()}'")
    own = {(r["src"], r["column"]): r["value"] for r in reasons}
    assert timed or own[sale.user.item(), "degrees"] == str(len(others))


def test_an_edge_label_sees_only_earlier_edges_and_its_own_cells(tmp_path):
    predict, sale = {"edge": "bought", "column": "stars", "type": "numeric"}, a_sale()
    run = trained(tmp_path, predict)
    reasons = check_against_edits(run, predict, count=1, pairs=sale.assign(amount=25))
    (earlier,) = edges_between(reasons, sale)
    assert earlier["value"] < sale.day.item()
    large, middling = (sale.assign(amount=amount) for amount in (900, 25))
    own = [r for r in run.explain(pairs=large).to_pylist() if r["value"] == "900"]
    assert [reason["column"] for reason in own] == ["amount"]
    wanted = run.predict(pairs=middling)["prediction"][0].as_py()
    assert own[0]["score_without"] == pytest.approx(wanted, abs=0.02)
    with pytest.raises(HeddleError, match="pairs=FILE"):
        run.explain(["u1"])


def test_a_link_forecast_is_explained_by_the_pairs_history_too(tmp_path):
    predict, sale = {"edge": "bought", "repeats": True, **WINDOW}, a_sale()
    run = trained(tmp_path, predict)
    reasons = check_against_edits(run, predict, count=2, pairs=sale[["user", "item", "day"]])
    assert max(own["value"][:19] for own in edges_between(reasons, sale)) == sale.day.item()
    assert any(is_history(own) and own["dst"] == sale.item.item() for own in reasons)
    found, best = run.explain(["u1"], at=AT, top=1), run.predict(ids=["u1"], at=AT, top_k=1)
    assert found["target"].to_pylist() == best["dst"].to_pylist()


def test_later_rows_change_no_reason(forecast):
    tables, ids = shop(), ["u2", "u3"]
    tables["bought"] = tables["bought"].query("day <= @AT")
    found = forecast.explain(ids, at=AT, top=1000)
    assert found.equals(forecast.explain(ids, graph_of(tables, FORECAST), at=AT, top=1000))
    sales = found.to_pandas().query("kind == 'edge' and relation == 'bought'")
    assert len(sales) > 10 and (sales.value < AT).all()


def test_passes_that_are_split_give_the_same_effects(classes, monkeypatch):
    whole = classes.explain(["u3"], top=5).to_pydict()
    monkeypatch.setattr(effects, "PASS_EDGES", 0)
    assert classes.explain(["u3"], top=5)["effect"].to_pylist() == pytest.approx(
        whole["effect"], abs=1e-5
    )


def values_of(predictor):
    reasons = as_table(explanations(predictor, PredictionRequest(["u3"]), 1000)).to_pylist()
    return {(r["src"], r["column"]): r["value"] for r in reasons if r["src_type"] == "item"}


@pytest.mark.parametrize("trouble", ["changed", "gone", "large"])
def test_a_value_is_never_one_that_the_model_did_not_read(classes, tmp_path, monkeypatch, trouble):
    items, path = shop()["item"], tmp_path / "items.csv"
    items.to_csv(path, index=False)
    run = heddle.Run(classes.run_dir, graph_of(shop() | {"item": str(path)}, CLASSES, False))
    original, frozen = values_of(snapshot(run)), snapshot(run)
    assert all(items.set_index("item").at[key] == value for key, value in original.items())
    if trouble == "changed":
        items.assign(price=77)[::-1].to_csv(path, index=False)
    elif trouble == "gone":
        path.unlink()
    else:
        monkeypatch.setattr(cells, "MAX_ROWS", 10)
    found = values_of(frozen)
    assert found.keys() == original.keys() and len(found) > 4
    for (item, column), value in original.items():
        if column == "price":
            assert found[item, column] == f"{float(value):g}"
        elif trouble == "changed":
            assert found[item, column] == value
        else:
            assert set(found[item, column].split()) == {
                "the",
                value.split()[1].lower(),
                "thing",
                "no",
            }


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "name the ids"),
        ({"ids": ["nobody"]}, "no user 'nobody'"),
        ({"ids": ["u1"], "top": 0}, "top=0"),
        ({"ids": ["u1"], "relation": "bought"}, "relation: "),
        ({"ids": ["u1"], "at": AT}, "no times"),
    ],
)
def test_a_bad_question_is_refused(classes, keys, message):
    with pytest.raises(HeddleError, match=message):
        classes.explain(**keys)
