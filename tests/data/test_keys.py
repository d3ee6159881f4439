"""Ids of several columns, keys to a unique column, and the layouts of the field's benchmarks."""

import numpy as np
import pandas as pd
import pytest
import yaml

import heddle
from heddle.data.dataset import SPLITS
from heddle.runtime.errors import HeddleError
from tests.data.test_cells import at
from tests.serving import serving
from tests.specs import edge, examples, named_edges, node, read
from tests.tables import train

CUSTOMERS = {"store": [1, 1, 2], "number": [1, 2, 1]}
DEPOTS = {"id": [1, 2, 3], "code": [2, 3, 1], "open": [True, True, False]}


def shop(orders, depots=DEPOTS, depot=(), **keys):
    ends = {
        "src": {"type": "customer", "key": ["s", "n"]},
        "dst": {"type": "depot", "column": "depot_code", "to": "code"},
    }
    nodes = {
        "customer": node(CUSTOMERS, id=["store", "number"]),
        "depot": node(depots, **dict(depot)),
    }
    return {"nodes": nodes, "edges": {"ships": {"file": pd.DataFrame(orders)} | ends | keys}}


def pairs(spec):
    return [(src, dst) for src, _, dst in named_edges(read(spec))]


def test_keys_join_by_all_their_columns_and_to_the_named_one():
    orders = {"s": [1.0, 2.0, None], "n": ["2", " 1", "1"], "depot_code": [2, 1, 3]}
    assert pairs(shop(orders)) == [("1|2", "1"), ("2|1", "3")]
    assert pairs(shop(orders, depot={"where": {"open": True}})) == [("1|2", "1")]


def test_a_bar_within_a_part_makes_no_two_ids_one():
    table = edge({"a": ["x|y", "x"], "b": ["z", "y|z"], "item": [1, 1]}, "user", "item")
    table["src"] = {"type": "user", "key": ["a", "b"]}
    assert pairs({"edges": {"e": table}}) == [(r"x\|y|z", "1"), (r"x|y\|z", "1")]


def test_a_key_that_no_node_has_is_never_taken_for_an_id():
    orders, depots = {"s": [1, 1], "n": [1, 2], "depot_code": [1, 8]}, {"id": [1], "code": [8]}
    assert pairs(shop(orders, depots, dangling="drop")) == [("1|2", "1")]
    for dangling in ("error", "add"):
        with pytest.raises(HeddleError, match="the depot code '1' is not in the file"):
            read(shop(orders, depots, dangling=dangling))
    with pytest.raises(HeddleError, match=r"'8' is repeated from .* under another id"):
        read(shop(orders, {"id": [1, 2], "code": [8, 8]}))


@pytest.mark.parametrize(
    ("end", "message"),
    [
        ({"column": ["s", "n"]}, r"write `key: \[s, n\]`"),
        ({"key": ["s", "n", "x"]}, "as many columns"),
        ({"key": ["number", "store"]}, "in the order store, number"),
        ({"key": ["s", "n"], "column": "s"}, "either this or `column`"),
    ],
)
def test_a_key_must_fit_its_id(end, message):
    with pytest.raises(HeddleError, match=message):
        read(shop({"s": [1]}, src={"type": "customer"} | end))


def two_columns(columns, **keys):
    table = edge(columns | {"item": "x"}, "user", "item", **keys)
    return {"edges": {"e": table | {"src": {"type": "user", "column": list(columns)}}}}


@pytest.mark.parametrize(
    ("stores", "count"), [([1, 2], 9), ([1, 2, 3], 3), (["north", "south"], 2)]
)
def test_parts_of_one_id_under_column_are_refused(stores, count):
    columns = {"store": np.repeat(stores, 36 // len(stores)), "user_no": np.arange(36) % count + 1}
    with pytest.raises(HeddleError, match=r"`key: \[store, user_no\]`.*literal_ids"):
        read(two_columns(columns))
    assert pairs(two_columns(columns, literal_ids=True))


def test_columns_that_each_hold_an_id_pass():
    who = np.arange(60) % 12
    for columns in (
        {"user_id": who, "friend_id": (who + 1) % 12},
        {"buyer": who + 10, "seller": who % 2 + 30},
        {"buyer": who, "seller": (who + 1) % 2},
        {"lead": who % 2, "helper": np.where(who % 3, who, None)},
        {"star_1": who % 2, "star_2": who + 2},
    ):
        assert pairs(two_columns(columns))


def test_labels_find_their_nodes_by_keys():
    spec = shop({"s": [1], "n": [1], "depot_code": [1]})
    labels = pd.DataFrame({"a": [2, 1], "b": [1, 2], "y": [0.5, 1.5], "part": ["train", "test"]})
    predict = {"file": labels, "column": "y", "type": "numeric", "split": "part"}
    found = examples(read(spec | {"predict": predict | {"node": "customer", "id": ["a", "b"]}}))
    assert found == {("2|1", None): (0.5, "train"), ("1|2", None): (1.5, "test")}
    found = examples(read(spec | {"predict": predict | {"node": "depot", "id": "a", "to": "code"}}))
    assert found == {("1", None): (0.5, "train"), ("3", None): (1.5, "test")}


def test_a_trained_run_takes_keys_in_pairs_and_new_rows(tmp_path):
    random = np.random.default_rng(0)
    who = pd.DataFrame(CUSTOMERS).sample(60, replace=True, random_state=0)
    depots = {"id": range(30), "code": np.roll(np.arange(30), 1)}
    orders = {"s": who.store, "n": who.number, "depot_code": random.integers(30, size=60)}
    run = train(shop(orders, depots) | {"predict": {"edge": "ships"}}, tmp_path, epochs=1)
    by_keys = run.predict(pairs=pd.DataFrame({"S": [2.0], "n": [1], "depot_code": [4]}))
    by_ids = run.predict(pairs=pd.DataFrame({"src": ["2|1"], "dst": [5]}))
    assert by_keys.equals(by_ids)
    rows = {
        "customer": [{"store": 7, "number": 9}],
        "depot": [{"id": 77, "code": 88}],
        "ships": [{"s": 7, "n": 9, "depot_code": 88}, {"s": 7, "n": 9, "depot_code": 4}],
    }
    best = run.predict(ids=["7|9"], top_k=40, rows=rows)
    assert set(map(str, range(30))) - set(best["dst"].to_pylist()) == {"5"}
    pair = pd.DataFrame({"s": [7], "n": [9], "depot_code": [88]})
    assert run.predict(pairs=pair, rows=rows)["dst"].to_pylist() == ["77"]
    with pytest.raises(HeddleError, match="another depot has this value"):
        run.predict(ids=["1|1"], rows={"depot": [{"id": 77, "code": 4}]})


@pytest.mark.parametrize("gap", [" ", "  ", "\t", ",", ";", ", "])
@pytest.mark.parametrize("end", ["\n", "\r\n", " \n\n"])
def test_every_id_of_an_adjacency_line_is_an_edge(tmp_path, gap, end):
    lines = [[user, user + 1] for user in range(300)] + [[300], [301, *range(900)]]
    (tmp_path / "a.txt").write_bytes("".join(gap.join(map(str, x)) + end for x in lines).encode())
    ends = {"src": {"type": "user", "column": 0}, "dst": {"type": "item", "column": 1}}
    table = {"file": tmp_path / "a.txt", "header": False, "list_from": 1} | ends
    expected = sorted((str(line[0]), str(item)) for line in lines for item in line[1:])
    assert pairs({"edges": {"likes": table}}) == expected


@pytest.mark.parametrize(
    ("items", "times"),
    [(["a  b", None, "c"], ["5 7", "", "6"]), ([["a", "b"], [], ["c"]], ["[5, 7]", "[]", "[6]"])],
)
def test_each_item_of_a_list_has_its_own_time(items, times):
    keys = {"explode": ["item", "at"], "separator": " ", "time": "at"}
    table = edge({"user": ["u", "v", "w"], "item": items, "at": times}, "user", "item", **keys)
    raw = read({"edges": {"e": table}})
    assert named_edges(raw) == [("u", "e", "a"), ("u", "e", "b"), ("w", "e", "c")]
    assert next(iter(raw.edges.values())).time.tolist() == [5, 7, 6]
    table["file"]["at"] = ["5", "", "6"]
    with pytest.raises(HeddleError, match=r"has 1 items, but .* has 2"):
        read({"edges": {"e": table}})


def test_masks_give_the_split():
    masks = {"a": [True, False, False, False], "b": [0, 1, 0, 0], "c": ["", "no", "YES", "FALSE"]}
    nodes = {"n": node({"id": range(4), "y": [0.5, 1, 2, 3]} | masks)}
    predict = {"node": "n", "column": "y", "split": {"train": "a", "val": "b", "test": "c"}}
    spec = {
        "nodes": nodes,
        "edges": {"e": edge({"n": [0], "m": [1]}, "n", "m")},
        "predict": predict,
    }
    assert [SPLITS[part] for part in read(spec).target.split] == [*SPLITS[1:], SPLITS[0]]
    nodes["n"]["file"]["b"] = 1
    with pytest.raises(HeddleError, match="in two splits"):
        read(spec)


def test_a_time_of_day_is_on_the_clock_of_its_own_day():
    cells = {"a": 1, "b": 2, "day": ["2024-03-30", "2024-03-31", "2024-07-01"], "hour": "12:00"}
    table = edge(cells, "a", "b", time="day", time_of_day="hour", time_zone="europe/london")
    (edges,) = read({"edges": {"e": table}}).edges.values()
    assert edges.time.tolist() == [at(2024, 3, 30, 12), at(2024, 3, 31, 11), at(2024, 7, 1, 11)]


def test_keys_and_zones_hold_for_newer_files_and_rows_over_http(tmp_path):
    """Three ways to add one order give one answer, and another time gives another."""
    random = np.random.default_rng(0)
    hours = pd.Timestamp("2024-05-01") + pd.to_timedelta(np.arange(150) * 13, "h")
    who = pd.DataFrame(CUSTOMERS).sample(150, replace=True, random_state=0).to_numpy().T
    orders = pd.DataFrame({"s": who[0], "n": who[1], "depot_code": random.integers(1, 4, 150)})
    orders["at"] = hours.strftime("%Y-%m-%d %H:%M")

    def write(name, orders):
        spec = shop(orders, time="at", time_zone="Europe/London")
        (folder := tmp_path / name).mkdir()
        for key, entry in (spec["nodes"] | spec["edges"]).items():
            entry["file"].to_csv(folder / f"{key}.csv", index=False)
            entry["file"] = f"{key}.csv"
        forecast = {"of": "ships", "aggregate": "count"}
        spec["predict"] = {"node": "customer", "forecast": forecast, "horizon": "3d"}
        (folder / "graph.yaml").write_text(yaml.safe_dump(spec))
        return folder / "graph.yaml"

    run = train(write("old", orders), tmp_path / "run", epochs=1, **{"model.trees": False})
    order = {"s": 2.0, "n": 1, "depot_code": 3, "at": "2024-07-21 11:30"}
    newer = write("new", pd.concat([orders, pd.DataFrame([order])]))
    asked = {"ids": ["2|1"], "at": "2024-07-21T11:00:00Z"}  # It is noon in London.
    (expected,) = heddle.Run(run.run_dir, heddle.load_graph(newer)).predict(**asked).to_pylist()
    with serving(run.run_dir) as client:

        def answer(**cells):
            reply = client.post("/predict", json=asked | {"rows": {"ships": [order | cells]}})
            return reply.json()["predictions"][0]["prediction"] if reply.is_success else reply.text

        for spelling in ("2024-07-21 11:30", "2024-07-21 11:30:00 BST", "2024-07-21T10:30:00Z"):
            assert answer(at=spelling) == pytest.approx(expected["prediction"], rel=1e-5)
        assert answer(at="2024-07-21T11:30:00Z") != pytest.approx(expected["prediction"], rel=1e-5)
        assert "depot code '9'" in answer(depot_code=9)
