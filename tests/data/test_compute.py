"""`compute`: what an expression may read, how its inputs are typed, and how late it is."""

import pandas as pd
import pytest

import heddle
from heddle import HeddleError
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.tables.entries import Entries

ENDS = {"src": {"type": "user", "column": "user"}, "dst": {"type": "item", "column": "item"}}
ORDERS = """\
user;item;qty;price;ordered;promised;delivered;code;gift
1;a;2;1.234,50;25/03/2024;27/03/2024;28/03/2024 12:00;007;true
2;b;0;0,5;02/04/2024;10/04/2024;03/04/2024 06:00;C12;false
3;a;3;NA;03/04/2024;04/04/2024;;120;
"""


def spec_of(file="absent.csv", predict=None, **keys):
    edges = {"sold": {"file": file} | ENDS | keys}
    return heddle.load_graph({"edges": edges, "predict": predict}).spec


def computed(tmp_path, sql, text=ORDERS, readings=None, **keys):
    (file := tmp_path / "orders.csv").write_text(text)
    spec = spec_of(file, compute={"x": sql}, features={"X": "category"}, **keys)
    entries = Entries(spec, ReadOptions(readings=readings))
    return entries.tables["edges.sold"].columns["X"].to_pylist(), entries


@pytest.mark.parametrize(
    ("sql", "cells"),
    [
        ("Qty * price", [2469.0, 0.0, None]),
        ("price / qty", [617.25, None, None]),
        ("delivered > promised", [True, False, None]),
        ("promised - ordered", [2, 8, 1]),
        ("delivered - ordered", [3.5, 1.25, None]),
        ("epoch(delivered - ordered) / 3600", [84, 30, None]),
        ("promised - ordered > INTERVAL 3 DAY", [False, True, False]),
        ("left(qty, 1) || price * 2", ["22469.0", "01.0", None]),
        ("month(ordered + 7)", [4, 4, 4]),
        ("item || '-' || qty", ["a-2", "b-0", "a-3"]),
        ("code LIKE 'C%'", [False, True, False]),
        ("code::text", ["007", "C12", "120"]),
        ("if(gift, nullif(qty, 0), -1) -- a remark", [2, -1, -1]),
        ("list_sum(list_transform([1, 2], lambda n: n * qty))::int", [6, 0, 9]),
        ("1", [1, 1, 1]),
    ],
)
def test_inputs_are_read_as_any_other_cells(tmp_path, sql, cells):
    assert computed(tmp_path, sql)[0] == cells


def test_newer_rows_are_read_as_in_training_and_each_on_its_own(tmp_path):
    sql = "qty // 2 + price + day(ordered)"
    readings = computed(tmp_path, sql)[1].readings
    newer = "user;item;qty;price;ordered\n1;a;3;1.000;01/02/2025\n1;a;3,5;1.000;01/02/2025\n"
    assert computed(tmp_path, sql, newer, readings)[0] == [1002, 1002.75]
    assert "was `qty // 2" in computed(tmp_path, "qty", newer, readings)[1].warnings[0]


def test_times_are_local_to_the_tables_zone(tmp_path):
    assert computed(tmp_path, "hour(delivered)", time_zone="Asia/Tokyo")[0] == [12, 6, None]


def test_a_bad_cell_is_named_unless_where_leaves_its_row_out(tmp_path):
    text = ORDERS.replace(";0;", ";none left;")
    with pytest.raises(HeddleError, match="row 3, column 'qty': 'none left' is not a finite"):
        computed(tmp_path, "qty * 2", text)
    assert computed(tmp_path, "qty * 2", text, where={"item": "a"})[0] == [4, None, 6]
    with pytest.raises(HeddleError, match=r"row 3, column 'X': `compute` cannot give .*C12"):
        computed(tmp_path, "code::text::int")
    with pytest.raises(HeddleError, match=r"cannot give `item \* 2`.*'item' is read as TEXT"):
        computed(tmp_path, "item * 2")
    with pytest.raises(HeddleError, match="has no column 'prize'"):
        computed(tmp_path, "prize * 2")
    with pytest.raises(HeddleError, match="has no column 'prize'"):
        Entries(spec_of(tmp_path / "orders.csv", compute={"unused": "prize"}), ReadOptions())


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("(SELECT count(*) FROM 'orders.csv')", "other tables"),
        ("qty IN (FROM range(3))", "other tables"),
        ("qty FROM orders", "one SQL expression"),
        ("qty; SELECT 1", "one SQL expression"),
        ("qty, price", "one SQL expression"),
        ("qty UNION SELECT 1", "one SQL expression"),
        ("qty WHERE price > 0", "one SQL expression"),
        ("read_text('orders.csv')", "reads other rows, files"),
        ("sum(qty)", "reads other rows"),
        ("wavg(qty, price)", "reads other rows"),
        ("lag(qty) OVER ()", "other rows"),
        ("unnest([1, 2])", "unnest"),
        ("columns(*)", "without a name"),
        ("now() - ordered", "the clock"),
        ("current_date - ordered", "the clock"),
        ("current_localtimestamp()", "the clock"),
        ("age(ordered)", "the clock"),
        ("ago(INTERVAL 1 DAY)", "the clock"),
        ("list_transform([1], lambda n: n + random())", "chance"),
        ("uuid()", "chance"),
        ("current_setting('threads')", "reads other"),
        ("lowr(item)", "no function lowr.*lower"),
        ("qty *", "not an SQL expression"),
        ("x + 1", "computed from itself"),
    ],
)
def test_an_expression_reads_only_its_own_row(sql, message):
    with pytest.raises(HeddleError, match=f"edges.sold.compute.x: .*{message}"):
        spec_of(compute={"x": sql})


def test_any_key_may_name_a_computed_column():
    frame = pd.DataFrame({"a": ["x:1", "y:2", "y:3"], "day": [20240101, 20240102, 20240103]})
    compute = {"user": "split_part(a, ':', 1)", "item": "split_part(a, ':', 2)::int"}
    compute |= {"moment": "strptime(day::text, '%Y%m%d')", "odd": "item % 2 = 1", "w": "item / 2"}
    sold = {"file": frame, "time": "moment", "where": {"odd": True}, "weight": "w"} | ENDS
    users = {"file": frame, "id": "user", "duplicates": "first", "compute": compute}
    spec = {"nodes": {"user": users | {"where": {"user": "x"}}}, "edges": {"sold": sold}}
    raw = heddle.load_graph(spec).read(ReadOptions())
    (edges,) = raw.edges.values()
    assert raw.nodes["user"].ids.to_pylist() == ["x"] and edges.weight.tolist() == [0.5]
    assert edges.time.tolist() == [pd.Timestamp("2024-01-01").timestamp()]


def late(known):
    return {"type": "numeric", "known": known}


def knowns(features, predict=None, **compute):
    compute = {"y": "a > b", "c": "a * 2", "d": "c + e"} | compute
    spec = spec_of(predict=predict, time="t", compute=compute, features=features)
    return {f.column: f.known for f in spec.edges["sold"].features}


def test_a_computed_column_is_as_late_as_its_inputs():
    assert knowns({"a": late("2d"), "d": "numeric"}) == {"a": "2d", "d": "2d"}
    assert knowns({"a": late("2d"), "e": late("1w"), "d": late("after")})["d"] == "1w"
    assert knowns({"z": late("done"), "w": "numeric"}, w="done - t")["w"] == "done"
    both = {"a": late("paid"), "e": late("sent")}
    assert knowns(both | {"d": late("end")}, end="greatest(paid, sent)")["d"] == "end"
    with pytest.raises(HeddleError, match=r"features\.d: this waits for paid and sent"):
        knowns(both | {"d": "numeric"})
    with pytest.raises(HeddleError, match=r"features\.c\.known: .*as late"):
        knowns({"a": late("2d"), "c": late("at_once")})


def test_the_inputs_of_a_label_are_as_late_as_it_unless_they_say_otherwise():
    features, predict = dict.fromkeys("abce", "numeric"), {"edge": "sold", "column": "y"}
    assert knowns(features, predict) == {"a": "after", "b": "after", "c": "after", "e": None}
    found = knowns(features | {"b": late("at_once")}, predict | {"known": "3d"})
    assert found == {"a": "3d", "b": "at_once", "c": "3d", "e": None}
    keys = {"time": "t", "compute": {"y": "a > b"}, "features": {"a": late("5d")}}
    assert spec_of(predict=predict, **keys).predict.known == "5d"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"features": {"twice": "numeric"}, "compute": {"twice": "2 * y"}}, "is the label"),
        ({"compute": {"y": "item = 'a'"}}, r"edges\.sold\.dst: 'item' is known only later"),
    ],
)
def test_the_label_cannot_reach_the_model_through_compute(keys, message):
    users = {"file": "users.csv", "id": "user"} | keys
    spec = {"nodes": {"user": users}, "edges": {"sold": {"file": "users.csv"} | ENDS}}
    with pytest.raises(HeddleError, match=message):
        heddle.load_graph(spec | {"predict": {"node": "user", "column": "y"}})


@pytest.mark.parametrize("keys", [{}, {"id": "user"}])
def test_a_nodes_model_does_not_read_what_its_label_is_computed_from(keys):
    frame = pd.DataFrame({"user": range(40), "item": 1, "a": range(40), "b": range(40)})
    users = {"file": frame, "id": "user", "features": {"a": "numeric", "b": "numeric"}}
    spec = {"nodes": {"user": users | {"compute": {"y": "a > 19"}}}}
    spec["edges"] = {"sold": {"file": frame} | ENDS}
    spec["predict"] = {"node": "user", "column": "y"} | (keys and keys | {"file": frame})
    raw = heddle.load_graph(spec).read(ReadOptions())
    assert [state["column"] for state in raw.encoders["user"]] == ["b"]
