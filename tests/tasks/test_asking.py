"""`for`, `gap`, `weight`, `quantiles` and `compute`, from training to every way of predicting."""

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import heddle
from heddle import HeddleError
from heddle.tasks.label_kinds import label_head
from tests.serving import serving
from tests.tables import dataset_of, train

START, USERS = pd.Timestamp("2024-01-01"), 500
ENDS = {"src": {"type": "user", "column": "user"}, "dst": {"type": "item", "column": "item"}}
REVENUE = {"of": "buys", "aggregate": "sum", "column": "revenue"}
QUESTION = {"node": "user", "forecast": REVENUE, "horizon": "14d", "gap": "7d", "weight": "size"}
QUESTION |= {"for": {"home": True}, "quantiles": [0.9, 0.1, 0.5]}
QUESTION |= {"split": {"by": "time", "valid": "2024-05-01", "test": "2024-06-26"}}
SMALL = {"model.hidden_channels": 16, "model.num_layers": 1}


def spec_of(folder, predict, revenue="quantity * price"):
    user = {"file": str(folder / "users.csv"), "id": "id", "compute": {"home": "land = 'UK'"}}
    buys = {"file": str(folder / "buys.csv"), "time": "day", "compute": {"revenue": revenue}}
    buys |= {"features": {"revenue": "numeric"}} | ENDS
    return {"nodes": {"user": user}, "edges": {"buys": buys}, "predict": predict}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Each user has a steady pace and price."""
    folder, random = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    user, day = (random.random((USERS, 240)) < random.uniform(0.3, 0.7, (USERS, 1))).nonzero()
    price = random.lognormal(0, 0.7, USERS)[user] * random.lognormal(0, 0.4, len(day))
    buys = {"user": user, "item": user % 7, "day": START + pd.to_timedelta(day, "D")}
    buys |= {"quantity": random.integers(1, 4, len(day)), "price": price.round(3)}
    pd.DataFrame(buys).to_csv(folder / "buys.csv", index=False)
    ids = np.arange(USERS)
    users = {"id": ids, "land": np.where(ids % 5, "UK", "FR"), "size": 1 + ids % 2}
    pd.DataFrame(users).to_csv(folder / "users.csv", index=False)
    (folder / "graph.yaml").write_text(yaml.safe_dump(spec_of(folder, QUESTION)))
    return folder


def on_disk(shop, name, **settings):
    keys = {"data": "tables", "data.path": shop / "graph.yaml", "run_dir": shop / name}
    keys |= {"tracking": "none", "trainer.epochs": 3, "report.enabled": False}
    return heddle.train(**keys | SMALL | settings)


@pytest.fixture(scope="module")
def run(shop):
    return on_disk(shop, "run", **{"report.enabled": True})


def check_interval(run):
    rows = pd.read_parquet(run.run_dir / "predictions.parquet")
    assert (rows["q0.1"] <= rows["q0.5"]).all() and (rows["q0.5"] <= rows["q0.9"]).all()
    test = rows[rows.split == "test"]
    held = test.label.between(test["q0.1"], test["q0.9"]).mean()
    assert 0.76 <= held <= 0.84 and held == pytest.approx(run.summary["test"]["coverage"])
    # The range follows the user, so it is far narrower than that of all labels.
    assert (test["q0.9"] - test["q0.1"]).median() < 0.6 * np.ptp(test.label.quantile([0.1, 0.9]))
    assert run.evaluate()["test"] == pytest.approx(run.summary["test"], rel=1e-4)


@pytest.mark.slow
def test_the_blends_interval_holds_four_labels_in_five(run):
    check_interval(run)
    assert set(run.summary["members"]) == {"gnn", "trees"}


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"model.trees": False}, {"model": "trees"}])
def test_so_does_that_of_each_member(shop, settings):
    small = {} if "model" in settings else SMALL
    graph = heddle.load_graph(spec_of(shop, QUESTION))
    check_interval(train(graph, shop / next(iter(settings)), 6, **small | settings))


@pytest.mark.slow
def test_every_way_of_predicting_agrees(shop, run):
    everyone = run.predict().to_pandas().set_index("id")
    assert sorted(map(int, everyone.index)) == [user for user in range(USERS) if user % 5]
    columns = ["prediction", "q0.1", "q0.5", "q0.9"]
    wanted = pytest.approx(everyone.loc["1", columns].tolist(), rel=1e-4)
    newer = heddle.load_graph(spec_of(shop, None))
    assert len(run.predict(newer)) == len(everyone)
    for found in (run.predict(ids=[1]), run.predict(newer, examples=pd.DataFrame({"id": [1]}))):
        assert found.to_pandas().loc[0, columns].tolist() == wanted
    assert len(run.explain(ids=[1]))
    with serving(run.run_dir) as client:
        (answer,) = client.post("/predict", json={"ids": ["1"]}).json()["predictions"]
        assert [answer[name] for name in columns] == wanted
        assert "predict.for" in client.post("/predict", json={"ids": ["5"]}).text


@pytest.mark.slow
def test_a_requests_rows_are_computed_and_chosen_as_a_files_are(shop, run, tmp_path):
    users = [{"id": 900, "land": "UK"}, {"id": 901, "land": "FR"}]
    sale = {"item": 1, "day": "2024-08-20", "quantity": 2.5, "price": 40}
    rows = {"user": users, "buys": [sale | {"user": 900}, sale | {"user": 1}]}
    for name, new in (("users.csv", users), ("buys.csv", rows["buys"])):
        both = pd.concat([pd.read_csv(shop / name), pd.DataFrame(new)])
        both.to_csv(tmp_path / name, index=False)
    found = run.predict(ids=[900, 1], rows=rows).to_pandas()
    wanted = run.predict(heddle.load_graph(spec_of(tmp_path, None)), ids=[900, 1]).to_pandas()
    pd.testing.assert_frame_equal(found, wanted, rtol=1e-4)
    with pytest.raises(HeddleError, match=r"user '901' does not meet predict\.for"):
        run.predict(ids=[901], rows=rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "value"),
    [("gap", "8d"), ("for", {"land": "FR"}), ("weight", None), ("quantiles", [0.2, 0.5, 0.9])],
)
def test_each_key_is_part_of_the_question(shop, run, key, value):
    with pytest.raises(HeddleError, match=f"predict.{key} was"):
        run.predict(heddle.load_graph(spec_of(shop, QUESTION | {key: value})))


@pytest.mark.slow
def test_so_is_the_sql_of_its_label(shop, run):
    with pytest.raises(HeddleError, match=r"compute\.revenue was"):
        run.predict(heddle.load_graph(spec_of(shop, QUESTION, "price")))
    same = spec_of(shop, QUESTION | {"gap": "1w"}, "Quantity*price")
    assert len(run.predict(heddle.load_graph(same), ids=[1])) == 1


@pytest.mark.slow
def test_a_run_goes_on_only_with_the_same_keys(shop, run):
    check_interval(on_disk(shop, "next", init_from=run.run_dir, **{"trainer.epochs": 1}))
    path, settings = shop / "other.yaml", {"trainer.epochs": 1, "model.trees": False}
    path.write_text(yaml.safe_dump(spec_of(shop, QUESTION)))
    on_disk(shop, "resumed", **settings, **{"data.path": path})
    settings |= {"trainer.epochs": 2, "resume": True, "data.path": path}
    for change, part in (({"quantiles": [0.2, 0.5, 0.9]}, "quantiles"), ({"weight": None}, "weig")):
        path.write_text(yaml.safe_dump(spec_of(shop, QUESTION | change)))
        with pytest.raises(HeddleError, match=f"differs in its .*{part}"):
            on_disk(shop, "resumed", **settings)
    path.write_text(yaml.safe_dump(spec_of(shop, QUESTION)))
    assert "q0.9" in on_disk(shop, "resumed", **settings).predict(ids=[1]).column_names


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"model.trees": False}, {"model": "trees"}, {}])
def test_weights_move_the_probabilities(tmp_path, settings):
    """Half of the labels are positive, and those count four times as much."""
    random = np.random.default_rng(0)
    rows = pd.DataFrame({key: random.integers(40, size=4000) for key in ("user", "item", "x")})
    rows = rows.assign(day=START + pd.to_timedelta(np.arange(4000), "h"), y=np.arange(4000) % 2)
    rows["y"] = random.permutation(rows.y)
    compute = {"w": "1 + 3 * y", "half": "x / 2"}
    edges = {"file": rows, "time": "day", "compute": compute, "features": {"half": "numeric"}}
    predict = {"edge": "buys", "column": "y", "weight": "w"}
    graph = heddle.load_graph({"edges": {"buys": edges | ENDS}, "predict": predict})
    run = train(graph, tmp_path, 4, **({} if "model" in settings else SMALL) | settings)
    found = run.predict(pairs=rows[-300:].drop(columns="y"))["probability"].to_numpy()
    assert found.mean() == pytest.approx(0.8, abs=0.06) and run.summary["metric"] == "loss"


@pytest.mark.parametrize("kind", ["regression", "total", "binary", "multiclass", "multilabel"])
def test_a_weight_of_two_counts_as_two_rows(kind):
    classes = {"binary": ["a", "b"], "multiclass": list("abc"), "multilabel": list("abc")}
    head = label_head(kind, classes.get(kind, []), None if kind in classes else [0.1, 0.9])
    values = (
        torch.tensor([0, 1, 1, 0]) if kind in classes else torch.tensor([0, 1, 5, 2.0]).double()
    )
    values = torch.rand(4, 3) < 0.5 if kind == "multilabel" else values
    head.fit(values, None)
    outputs, weights, rows = (
        torch.randn(4, head.in_channels),
        torch.tensor([2, 0, 1, 1.0]),
        [0, 0, 2, 3],
    )
    wanted = pytest.approx(float(head.loss(outputs[rows], values[rows])), rel=1e-4)
    assert float(head.loss(outputs, values, weights)) == wanted
    assert head.summed_loss(head.scores(outputs), values, weights) == wanted


def test_quantiles_never_cross_and_rest_at_zero():
    head, random = label_head("total", [], [0.1, 0.5, 0.9]), np.random.default_rng(0)
    truth = random.lognormal(3, 1, 4000) * (random.random(4000) < 0.6)
    head.fit(torch.from_numpy(truth), None)
    assert (head.quantiles(head.scores(9 * torch.randn(4000, 4))).diff() >= 0).all()
    scores = head.scores(0.05 * torch.randn(4000, 4) + 0.4)
    head.calibrate_range(truth, scores.numpy())
    low, _, high = head.quantiles(scores).numpy().T
    assert (low == 0).mean() > 0.99 and (truth <= high).mean() == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"quantiles": [10, 90]}, "quantiles: expected numbers strictly between 0 and 1"),
        ({"quantiles": [0.5, 0.5]}, "quantiles: .*once"),
        ({"quantiles": "low"}, "quantiles: expected a number"),
        ({"forecast": REVENUE | {"above": 0}}, "quantiles: this key goes with an amount"),
        ({"gap": "soon"}, "gap: 'soon' is not a duration"),
        ({"gap": "1mo"}, "gap: months go with a `horizon` in months"),
        ({"gap": "-2d"}, "gap: '-2d' is not a duration"),
        ({"weight": ["a", "b"]}, "weight: expected one plain value"),
        ({"for": "UK"}, "for: expected a mapping"),
        ({"node": "item"}, "for: this names columns of nodes.item, which needs a `file`"),
        ({"for": {"plan": "pro"}}, "for.plan: this column is known only later"),
        ({"for": {"paying": True}}, "for.paying: this column is known only later"),
        ({"forecast": REVENUE | {"of": ["buys", "user"]}}, "forecast.of: 'user' is not a table"),
        ({"forecast": {"of": "buys", "aggregate": "last"}}, "forecast.column: .*need this key"),
        ({"positive": "a"}, "positive: in a forecast, this key goes with `first` or `last`"),
        ({"compute": {"a": "1"}}, "compute: put this under the entry"),
    ],
)
def test_a_bad_value_is_refused_by_name_before_any_table_is_read(tmp_path, keys, message):
    spec = spec_of(tmp_path, QUESTION | keys)
    spec["nodes"]["user"]["features"] = {"plan": {"type": "category", "known": "upgraded"}}
    spec["nodes"]["user"]["compute"]["paying"] = "plan <> 'free'"
    with pytest.raises(HeddleError, match=f"predict.{message}"):
        heddle.load_graph(spec)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"weight": "id - 2"}, r"users.csv, row 3, column 'w': predict.weight needs a number"),
        ({"weight": "0"}, "predict.weight is 0 for every example"),
        ({"for": {"land": "DE"}}, "predict.for: no row of"),
    ],
)
def test_so_are_cells_that_do_not_suit(shop, keys, message):
    spec = spec_of(shop, QUESTION | keys | {"weight": "w"})
    spec["nodes"]["user"]["compute"]["w"] = keys.get("weight", "1")
    with pytest.raises(HeddleError, match=message):
        train(heddle.load_graph(spec), shop / "refused")


def test_a_total_of_later_rows_cannot_choose_who_is_asked(shop):
    spec = spec_of(shop, QUESTION | {"for": {"orders": {"above": 100}}})
    orders = pd.read_csv(shop / "buys.csv").user.value_counts().sort_index()
    spec["nodes"]["user"]["file"] = pd.read_csv(shop / "users.csv").assign(orders=orders)
    with pytest.raises(HeddleError, match=r"predict\.for\.orders: it follows from"):
        train(heddle.load_graph(spec), shop / "refused")


@pytest.mark.slow
def test_the_keys_hold_through_a_backtest_and_a_refit(shop):
    settings = {"model": "trees", "trainer.backtest": 1, "trainer.refit": "valid"}
    graph = heddle.load_graph(spec_of(shop, QUESTION))
    run = train(graph, shop / "backtest", **settings, **{"report.by": ["home"]})
    assert 0.7 < run.summary["backtest"][0]["test"]["coverage"] < 0.9
    assert 0.7 < run.summary["test"]["coverage"] < 0.9


@pytest.mark.slow
def test_the_first_of_a_category_is_a_class(shop):
    forecast = {"of": "buys", "aggregate": "first", "column": "kind"}
    spec = spec_of(shop, {"node": "user", "forecast": forecast, "horizon": "30d"})
    spec["edges"]["buys"]["compute"]["kind"] = "if(price > 1, 'dear', 'cheap')"
    run = train(heddle.load_graph(spec), shop / "first", model="trees")
    assert run.summary["test"]["roc_auc"] > 0.8
    assert run.evaluate(heddle.load_graph(spec))["test"] == pytest.approx(run.summary["test"])
    assert set(run.predict()["prediction"].to_pylist()) == {"cheap", "dear"}


@pytest.mark.slow
def test_an_event_is_open_until_its_labels_inputs_are_there(tmp_path):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({key: random.integers(20, size=600) for key in ("user", "item")})
    rows["ordered"] = START + pd.to_timedelta(np.arange(600) * 8, "h")
    for name in ("promised", "delivered"):
        rows[name] = rows.ordered + pd.to_timedelta(random.integers(1, 6, 600), "D")
    features = {"promised": {"type": "date", "known": "at_once"}, "days": "numeric"}
    compute = {"late": "delivered > promised", "days": "delivered - ordered"}
    edges = {"file": rows, "time": "ordered", "compute": compute, "features": features} | ENDS
    predict = {"edge": "sent", "column": "late", "known": "delivered", "for": {"item": {"not": 0}}}
    run = train(heddle.load_graph({"edges": {"sent": edges}, "predict": predict}), tmp_path, 2)
    assert run.summary["test"]["roc_auc"] < 0.97  # `days` with `promised` would give it away.
    new = {"user": 1, "ordered": "2024-07-20", "promised": "2024-07-22"}
    done = new | {"item": 2, "delivered": "2024-07-21"}
    found = run.predict(rows={"sent": [new | {"item": 0}, new | {"item": 1}, done]})
    assert found["dst"].to_pylist() == ["1"]


def test_nodes_without_times_take_the_keys_too(tmp_path):
    users = pd.DataFrame({"user": range(199, -1, -1), "item": np.arange(200) % 4})
    compute = {"y": "user % 7", "w": "user + 1", "even": "user % 2 = 0"}
    predict = {
        "node": "user",
        "column": "y",
        "for": {"even": True},
        "weight": "w",
        "quantiles": 0.5,
    }
    nodes = {"user": {"file": users, "id": "user", "compute": compute}}
    spec = {"nodes": nodes, "edges": {"has": {"file": users} | ENDS}, "predict": predict}
    dataset = dataset_of(graph := heddle.load_graph(spec))
    used = dataset.examples.split > 0
    ids = np.array(dataset.ids_at(dataset.examples.nodes[0, used]).to_pylist(), int)
    assert sorted(ids) == list(range(0, 200, 2))
    assert (dataset.examples.weight[used].numpy() == ids + 1).all()
    found = train(graph, tmp_path, 1, **SMALL).predict()
    assert len(found) == 100 and "q0.5" in found.column_names
