"""The examples and labels of every form of question equal those of a plain SQL query."""

import duckdb
import numpy as np
import pandas as pd
import pytest

import heddle
from heddle.data.dataset import TEST, TRAIN, VALID
from tests.tables import dataset_of

START = pd.Timestamp("2023-01-01")
AGGREGATES = {
    "any": "(count(e.user) > 0)::INT",
    "none": "(count(e.user) = 0)::INT",
    "count": "count(e.user)",
    "sum": "coalesce(sum(v), 0)",
    "mean": "avg(v)",
    "min": "min(v)",
    "max": "max(v)",
    "count_distinct": "count(DISTINCT v)",
    "first": "first(v ORDER BY e.time, v) FILTER (v IS NOT NULL)",
    "last": "last(v ORDER BY e.time, v) FILTER (v IS NOT NULL)",
}
# For each `of`: its events, and the SQL of the columns that a forecast may name.
PATHS = [
    ("wrote", "wrote w JOIN post p ON w.post = p.id", "w.day", {"size": "p.size", "fee": "w.fee"}),
    (
        ["wrote", "voted"],
        "wrote w JOIN post p ON w.post = p.id JOIN voted v ON v.post = p.id",
        "greatest(w.day, v.day)",
        {"size": "p.size", "stars": "v.stars", "worth": "v.stars * v.price", "fee": "w.fee"},
    ),
]
WHO = [({}, "true"), ({"land": ["a", "b"]}, "land IN ('a', 'b')"), ({"adult": True}, "age >= 18")]


def forum(seed):
    """Users write posts, and visitors vote on them. Rows share days, and some cells are empty."""
    random = np.random.default_rng(seed)

    def days(count):
        return START + pd.to_timedelta(random.integers(730, size=count), "D")

    def amounts(count):
        return np.where(random.random(count) < 0.15, np.nan, random.integers(-2, 6, count) / 2)

    user = {"id": range(14), "land": list("abc" * 5)[:14], "age": np.arange(14) * 3}
    wrote = {"user": random.integers(14, size=400), "post": random.integers(60, size=400)}
    voted = {"visitor": random.integers(9, size=500), "post": random.integers(60, size=500)}
    tables = {
        "user": user,
        "post": {"id": range(60), "size": amounts(60), "topic": random.choice(list("xyz"), 60)},
        "wrote": wrote | {"day": days(400), "fee": amounts(400)},
        "voted": voted | {"day": days(500), "stars": amounts(500), "price": amounts(500)},
    }
    return {name: pd.DataFrame(columns) for name, columns in tables.items()}


def read(tables, predict):
    def edge(name, src, **keys):
        ends = {"src": {"type": src, "column": src}, "dst": {"type": "post", "column": "post"}}
        return {"file": tables[name], "time": "day"} | ends | keys

    nodes = {name: {"file": tables[name], "id": "id"} for name in ("user", "post")}
    nodes["user"]["compute"] = {"adult": "age >= 18"}
    voted = edge("voted", "visitor", compute={"worth": "stars * price"})
    edges = {"wrote": edge("wrote", "user"), "voted": voted}
    dataset = dataset_of(heddle.load_graph({"nodes": nodes, "edges": edges, "predict": predict}))
    examples = dataset.examples
    found = pd.DataFrame({"t": pd.to_datetime(examples.time.numpy().round(), unit="s")})
    for name, nodes in zip("ab", examples.nodes, strict=False):
        found[name] = np.array(dataset.ids_at(nodes).to_pylist(), int)
    if (labels := examples.labels) is not None:
        cells = labels.values.numpy()
        found["y"] = np.array(labels.classes)[cells] if labels.classes else cells
    found["w"] = 1.0 if examples.weight is None else examples.weight.numpy()
    return found.assign(split=examples.split.numpy(), known=examples.known_at.numpy())


def query(sql, tables):
    with duckdb.connect() as connection:
        for name, frame in tables.items():
            connection.register(name, frame)
        return connection.sql(sql).df()


def assert_same(found, wanted):
    def rows(frame):
        cells = frame[list(wanted)].itertuples(index=False)
        return sorted(tuple(round(c, 9) if isinstance(c, float) else c for c in r) for r in cells)

    assert len(wanted) and rows(found) == rows(wanted)


def assert_windows_apart(found, ends):
    for part in (TRAIN, VALID):
        assert ends[found.split == part].max() <= found.t[found.split > part].min()
    assert (found.split == TEST).any()
    assert (pd.to_datetime(found.known.round(), unit="s") == ends).all()


@pytest.mark.parametrize("seed", range(40))
def test_forecasts(seed):
    tables, random = forum(seed), np.random.default_rng(seed)

    def pick(choices):
        return choices[random.integers(len(choices))]

    aggregate, (of, joins, time, columns) = list(AGGREGATES)[seed % 10], PATHS[seed // 10 % 2]
    forecast, value, label = {"of": of, "aggregate": aggregate}, "0", AGGREGATES[aggregate]
    if aggregate not in ("any", "none", "count"):
        if aggregate in ("count_distinct", "first", "last") and seed >= 20:
            columns = {"topic": "p.topic"}
        forecast["column"], value = pick(list(columns.items()))
    if aggregate in ("count", "sum", "max") and pick([True, False]):
        forecast["above"], label = 1, f"({label} > 1)::INT"
    forecast["where"], where = pick(
        [
            ({}, "true"),
            ({"topic": {"not": "x"}}, "topic <> 'x'"),
            ({"fee": {"above": 0}}, "fee > 0"),
        ]
    )
    months = seed % 3 == 0
    horizon = "1 month" if months else "20 days"
    gap = pick(["0 days", "9 days", "1 month" if months else "30 days"])
    who, condition = pick(WHO)
    predict = {"node": "user", "forecast": forecast, "horizon": horizon, "gap": gap, "for": who}
    predict |= pick([{}, {"weight": "age"}]) | pick([{}, {"every": "2mo" if months else "7d"}])
    predict |= pick([{}, {"active_within": "90d"}])
    found = read(tables, predict)

    # A month's examples are asked an instant before it begins.
    up_to, after = ("<", ">=") if months else ("<=", ">")
    opens = f"t + INTERVAL '{gap}'"
    recent = f"AND e.time {after} t - INTERVAL 90 DAY" * ("active_within" in predict)
    sql = f"""
        WITH e AS (SELECT w.user, {time} AS time, {value} AS v FROM {joins} WHERE {where}),
        asked AS (
            SELECT * FROM user u, times WHERE {condition}
            AND EXISTS (FROM e WHERE e.user = u.id AND e.time {up_to} t {recent})
        )
        SELECT id AS a, t, {label} AS y, {opens} + INTERVAL '{horizon}' AS closes, age
        FROM asked LEFT JOIN e ON e.user = id AND e.time {after} {opens}
            AND e.time {up_to} {opens} + INTERVAL '{horizon}'
        GROUP BY id, t, age HAVING y IS NOT NULL"""
    wanted = query(sql, tables | {"times": found[["t"]].drop_duplicates()})
    wanted["y"] = wanted.y.astype(float if found.y.dtype == float else str)
    assert_same(found, wanted[["a", "t", "y"]])
    both = found.merge(wanted, on=["a", "t"])
    assert both.closes.max() <= START + pd.Timedelta(days=730)
    assert (both.w == (both.age if "weight" in predict else 1))[both.split > 0].all()
    assert_windows_apart(both, both.closes)


@pytest.mark.parametrize("seed", range(4))
def test_link_forecasts(seed):
    tables, gap, repeats = forum(seed), 25 * (seed % 2), seed > 1
    found = read(tables, {"edge": "voted", "horizon": "40d", "gap": f"{gap}d", "repeats": repeats})
    sql = f"""
        SELECT DISTINCT visitor AS a, post AS b, t FROM voted v, times
        WHERE day > t + INTERVAL {gap} DAY AND day <= t + INTERVAL {gap + 40} DAY AND ({repeats}
            OR NOT EXISTS (FROM voted WHERE visitor = v.visitor AND post = v.post AND day <= t))"""
    assert_same(found, query(sql, tables | {"times": found[["t"]].drop_duplicates()}))
    assert_windows_apart(found, found.t + pd.Timedelta(days=gap + 40))


@pytest.mark.parametrize("seed", range(3))
def test_tables_of_labels_and_events(seed):
    tables, (who, condition) = forum(seed), WHO[seed]
    labels = tables["labels"] = tables["wrote"].drop_duplicates(["user", "day"]).assign(z=1)
    compute = {"y": "2 * fee + post", "w": "post + 1"}
    keys = {"file": labels, "id": "user", "time": "day", "horizon": 0, "compute": compute}
    keys |= {"node": "user", "column": "y", "type": "numeric", "for": who, "weight": "w"}
    sql = f"""SELECT l.user AS a, day AS t, 2 * fee + post AS y, post + 1.0::DOUBLE AS w
        FROM labels l JOIN user u ON l.user = u.id WHERE {condition} AND fee IS NOT NULL"""
    assert_same(read(tables, keys).query("split > 0"), query(sql, tables))

    keys = {"edge": "voted", "column": "worth", "for": {"visitor": {"not": seed}}, "weight": "post"}
    sql = f"""SELECT visitor AS a, post AS b, day AS t, stars * price AS y, post::DOUBLE AS w
        FROM voted WHERE visitor <> {seed} AND y IS NOT NULL"""
    assert_same(read(tables, keys).query("split > 0"), query(sql, tables))
