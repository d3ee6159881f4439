"""Small seeded sets of tables, with every mix of times, symmetry, repeats, splits and tasks."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

import heddle

TASKS = ("node", "labels", "forecast", "link", "link_forecast", "edge_label")
END, HORIZON, VALID_AT, TEST_AT = 24, 3, 17, 20
USERS, ITEMS = 24, 10
LISTINGS = ("two types", "both ways", "directed", "one way")
# Of edges: whether they have times, and how they are split.
PROTOCOLS = (
    (True, {"by": "time", "per": "src"}),
    (False, "random"),
    (True, "fold"),
    (False, "fold"),
    (True, {"by": "time"}),
)


@dataclass(frozen=True)
class World:
    """Edges join the ids in `s` and `d`. Every table has a time `t`, which the spec may ignore.

    The label `y` is a row's number, so a label tells which row it came from.
    """

    task: str
    tables: dict[str, pd.DataFrame]
    nodes: dict[str, dict]
    edges: dict[str, dict]
    predict: dict

    def graph(self):
        nodes, edges = (
            {name: keys | {"file": self.tables[name]} for name, keys in entries.items()}
            for entries in (self.nodes, self.edges)
        )
        labels = {"file": self.tables["labels"]} if self.task == "labels" else {}
        return heddle.load_graph({"nodes": nodes, "edges": edges, "predict": self.predict | labels})

    def changed(self, change):
        """With `change(name, table)` in place of each table."""
        tables = {
            name: change(name, own).reset_index(drop=True) for name, own in self.tables.items()
        }
        return replace(self, tables=tables)

    def born(self, ids):
        """From when these nodes exist."""
        timed = [self.tables[name] for name, keys in self.nodes.items() if "time" in keys]
        times = {key: t for table in timed for key, t in zip(table.id, table.t, strict=True)}
        return np.array([times.get(key, -np.inf) for key in ids], float)

    def when(self, name):
        """From when each row of an edge table exists."""
        table = self.tables[name]
        own = table.t.to_numpy() if "time" in self.edges[name] else np.full(len(table), -np.inf)
        return np.max([own, self.born(table.s), self.born(table.d)], axis=0)

    def __str__(self):
        return f"{self.task}: {self.nodes}\n{self.edges}\n{self.predict}"


def make_world(task, seed):
    """Any 20 seeds in a row give every listing of the table `main` with every protocol."""
    random = np.random.default_rng([seed, TASKS.index(task)])
    no_times = task in ("link", "edge_label") and not PROTOCOLS[seed % 5][0]

    def pick(*choices):
        return choices[random.integers(len(choices))]

    step = pick(1, 1, 1 / 64)  # Whole numbers give many ties.

    def times(count, end=END):
        return np.floor(random.random(count) * end / step) * step

    def ids(kind, count):
        """The last id of each type is in no table of nodes."""
        last = {"user": USERS, "item": ITEMS}[kind]
        return [f"{kind}{number}" for number in random.integers(last + 1, size=count)]

    timed = pick((), ("main",), ("side", "peer"), ("main", "peer"), ("main", "side", "peer"))
    born = {kind for kind in ("user", "item") if pick(True, False, False, False) and not no_times}
    born |= {"user"} if task == "node" else set()
    if no_times:
        timed = {*timed} - {"main"}
    elif "forecast" in task or (task in ("link", "edge_label") and "user" not in born):
        timed = {*timed, "main"}
    tables, nodes, edges = {}, {}, {}
    for kind, count in (("user", USERS), ("item", ITEMS)):
        own = task == "node" and kind == "user"
        tables[kind] = pd.DataFrame({"id": [f"{kind}{number}" for number in range(count)]})
        tables[kind]["t"] = times(count, END if own or not timed else END / 2)
        tables[kind]["x"] = random.normal(size=count)
        nodes[kind] = {"id": "id", "features": {"x": "numeric"}, "embedding": pick(True, False)}
        nodes[kind] |= {"time": "t"} if kind in born else {}
    shapes = {
        "main": ("user", LISTINGS[seed % 4], 150),
        "peer": (pick("item", "user"), pick(*LISTINGS[1:]), 30),
        "side": ("user", "two types", 40),
    }
    for name, (src, listing, count) in shapes.items():
        dst = "item" if listing == "two types" else src
        keys = {"src": {"type": src, "column": "s"}, "dst": {"type": dst, "column": "d"}}
        keys |= {"dangling": "add", "weight": "w"} | (
            {"time": "t"} if name in timed else {"static": True}
        )
        keys |= {"features": {"f": "numeric"}} if pick(True, False) else {}
        keys |= {"relation": "kind"} if task != "link_forecast" and pick(True, False, False) else {}
        table = pd.DataFrame({"s": ids(src, count), "d": ids(dst, count), "t": times(count)})
        table["kind"] = random.choice(["a", "b"], count)
        if listing in ("one way", "both ways"):
            keys["symmetric"] = True
            mirrors = table.rename(columns={"s": "d", "d": "s"})
            table = pd.concat([table, mirrors]) if listing == "both ways" else table
        if pick(True, False):  # Repeats, at the same time and at another.
            table = pd.concat([table, table[:20], table[10:30].assign(t=times(20))])
        tables[name] = table.assign(f=random.normal(size=len(table)), w=1 + times(len(table)))
        edges[name] = keys
    labels = pd.DataFrame({"id": random.choice(tables["user"].id, 60), "t": times(60)})
    tables["labels"] = pd.concat([labels, labels[:8]])
    world = World(task, tables, nodes, edges, {})
    world = world.changed(lambda _, table: table.assign(y=np.arange(len(table), dtype=float)))
    return replace(world, predict=_question(world, seed, pick, random))


def _question(world, seed, pick, random):
    """The spec's `predict`. This also gives the tables their `fold`."""
    task, dates = world.task, {"by": "time", "valid": VALID_AT, "test": TEST_AT}
    label = {"column": "y", "type": "numeric"}
    if task == "forecast":
        forecast = {"of": "main", "aggregate": "count"}
        return {"node": "user", "forecast": forecast, "horizon": HORIZON, "split": dates}
    if task == "link_forecast":
        return {"edge": "main", "horizon": HORIZON, "repeats": pick(True, False), "split": dates}
    if task in ("node", "labels"):
        table = world.tables["user" if task == "node" else "labels"]
        table["fold"] = _folds(table.t.rank(pct=True), 0.6, 0.8)
        keys = {"id": "id", "time": "t", "horizon": 0} if task == "labels" else {}
        return {"node": "user", "split": pick("random", "fold", {"by": "time"})} | label | keys
    timed, split = PROTOCOLS[seed % 5]
    chosen = ["main", "side", "peer"][: 1 + seed % 3 * (task == "link")]
    chosen = [name for name in sorted(chosen) if timed or "time" not in world.edges[name]]
    latest = max(world.when(name).max() for name in chosen)
    lead = pick(0, 3)  # With a lead, some sources are held out earlier than others.
    for name in chosen:
        table = world.tables[name]
        place = world.when(name) + lead * (table.s.str[-1].astype(int) % 2) - latest
        untimed = _folds(random.random(len(table)), 0.7, 0.85)
        table["fold"] = _folds(place, -5, -1) if timed else untimed
    label |= {} if timed else {"static": True}
    return {"edge": chosen, "split": split} | (label if task == "edge_label" else {})


def _folds(values, valid, test):
    return np.select([values >= test, values >= valid], ["test", "valid"], "train")
