"""History over joins and running effects, against brute force on the tables themselves."""

import json
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest

import heddle
from heddle.dataset.load import load_dataset
from heddle.dataset.readers.registry import DataSettings
from heddle.features import joins
from heddle.features.durations import duration_text, round_duration
from heddle.features.history import History, HistoryLayout
from heddle.features.joins import Joins
from heddle.features.names import HistoryNames
from heddle.features.providers import neighbour_history, running_effects
from heddle.features.providers.event_statistics import EventStatistics
from heddle.features.providers.neighbour_history import NeighbourHistory
from heddle.features.providers.running_effects import RunningEffects
from heddle.ingest.read_options import ReadOptions
from heddle.runtime import pieces
from tests.reporting.graphs import edges

DAY, HOUR, START = 86_400, 3600, 1_704_067_200
USERS, POSTS, TOPICS = 6, 30, 3


def stamps(seconds):
    return pd.to_datetime(seconds, unit="s")


def key(table, src, dst):
    return {
        "file": table,
        "src": {"type": src, "column": "id"},
        "dst": {"type": dst, "column": dst},
    }


def forum_tables(seed):
    """Times tie often. A vote may be dated before its post, and is then known only with it."""
    random = np.random.default_rng(seed)

    def table(count, value, **keys):
        numbers = random.integers(9, size=count).astype(float)
        numbers[random.random(count) < 0.15] = np.nan
        seconds = START + HOUR + 6 * HOUR * random.integers(80, size=count)
        ids = {name: random.integers(most, size=count) for name, most in keys.items()}
        return pd.DataFrame({"id": range(count), "t": stamps(seconds), value: numbers} | ids)

    posts, votes = table(POSTS, "size", user=USERS, topic=TOPICS), table(90, "stars", post=POSTS)
    duels = table(40, "score", user=USERS - 1)
    duels["rival"] = (duels.user + random.integers(1, USERS - 1, size=40)) % (USERS - 1)
    return {"post": posts, "vote": votes, "duel": duels.drop_duplicates(["t", "user", "rival"])}


def forum(tables):
    posts, votes = tables["post"], tables["vote"]
    ends = {"src": {"type": "user", "column": "user"}, "dst": {"type": "user", "column": "rival"}}
    duel = {"file": tables["duel"], "time": "t", "features": {"score": "numeric"}}
    return {
        "nodes": {
            "user": {"file": pd.DataFrame({"id": range(USERS)}), "id": "id"},
            "topic": {"file": pd.DataFrame({"id": range(TOPICS)}), "id": "id"},
            "post": {"file": posts, "id": "id", "time": "t", "features": {"size": "numeric"}},
            "vote": {"file": votes, "id": "id", "time": "t", "features": {"stars": "numeric"}},
        },
        "edges": {
            "post_user": key(posts, "post", "user"),
            "post_topic": key(posts, "post", "topic"),
            "vote_post": key(votes, "vote", "post"),
            "duel": duel | ends,
        },
    }


def loaded(spec):
    return load_dataset(heddle.load_graph(spec), DataSettings(), ReadOptions(history=True))


class Oracle:
    """Computes a column from its record, with loops over the rows of the tables."""

    def __init__(self, tables, dataset, unit):
        self.unit, self.edges = unit, defaultdict(list)
        rows = {
            name: table.assign(t=table.t.astype("datetime64[s]").astype(int)).to_dict("records")
            for name, table in tables.items()
        }
        cells = {("post", row["id"]): {"post.size": row["size"]} for row in rows["post"]}
        cells |= {("vote", row["id"]): {"vote.stars": row["stars"]} for row in rows["vote"]}
        born = {(kind, row["id"]): row["t"] for kind in ("post", "vote") for row in rows[kind]}
        listed = [("duel", ("user", r["user"]), ("user", r["rival"]), r) for r in rows["duel"]]
        for src, dst in (("post", "user"), ("post", "topic"), ("vote", "post")):
            listed += [(f"{src}_{dst}", (src, r["id"]), (dst, r[dst]), r) for r in rows[src]]
        for name, a, b, row in listed:
            time = max(row["t"], born.get(b, 0))
            for reverse, src, dst in ((False, a, b), (True, b, a)):
                values = {"score": row.get("score")} | cells.get(src, {})
                values |= {f"{k} is empty": float(v != v) for k, v in values.items()}
                self.edges[name, reverse, dst].append((time, src, values))
        # Edges of one time lie in the order in which the graph numbers their sources.
        place = {
            (kind, int(id_)): at
            for kind in dataset.graph.node_types
            for at, id_ in enumerate(dataset.ids_of(kind).to_pylist())
        }
        for found in self.edges.values():
            found.sort(key=lambda edge: (edge[0], place[edge[1]]))
        self._effects = {}

    def into(self, relation, node):
        return self.edges.get((relation.name, relation.reverse, node), [])

    def events(self, path, node):
        found = [(-np.inf, node, {})]
        for relation in reversed(path):
            found = [
                (max(t, u), *rest) for t, at, _ in found for u, *rest in self.into(relation, at)
            ]
        return sorted(found, key=lambda event: event[0])

    def __call__(self, column, node, now):
        steps = len(column.path) - len(column.parents)
        for relation in reversed(column.path[steps:]):
            if not (seen := [src for t, src, _ in self.into(relation, node) if t <= now]):
                return np.nan
            node = seen[-1]
        if column.statistic.startswith("running"):
            return self.effect(column, node, now)
        events = [event for event in self.events(column.path[:steps], node) if event[0] <= now]
        since = -np.inf if column.window is None else now - round(column.window * self.unit)
        if column.statistic == "active days":
            return len({t // DAY for t, *_ in events if t // DAY * DAY >= since})
        events = [event for event in events if event[0] > since]
        times, words = [t for t, *_ in events], column.statistic.split()
        if words[0] in ("count", "distinct"):
            return len(times if words[0] == "count" else set(times))
        if words[0] == "time":
            back = {"first": len(times), "last": 1, "3rd": 3, "10th": 10}[words[3]]
            return (now - times[-back]) / self.unit if 0 < back <= len(times) else np.nan
        last = 1 if words == ["latest"] else int(words[-1]) if words[1:] else 0
        values = [
            self(column.of, src, t - 0.5e-6) if column.of else cells[column.sources[0]]
            for t, src, cells in events[-last:]
        ]
        values = [value for value in values if value == value]
        return sum(values) if words == ["sum"] else np.mean(values) if values else np.nan

    def effect(self, column, node, now):
        name = column.path[0], column.sources[0], column.statistic
        if name not in self._effects:
            self._effects[name] = self.run(*name)
        return ([0] + [effects[node] for t, effects in self._effects[name] if t <= now])[-1]

    def run(self, relation, outcome, statistic):
        words, meetings = statistic.split(), []
        rate, sign = float(words[-1].rstrip(")")), -1 if "rating" in words else 1
        other = next((word for word in words if word.startswith("post_")), None)
        for (name, reverse, a), found in list(self.edges.items()):
            for t, b, cells in found * ((name, reverse) == (relation.name, relation.reverse)):
                if cells[outcome] == cells[outcome]:
                    b = self.edges[other, True, b][0][1] if other else b
                    meetings.append((t, a, b, cells[outcome]))
        mean, deviation = (f([y for *_, y in meetings]) for f in (np.mean, np.std))
        effects, history = defaultdict(float), []
        for time in sorted({t for t, *_ in meetings}):
            errors = defaultdict(list)
            for _, a, b, y in (meeting for meeting in meetings if meeting[0] == time):
                error = (y - mean) / deviation - effects[a] - sign * effects[b]
                errors[a].append(error)
                errors[b].append(sign * error)
            for node, own in errors.items():
                effects[node] += np.mean(own) * (1 - (1 - 2 * rate) ** len(own)) / 2
            history.append((time, effects.copy()))
        return history


def offered(dataset, types=("user", "post")):
    return HistoryLayout.fit(Joins(dataset, DAY, follows=True), types)


def asked(dataset, random, node_type, count):
    nodes = random.integers(len(dataset.ids_of(node_type)), size=count)
    return nodes, (START + HOUR * (1 + 3 * random.integers(180, size=count))).astype(float)


@pytest.mark.parametrize("seed", range(3))
def test_every_provider_equals_brute_force(seed):
    tables, random = forum_tables(seed), np.random.default_rng(seed)
    dataset = loaded(forum(tables))
    oracle, whole, kinds = Oracle(tables, dataset, DAY), offered(dataset), set()
    for node_type, providers in zip(dataset.graph.node_types, whole.providers, strict=True):
        ids = dataset.ids_of(node_type).to_pylist()
        for provider in providers:
            nodes, now = asked(dataset, random, node_type, 4)
            values, columns = provider.open(dataset)(nodes, now), provider.columns
            np.testing.assert_array_equal(provider.read_once(dataset, nodes, now), values)
            some = np.sort(random.permutation(len(columns))[:12])
            expected = [
                [oracle(columns[at], (node_type, int(ids[node])), time) for at in some]
                for node, time in zip(nodes, now, strict=True)
            ]
            np.testing.assert_allclose(values[:, some], expected, rtol=1e-4, atol=1e-5)
            # Narrowed, stored and restored, it gives the same columns.
            stored = json.dumps(HistoryLayout(DAY, ((provider.only(some.tolist()),),)).describe())
            ((fewer,),) = HistoryLayout.restore(json.loads(stored)).providers
            assert fewer.columns == [columns[at] for at in some]
            np.testing.assert_array_equal(fewer.open(dataset)(nodes, now), values[:, some])
            kinds.add((provider.kind, len(columns[0].path)))
    assert kinds >= {
        *((kind, steps) for kind in ("event_statistics", "parent_history") for steps in (2, 3)),
        *(("neighbour_history", steps) for steps in (1, 2)),
        ("running_effects", 1),
    }


def test_each_column_has_a_name_of_its_own_that_reads_plainly():
    dataset = loaded(forum(forum_tables(0)))
    names, titles = HistoryNames(dataset, DAY), []
    for columns in offered(dataset).columns:
        titles += map(names.title, columns)
    assert len(set(titles)) == len(titles)
    assert set(titles) >= {
        "count of votes on this user's posts",
        "mean stars in the last 10 of votes on this post's user's posts",
        "time since the 3rd latest of this post's topic's posts",
        "count of this user's latest post's topic's posts",
    }
    assert any(title.startswith("active days of this user's posts, last ") for title in titles)


def test_remembered_rows_equal_computed_ones_also_beyond_the_limit():
    dataset, random = loaded(forum(forum_tables(0))), np.random.default_rng(0)
    plain, number = History.open(dataset, offered(dataset, ["user"])), 2
    remembering, calls = plain.remembering(50, 1 << 30), []
    nodes, now = asked(dataset, random, "user", 90)
    for rows in (np.arange(20), random.integers(90, size=200), np.arange(90)):
        found = remembering.of_type(number, nodes[rows], now[rows])
        np.testing.assert_array_equal(found, plain.of_type(number, nodes[rows], now[rows]))
        found[:] = -1
    remembering.reads[number].append(lambda *query: calls.append(query))
    remembering.of_type(number, nodes[:20], now[:20])
    assert not calls


def test_a_join_through_a_hub_is_not_offered():
    """The orders in the shop of each of a customer's orders would be 3000 squared events."""
    orders = pd.DataFrame({"id": range(3000), "t": range(3000), "shop": 0})
    orders["customer"] = orders.id % 50
    keys = {f"order_{to}": key(orders, "order", to) for to in ("shop", "customer")}
    visits = edges(orders.assign(guest=orders.id), "guest", "shop", time="t")
    nodes = {"order": {"file": orders, "id": "id", "time": "t"}}
    dataset = loaded({"nodes": nodes, "edges": keys | {"visit": visits}})
    columns = [c for of_type in offered(dataset, ["customer"]).columns for c in of_type]
    of_visits = [column for column in columns if column.path[0].name == "visit"]
    assert of_visits and all(column.parents for column in of_visits)


def test_rows_after_training_have_no_say_in_what_is_offered(monkeypatch):
    """All the limits on size lie between the early rows and all rows."""
    monkeypatch.setattr(joins, "SMALL_JOIN", 1)
    monkeypatch.setattr(running_effects, "MAX_CELLS", 1000)
    monkeypatch.setattr(neighbour_history, "MAX_CELLS", 1000)
    tables, until = forum_tables(0), float(START + 30 * DAY)
    posts, votes, duels = (
        pd.concat([table] * 6).assign(t=stamps(until + DAY + np.arange(6 * len(table))))
        for table in tables.values()
    )
    posts = posts.assign(id=POSTS + np.arange(len(posts)), topic=0)
    later = posts, votes.assign(id=1000 + np.arange(len(votes)), post=POSTS), duels
    grown = {name: pd.concat([tables[name], new]) for name, new in zip(tables, later, strict=True)}
    before, after = (
        HistoryLayout.fit(Joins(loaded(forum(t)), DAY, until, follows=True), ["user", "post"])
        for t in (tables, grown)
    )
    kinds = {type(provider) for of_type in before.providers for provider in of_type}
    assert {RunningEffects, NeighbourHistory} <= kinds and after.columns == before.columns


def test_long_lists_give_the_same_history_in_pieces(monkeypatch):
    dataset = loaded(forum(forum_tables(0)))
    layout, user = offered(dataset, ["user"]), dataset.graph.node_types.index("user")
    nodes, time = asked(dataset, np.random.default_rng(0), "user", 50)
    whole = History.open(dataset, layout).of_type(user, nodes, time)
    monkeypatch.setattr(pieces, "ROWS", 11)
    monkeypatch.setattr(pieces, "HELD_BYTES", 200)
    assert offered(dataset, ["user"]).columns == layout.columns
    once = np.hstack([p.read_once(dataset, nodes, time) for p in layout.providers[user]])
    for found in (once, History.open(dataset, layout).of_type(user, nodes, time)):
        np.testing.assert_allclose(found, whole, rtol=1e-6, atol=1e-6)


def test_a_busy_day_does_not_make_effects_overshoot():
    sales = pd.DataFrame({"a": 0, "b": np.arange(8000) % 2, "t": np.arange(8000) // 1000})
    sales["y"] = sales.b + np.random.default_rng(0).normal(0, 0.1, 8000)
    dataset = loaded(
        {"edges": {"sold": edges(sales, "a", "b", time="t", features={"y": "numeric"})}}
    )
    (provider,) = RunningEffects.fit(Joins(dataset, 1.0, follows=True), "b")
    effects = provider.open(dataset)(np.array([0, 1]), np.array([9.0, 9.0]))
    np.testing.assert_allclose(effects, [[-1, -1], [1, 1]], atol=0.05)


@pytest.mark.parametrize(("gap", "texts"), [
    (900, ["1 hour", "3 hours", "12 hours", "3 days"]),
    (20 * DAY, ["90 days", "1 year", "3 years", "10 years"]),
])  # fmt: skip
def test_without_a_horizon_windows_follow_the_gaps_between_events(gap, texts):
    table = pd.DataFrame({"a": 0, "b": 0, "t": stamps(START + 7 + gap * np.arange(50))})
    dataset = loaded({"edges": {"met": edges(table, "a", "b", time="t")}})
    joins = Joins(dataset, 12_345.6, follows=True)
    (provider,) = EventStatistics.fit(joins, "a")
    assert list(map(HistoryNames(dataset, joins.unit).duration, provider.windows.lengths)) == texts
    assert [p.columns[0].of.statistic for p in NeighbourHistory.fit(joins, "a")] == ["count"]


def test_durations_are_round():
    assert duration_text(round_duration(13.64 * DAY, True), True) == "14 days"
    assert [round_duration(length, False) for length in (0.3, 13.64, 430)] == [0.2, 10, 500]
    assert [duration_text(n, True) for n in (0, 5400, 400 * DAY)] == [
        "0 seconds",
        "1.5 hours",
        "400 days",
    ]
