import datetime

import pandas as pd
import pytest

from heddle.data.dataset import TEST, TRAIN, VALID
from heddle.ingest.tables import edges
from heddle.runtime.errors import HeddleError
from tests.specs import edge, named_edges, node, read

SALES = {
    "user": list("abcde"),
    "item": list("xxxxx"),
    "n": ["2.0", "-1", "0", None, "10"],
    "code": ["007", "7", "A", "A", None],
    "paid": [True, False, True, False, True],
    "price": pd.Series([0.1, 0.2, 0.1, 0.0, 0.1], dtype="float32"),
    "day": ["25/03/2024", "01/04/2024", "02/04/2024", None, "13/05/2024"],
    "stamp": pd.to_datetime(["2024-03-25", "2024-04-01", "2024-04-02", None, "2024-05-13"]),
}


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"n": {"above": 0}}, "ae"),
        ({"n": {"above": -1, "below": 10}}, "ac"),
        ({"n": 2}, "a"),
        ({"n": {"not": {"above": 0}}}, "bcd"),
        ({"n": {"not": None}}, "abce"),
        ({"Code": [7, "A"]}, "bcd"),
        ({"code": {"not": ["007", "A"]}}, "be"),
        ({"code": None}, "e"),
        ({"paid": True, "n": {"below": 5}}, "ac"),
        ({"price": {"above": 0.1}}, "b"),
        ({"day": {"above": "2024-04-01"}}, "ce"),
        ({"day": {"below": "02/04/2024"}}, "ab"),
        ({"day": "2024-04-02"}, "c"),
        ({"stamp": {"below": datetime.date(2024, 4, 2)}}, "ab"),
        ({"stamp": ["2024-03-25", "2024-05-13"]}, "ae"),
    ],
)
def test_where_keeps_rows_and_counts_the_rest(where, kept):
    raw = read({"edges": {"bought": edge(SALES, "user", "item", where=where)}})
    assert "".join(src for src, _, _ in named_edges(raw)) == kept
    assert raw.notes == (f"edges.bought: `where` left out {5 - len(kept)} of 5 rows.",)
    assert raw.warnings == ()


def test_mistakes_in_where_are_named():
    def attempt(where):
        return read({"edges": {"bought": edge(SALES, "user", "item", where=where)}})

    assert (
        "'code' of the frame of edges.bought is never 'z'"
        in attempt({"code": [7, "z"]}).warnings[0]
    )
    for where, message in [
        ({"n": {"above": 99}}, "edges.bought.where: no row"),
        ({"day": {"above": "soon"}}, "compares it with 'soon'"),
        ({"n": {"abov": 1}}, "where.n.abov: there is no such key. Did you mean 'above'"),
        ({"n": {"above": None}}, "where.n: expected a value"),
        ({"m": 1}, "has no column 'm'"),
    ]:
        with pytest.raises(HeddleError, match=message):
            attempt(where)


def test_entries_of_one_file_filter_apart_but_may_not_repeat_predicted_rows():
    bought = edge(SALES, "user", "item", where={"n": {"above": 0}})
    spec = {"edges": {"bought": bought, "returned": bought | {"where": {"n": {"below": 0}}}}}
    spec["predict"] = {"edge": "bought"}
    found = [(src, name) for src, name, _ in named_edges(read(spec))]
    assert found == [("a", "bought"), ("b", "returned"), ("e", "bought")]
    spec["edges"]["returned"]["where"] = {"n": {"below": 5}}
    with pytest.raises(HeddleError, match=r"edges.returned: this repeats the rows of edges.bought"):
        read(spec)


@pytest.mark.parametrize(("dangling", "added"), [("drop", ""), ("add", "e")])
def test_a_node_that_is_left_out_takes_its_edges_along(dangling, added):
    users = node({"id": list("abcd"), "ok": [1, 0, 1, 0]}, where={"ok": 1})
    spec = {
        "nodes": {"user": users},
        "edges": {"has": edge(SALES, "user", "item", dangling=dangling)},
    }
    raw = read(spec)
    assert "".join(raw.nodes["user"].ids.to_pylist()) == "ac" + added
    assert "".join(src for src, _, _ in named_edges(raw)) == "ac" + added
    assert "edges.has: dropped 2 edges that name a node that `where` left out." in raw.notes
    spec["edges"]["has"]["dangling"] = "error"
    with pytest.raises(HeddleError, match=r"the user id 'e' is not in the file.*\(1 such"):
        read(spec)


def test_a_weight_of_zero_names_the_filter_that_mends_it():
    table = edge({"a": list("xy"), "b": list("uv"), "w": [0, 2]}, "a", "b", weight="w")
    with pytest.raises(HeddleError, match=r"row 1.*`where: \{w: \{above: 0\}\}`"):
        read({"edges": {"e": table}})
    (kept,) = read({"edges": {"e": table | {"where": {"w": {"above": 0}}}}}).edges.values()
    assert kept.weight.tolist() == [2]


def test_lists_at_both_ends_have_a_limit(monkeypatch):
    cell = "|".join(map(str, range(20_000)))
    table = edge({"a": ["x", cell], "b": ["y", cell]}, "a", "b")
    table["src"]["separator"] = table["dst"]["separator"] = "|"
    monkeypatch.setattr(edges, "memory_limit", lambda: 1 << 50)
    with pytest.raises(HeddleError, match=r"row 2.*400,000,000 edges.*limit of 200,000,000"):
        read({"edges": {"e": table}})


def races(results=None):
    return {
        "nodes": {
            "lap": {"time": {"from": "result"}},
            "result": node({"id": list("pqr")}, time={"from": "race"}),
            "race": node({"id": list("AB"), "t": [5, 9]}, time="t"),
        },
        "edges": {
            "in": edge(results or {"race": list("BABA"), "result": list("pqrq")}, "race", "result"),
            "of": edge({"lap": list("uv"), "result": list("qr")}, "lap", "result"),
        },
    }


def test_times_are_inherited_along_a_chain_and_by_edges():
    spec = races()
    columns = {"driver": list("dd"), "team": list("st"), "id": list("BA")}
    spec["edges"]["drove"] = edge(columns, "driver", "team", time={"from": "race"})
    spec["edges"]["of"]["time"] = {"from": "result"}
    raw = read(spec)
    assert raw.nodes["result"].time.tolist() == [9, 5, 9]
    assert raw.nodes["lap"].time.tolist() == [5, 9]
    times = {r.name: e.time.tolist() for r, e in raw.edges.items() if e.time is not None}
    assert times == {"of": [5, 9], "drove": [9, 5]}


def test_a_time_is_inherited_from_exactly_one_node():
    for results, message in [
        ({"race": list("ABAA"), "result": list("ppqr")}, "'p' is joined to 2 race nodes"),
        ({"race": list("AB"), "result": list("pq")}, "'r' is joined to 0 race nodes"),
    ]:
        with pytest.raises(HeddleError, match=f"nodes.result.time: the result {message}"):
            read(races(results))
    for name, giver, message in [
        ("lap", "race", "no table of edges joins lap to race"),
        ("lap", "resul", "Did you mean 'result'"),
        ("race", "lap", "in a circle"),
    ]:
        spec = races()
        spec["nodes"][name]["time"] = {"from": giver}
        with pytest.raises(HeddleError, match=message):
            read(spec)


@pytest.mark.parametrize(
    "file",
    [
        ["train.csv", "val.csv", "test.csv"],
        {"Train": "train.csv", "dev": ["val.csv"], "test": "test.csv"},
    ],
)
def test_a_file_for_each_split_gives_the_split(tmp_path, monkeypatch, file):
    monkeypatch.chdir(tmp_path)
    for name, rows in (("train", "a,b\nb,c\n"), ("val", "c,d\n"), ("test", "d,a\n")):
        (tmp_path / f"{name}.csv").write_text(f"p,q\n{rows}")
    raw = read({"edges": {"e": edge({}, "p", "q", file=file)}, "predict": {"edge": "e"}})
    (found,) = raw.edges.values()
    assert (raw.target.rule.by, found.split.tolist()) == ("given", [TRAIN, TRAIN, VALID, TEST])
