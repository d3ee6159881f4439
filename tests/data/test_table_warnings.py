import re
import sqlite3
from contextlib import closing

import pandas as pd
import pytest

from heddle.runtime.errors import HeddleError
from tests.specs import edge, node, read, read_again

IDS = [f"u{i}" for i in range(20)]


def labelled(columns=None, split=None, **keys):
    users = node({"id": IDS, "y": [0, 1] * 10} | (columns or {}), **keys)
    links = edge({"user": IDS, "club": list("ab") * 10}, "user", "club")
    predict = {"node": "user", "column": "y", "split": split}
    return {"nodes": {"user": users}, "edges": {"in": links}, "predict": predict}


@pytest.mark.parametrize(
    ("name", "cell", "warned"),
    [
        ("seen", "2024-03-25 10:00", True),
        ("seen", "3/25/24", True),
        ("seen", "Mon, 25 March 2024", True),
        ("seen", pd.Timestamp("2024-03-25"), True),
        ("timestamp", 1_700_000_000, True),
        ("createdAt", 1_700_000_000_000, True),
        ("revenue", 1_700_000_000, False),
        ("version", "1.2.3", False),
        ("phone", "555-123-4567", False),
    ],
)
def test_a_random_split_names_dates_that_the_spec_ignores(name, cell, warned):
    warnings = read(labelled({name: cell})).warnings
    assert [f"the dates in '{name}'" in warning for warning in warnings] == [True] * warned
    assert not read(labelled({name: cell, "fold": "train"}, split="fold")).warnings


@pytest.mark.parametrize("place", [{"table": "my users"}, {"query": 'SELECT * FROM "my users";'}])
def test_ignored_dates_are_found_in_a_database(tmp_path, place):
    spec = labelled({"seen": "2024-03-25"})
    with closing(sqlite3.connect(tmp_path / "shop.sqlite")) as connection:
        spec["nodes"]["user"].pop("file").to_sql("my users", connection, index=False)
    spec["nodes"]["user"] |= place
    (warning,) = read(spec | {"database": tmp_path / "shop.sqlite"}).warnings
    assert "the dates in 'seen'" in warning


def test_a_random_split_names_date_features_and_times():
    days = {"day": pd.date_range("2024-01-01", periods=20)}
    assert "the dates in 'day'" in read(labelled(days, features={"day": "date"})).warnings[0]
    assert "although nodes.user has times" in read(labelled(days, "random", time="day")).warnings[0]
    assert not read(labelled(days, {"by": "time"}, time="day")).warnings
    links = edge({"a": IDS, "b": range(20)} | days, "a", "b")
    spec = {"edges": {"e": links}, "predict": {"edge": "e"}}
    assert "the dates in 'day'" in read(spec).warnings[0]
    assert not read(spec | {"edges": {"e": links | {"time": "day"}}}).warnings


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["Yes", "yes", "no", "no"], "'Yes' and 'yes' differ only in letter case"),
        (["0", "1", "0", "NA"], r"'NA' is a class.*`missing: \['NA'\]`"),
        (["yes", "-", "yes", "-"], "'-' is a class"),
        ([["a"], ["A", "b"], ["b"], []], "'A' and 'a' differ only in letter case"),
    ],
)
def test_doubtful_classes_are_refused_unless_meant_or_learned_already(cells, message):
    spec = labelled({"y": cells * 5})
    with pytest.raises(HeddleError, match=f"{message}.*`literal_classes: true`"):
        read(spec)
    meant = read(spec | {"predict": spec["predict"] | {"literal_classes": True}})
    assert not meant.warnings
    for trains in (False, True):
        again = read_again(spec, meant, trains=trains)
        assert again.target.labels.classes == meant.target.labels.classes
        assert re.search(message, again.warnings[0])


def test_a_new_doubtful_class_stops_training_but_not_evaluation():
    trained, newer = read(labelled({"y": list("abca") * 5})), labelled({"y": list("abc?") * 5})
    assert "'?' is a class" in read_again(newer, trained).warnings[0]
    with pytest.raises(HeddleError, match=r"'\?' is a class"):
        read_again(newer, trained, trains=True)


def test_missing_marks_and_signs_are_no_doubtful_classes():
    mended = read(labelled({"y": ["0", "1", "0", "NA"] * 5}, missing=["NA"]))
    assert (mended.target.labels.classes, mended.warnings) == (("0", "1"), ())
    assert set(read(labelled({"y": ["+", "-"] * 10})).target.labels.classes) == {"+", "-"}


def test_a_placeholder_that_would_become_a_hub():
    links = edge({"a": list("pqr"), "b": ["NULL", "NULL", "x"]}, "a", "b")
    (warning,) = read({"edges": {"e": links}}).warnings
    assert "2 edges meet at a b named 'NULL'" in warning and "`missing: ['NULL']`" in warning
    assert not read({"edges": {"e": links | {"missing": "NULL"}}}).warnings
    assert not read({"nodes": {"b": node({"id": ["NULL", "x"]})}, "edges": {"e": links}}).warnings
    with pytest.raises(HeddleError, match=r"`missing: \['NULL'\]`"):
        read({"nodes": {"b": node({"id": ["x"]})}, "edges": {"e": links}})


@pytest.mark.parametrize(
    ("ids", "key", "warned"),
    [
        (IDS, "id", True),
        (range(20), "id", False),
        (range(50_000, 50_020), "id", True),
        (range(20), "buyer_id", True),
    ],
)
def test_types_that_share_their_ids(ids, key, warned):
    visits = edge({"buyer_id": ids[:15], "shop": "s"}, "buyer_id", "shop")
    raw = read({"nodes": {"user": node({key: ids}, id=key)}, "edges": {"visited": visits}})
    assert ["of the buyer_id ids are also user ids" in w for w in raw.warnings] == [True] * warned


def test_the_order_of_rows_changes_no_split_class_or_vocabulary():
    spec = labelled({"y": list("pq") * 10, "c": list("abcd") * 5}, features={"c": "category"})

    def outcome():
        raw = read(spec, history=True)
        split = dict(zip(raw.nodes["user"].ids.to_pylist(), raw.target.split.tolist(), strict=True))
        return split, raw.target.labels.classes, raw.encoders, raw.readings["history_columns"]

    before = outcome()
    spec["nodes"]["user"]["file"] = spec["nodes"]["user"]["file"].sample(frac=1, random_state=0)
    assert outcome() == before


def test_a_value_in_no_split_is_no_class():
    spec = labelled({"y": list("abab?") * 4, "fold": [*["train"] * 4, None] * 4}, split="fold")
    raw = read(spec)
    for found in (raw, read_again(spec, raw)):
        assert (found.target.labels.kind, found.target.labels.classes) == ("binary", ("b", "a"))
