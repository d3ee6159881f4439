"""What was known when: the times that the graph gives its cells, and the tables that it refuses."""

import numpy as np
import pandas as pd
import pytest

from heddle.data.dataset import TRAIN, UNUSED
from heddle.dataset.load import load_dataset
from heddle.dataset.readers.registry import DataSettings
from heddle.runtime.errors import HeddleError
from tests.tables import dataset_of, graph_of, noise, table, train
from tests.timed_shop import DAY, QUESTIONS, SPLIT, START, Shop

FORECAST = {"node": "user", "forecast": {"of": "e", "aggregate": "any"}, "horizon": 20}


def seconds(times):
    return np.sort((pd.Series(times) - pd.Timestamp(0)).dt.total_seconds())


def times_of(dataset, name, reverse=False):
    graph = dataset.graph
    flags = np.array([(r.name, r.reverse) == (name, reverse) for r in graph.relations])
    return np.sort(graph.time[flags[graph.edge_list()[1]]].numpy())


def assert_same(found, expected):
    np.testing.assert_allclose(found, seconds(expected), rtol=0, atol=2e-3)


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize("seed", range(3))
def test_each_cell_is_in_the_graph_from_when_it_is_known(question, seed):
    shop = Shop(question, seed)
    dataset = dataset_of(shop.graph())
    if question == "links" and not dataset.examples.rolling:
        pytest.skip("the graph ends at the split")
    assert_same(times_of(dataset, "reviews"), shop.row_known("reviews"))
    assert_same(times_of(dataset, "of_product"), shop.row_known("order"))
    assert_same(times_of(dataset, "of_product", reverse=True), shop.tables["order"]["at"])
    known = shop.known["order"]
    for name in ("order", "of_customer"):
        assert_same(times_of(dataset, f"{name}@{known}"), shop.cell_known("order", "late"))
    known = shop.known["reviews"]
    if known != "after" or question not in ("links", "edge event"):
        assert_same(times_of(dataset, f"reviews@{known}"), shop.cell_known("reviews", "late"))
    assert dataset.last_time <= (START + 56 * DAY).timestamp()
    if "event" in question:
        examples, name = dataset.examples, "order" if question == "node event" else "visits"
        assert_same(np.sort(examples.known_at.numpy()), shop.cell_known(name, "y"))
        valid = pd.Timestamp(SPLIT["valid"]).timestamp()
        first = examples.time[examples.split > TRAIN].min()
        is_late = (examples.time < valid) & (examples.known_at > first)
        assert (examples.split[is_late] == UNUSED).all()
        assert (examples.split[(examples.time < valid) & ~is_late] == TRAIN).all()


@pytest.mark.parametrize(
    ("hours", "midnight"), [([0], 86_399), ([0, 0, 0, 15], 86_399), (range(24), 0)]
)
def test_midnight_stands_for_a_day_unless_it_is_one_hour_among_others(hours, midnight):
    times = [START + pd.Timedelta(days=day, hours=hour) for day in range(30) for hour in hours]
    frame = pd.DataFrame({"s": range(len(times)), "d": 0, "t": times})
    found = times_of(dataset_of(graph_of({"e": table(frame, time="t")}, {"edge": "e"})), "e")
    assert START.timestamp() + midnight in found
    assert (START.timestamp() in found) == (not midnight)


def test_a_row_dated_by_month_is_known_when_the_month_ends():
    events = noise(300, 20).assign(t=lambda f: START + pd.to_timedelta(f.t, "D"))
    monthly = table({"s": [1], "d": [1], "t": ["2024-02"]}, time="t", time_unit="yyyymm")
    edges = {"e": table(events, time="t"), "monthly": monthly}
    dataset = dataset_of(graph_of(edges, FORECAST | {"horizon": "20d"}))
    assert_same(times_of(dataset, "monthly"), [pd.Timestamp("2024-02-29 23:59:59")])


def test_an_untimed_table_in_a_timed_question_must_be_static():
    users = {"user": {"file": pd.DataFrame({"id": range(20), "t": 0}), "id": "id", "time": "t"}}
    edges = {"e": table(noise(300, 20), time="t"), "reviews": table(noise(50, 20))}
    with pytest.raises(HeddleError, match=r"edges.reviews: .*\{from: user\}.*`static: true`"):
        dataset_of(graph_of(edges, FORECAST, users))
    load_dataset(graph_of(edges, FORECAST), DataSettings(drop_relations=["reviews"]))
    edges["reviews"]["static"] = True
    assert np.isneginf(times_of(dataset_of(graph_of(edges, FORECAST)), "reviews")).all()
    with pytest.raises(HeddleError, match="is not static"):
        graph_of({"e": edges["e"] | {"static": True}}, FORECAST)


def test_an_untimed_label_beside_timed_edges_must_be_static():
    users = pd.DataFrame({"id": range(60), "y": np.arange(60) % 2, "x": range(60)})
    features = {"x": {"type": "numeric", "known": "after"}}
    nodes = {"user": {"file": users, "id": "id", "features": features}}
    edges, predict = {"e": table(noise(300, 60), time="t")}, {"node": "user", "column": "y"}
    with pytest.raises(HeddleError, match=r"'y' has no time, but edges.e has.*`static: true`"):
        dataset_of(graph_of(edges, predict, nodes))
    dataset = dataset_of(graph_of(edges, predict | {"static": True}, nodes))
    assert dataset.encoders["user"] == [] and "no example could know x" in " ".join(dataset.notes)


@pytest.mark.parametrize(
    ("known", "message"),
    [("done", "row 3, column 'done': this row has a label, but no time"), ("2d", "known: '2d'"),
     ("dnoe", "no column 'dnoe'"), (500, "no label of the train split is known")],
)  # fmt: skip
def test_a_label_needs_a_time_from_which_it_is_known(known, message):
    frame = noise(200, 20).assign(done=lambda f: (f.t + 1).mask(f.index == 2))
    predict = {"edge": "e", "column": "y", "type": "numeric", "known": known}
    with pytest.raises(HeddleError, match=message):
        dataset_of(graph_of({"e": table(frame, time="t")}, predict))


def test_a_table_of_labels_may_say_when_each_is_known():
    labels = pd.DataFrame({"id": np.arange(200) % 20, "t": range(200), "y": np.arange(200) % 2})
    predict = {"node": "user", "id": "id", "time": "t", "column": "y", "horizon": 0}
    predict |= {"file": labels.assign(done=labels.t + 6), "known": "done"}
    examples = dataset_of(graph_of({"e": table(noise(300, 20), time="t")}, predict)).examples
    assert examples.time[examples.split == UNUSED].tolist() == [*range(155, 160), *range(175, 180)]


@pytest.mark.parametrize(
    "forecast",
    [
        {"aggregate": "sum", "column": "y"},
        {"aggregate": "sum", "column": "twice"},
        {"aggregate": "count", "where": {"y": 2}},
    ],
)
def test_a_forecast_waits_for_its_late_columns(forecast):
    features = {"y": {"type": "numeric", "known": 30}}
    events = table(noise(400, 20), time="t", features=features, compute={"twice": "2 * y"})
    predict = FORECAST | {"forecast": {"of": "e"} | forecast}
    examples = dataset_of(graph_of({"e": events}, predict)).examples
    assert examples.known_at.equal(examples.time + 50)
    train, valid, test = (examples.time[examples.rows[s]] for s in ("train", "valid", "test"))
    assert train.max() + 50 <= valid.min() and valid.max() + 50 <= test.min()
    assert test.max() + 50 <= 399


@pytest.mark.parametrize("stamp", ["last", "checked"])
def test_a_column_known_from_its_nodes_last_row_is_left_out(stamp):
    """That it is known at all would tell that no row follows."""
    events = noise(300, 20)
    users = events.groupby("s", as_index=False).agg(last=("t", "max"), x=("y", "sum"))
    features = {"x": {"type": "numeric", "known": stamp}}
    nodes = {"user": {"file": users.assign(checked=users.s * 9), "id": "s", "features": features}}
    dataset = dataset_of(graph_of({"e": table(events, time="t")}, FORECAST, nodes))
    assert len(dataset.edge_tables) == 1 + (stamp == "checked")
    assert ("x is left out" in " ".join(dataset.warnings)) == (stamp == "last")


def test_an_edge_waits_for_a_label_that_is_its_relation():
    predict = {"edge": "e", "column": "y", "type": "numeric", "known": 3}
    frame = noise(200, 20)
    dataset = dataset_of(graph_of({"e": table(frame, time="t", relation="y")}, predict))
    assert times_of(dataset, "e:2").min() == frame.t[frame.y == 2].min() + 3


def test_a_node_is_not_scored_before_it_exists(tmp_path):
    users = pd.DataFrame({"id": range(21), "t": [0] * 20 + [250]})
    nodes = {"user": {"file": users, "id": "id", "time": "t"}}
    edges = {"e": table(noise(300, 20), time="t")}
    run = train(graph_of(edges, FORECAST, nodes), tmp_path, 1)
    assert len(run.predict(at=100)) == 20 and len(run.predict(ids=[20], at=250)) == 1
    examples = pd.DataFrame({"id": [1, 20], "time": 100})
    for ask in (
        lambda: run.predict(ids=[20], at=100),
        lambda: run.predict(examples=examples),
        lambda: run.explain(ids=[20], at=100),
    ):
        with pytest.raises(HeddleError, match="user '20' does not exist yet at 100"):
            ask()
    labels = pd.DataFrame({"id": np.arange(210) % 21, "t": range(210), "y": np.arange(210) % 2})
    predict = {"node": "user", "file": labels, "id": "id", "time": "t", "column": "y", "horizon": 1}
    assert len(dataset_of(graph_of(edges, predict, nodes)).examples.split) == 200


@pytest.mark.parametrize(("question", "seed"), [("node event", 0), ("edge event", 1)])
def test_new_rows_are_known_when_they_would_be_in_the_tables(tmp_path, question, seed):
    shop = Shop(question, seed)
    run = train(shop.graph(), tmp_path, 1)
    old, rows = dict(shop.tables), {}
    for name in ("order", "visits", "reviews"):
        is_new = old[name]["at"] >= START + 50 * DAY
        rows[name], old[name] = old[name][is_new], old[name][~is_new]
    asked = {"ids": rows["order"].id} if question == "node event" else {"pairs": rows["visits"]}
    expected = run.predict(**asked)["probability_1"].to_numpy()
    found = run.predict(shop.graph(old), rows=rows, **asked)["probability_1"].to_numpy()
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert expected.std() > 1e-4


@pytest.mark.parametrize("bought", [False, True])
def test_untimed_rows_are_refused_with_an_id_too_unless_events_come_back_to_them(bought):
    """Reviews come later. An account that orders name again and again is there before them."""
    rows = noise(60, 20).assign(id=range(60))
    nodes = {"review": {"file": rows, "id": "id"}}
    ends = {"src": {"type": "review", "column": "id"}, "dst": {"type": "user", "column": "s"}}
    edges = {"e": table(noise(300, 20), time="t"), "by": {"file": rows} | ends}
    if bought:
        edges["paid"] = table(noise(300, 20), "review", time="t")
    else:
        with pytest.raises(HeddleError, match=r"edges.by: this table has no time.*`static: true`"):
            dataset_of(graph_of(edges, FORECAST, nodes))
        edges["by"]["static"] = True
    assert np.isneginf(times_of(dataset_of(graph_of(edges, FORECAST, nodes)), "by")).all()


def test_a_static_label_is_split_at_random_without_a_warning():
    nodes = {"user": {"file": pd.DataFrame({"id": range(60), "y": np.arange(60) % 2}), "id": "id"}}
    predict = {"node": "user", "column": "y", "static": True}
    dataset = dataset_of(graph_of({"e": table(noise(300, 60), time="t")}, predict, nodes))
    assert dataset.examples.split_at_random and not dataset.warnings


def test_events_may_not_validate_among_their_test_rows():
    frame = noise(200, 20)
    fold = np.select([frame.t < 150, frame.t % 2 == 0], ["train", "valid"], "test")
    predict = {"edge": "e", "column": "y", "type": "numeric", "split": "fold"}
    with pytest.raises(HeddleError, match="most validation edges come after the test"):
        dataset_of(graph_of({"e": table(frame.assign(fold=fold), time="t")}, predict))


def test_events_count_though_their_table_also_lists_the_nodes():
    frame = noise(200, 20)
    nodes = {"user": {"file": frame, "id": "s", "duplicates": "first"}}
    edges = {"e": table(frame, time="t") | {"file": frame}}
    dataset = dataset_of(graph_of(edges, {"edge": "e", "column": "y", "type": "numeric"}, nodes))
    assert len(dataset.examples.split) == 200
