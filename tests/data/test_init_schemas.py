"""Random schemas, written with random names, spellings and layouts, are proposed as they were made.

Where the values leave a choice open, the proposal may differ, but must then name the column.
"""

import re
import string

import numpy as np
import pandas as pd
import pytest

from tests.data.test_init import Proposal

THINGS = ["customer", "product", "clinic", "author", "vehicle"]
EVENTS = ["payment", "visit", "booking"]
DATES = ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d %b %Y", "%Y%m%d", "%Y-%m-%dT%H:%M:%S", "unix"]
START = pd.Timestamp("2022-01-01")


class Schema:
    """`keys` and `times` say what is true: the table that each key names, and each table's time."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.meaningful = self.random.random() < 0.4
        self.spell = self.pick([str, str.upper, str.title, lambda name: name.replace("_", " ")])
        self.tables, self.ids, self.days, self.keys, self.times = {}, {}, {}, {}, {}
        things = [self.thing(kind) for kind in self.random.permutation(THINGS)[: self.pick([2, 3])]]
        for at, kind in enumerate(self.random.permutation(EVENTS)[: len(things) - 1]):
            self.event(kind, things[at], things[at + 1])

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def name(self, meaning):
        nonsense = "".join(self.random.choice(list(string.ascii_lowercase), 7))
        return self.spell(meaning if self.meaningful else nonsense)

    def table(self, kind, size):
        draw = self.random
        features = {
            "price": draw.lognormal(3, 1, size).round(2),
            "quantity": draw.poisson(3, size) + 1,
            "age": draw.normal(45, 12, size).clip(18).astype(int),
            "colour": draw.choice(["red", "green", "blue"], size),
            "urgent": draw.choice(["TRUE", "FALSE"], size),
        }
        name = self.name(f"{kind}s")
        self.tables[name] = {self.name(k): v for k, v in features.items() if draw.random() < 0.5}
        return name

    def identify(self, table, kind, size):
        draw = self.random
        ids = self.pick([
            np.arange(size) + 1,
            np.arange(size) + draw.integers(10**4, 10**6),
            draw.choice(10**7, size, replace=False),
            np.array([f"{kind[:2]}-{at:04}" for at in range(size)]),
            np.array([draw.bytes(6).hex() + "x" for _ in range(size)]),
        ])  # fmt: skip
        column = self.name(self.pick(["id", f"{kind}_id"]))
        self.tables[table][column], self.ids[table] = ids, (kind, column, ids)

    def date(self, table, meaning, days):
        stamps, form = START + pd.to_timedelta(days, "D"), self.pick(DATES)
        column = self.name(meaning)
        unix = (stamps - pd.Timestamp(0)) // pd.Timedelta("1s")
        self.tables[table][column] = unix if form == "unix" else stamps.strftime(form)
        return column

    def refer(self, table, target, size):
        kind, _, ids = self.ids[target]
        weights = self.random.lognormal(0, 1, len(ids))
        rows, column = (
            self.random.choice(len(ids), size, p=weights / weights.sum()),
            self.name(f"{kind}_id"),
        )
        self.tables[table][column], self.keys[table, column] = ids[rows], target
        return rows

    def thing(self, kind):
        size = self.random.integers(30, 200)
        table = self.table(kind, size)
        self.identify(table, kind, size)
        self.tables[table][self.name("weight")] = self.random.random(size).round(3)
        self.days[table] = np.zeros(size, int)
        if self.random.random() < 0.4:
            self.days[table] = self.random.integers(0, 200, size)
            self.times[table] = self.date(table, "created_at", self.days[table])
        return table

    def event(self, kind, first, second):
        size = self.random.integers(300, 600)
        table, has_lines = self.table(kind, size), self.random.random() < 0.4
        targets = [first] if has_lines else [first, second]
        earliest = np.max([self.days[t][self.refer(table, t, size)] for t in targets], axis=0)
        days = self.random.integers(earliest + 200 * has_lines, 600)
        self.times[table] = self.date(table, "date", days)
        if self.random.random() < 0.3:
            self.date(table, "closed_at", days + self.random.integers(1, 9, size))
        if has_lines or self.random.random() < 0.5:
            self.identify(table, kind, size)
        if has_lines:
            lines = self.table(f"{kind}_line", 2 * size)
            for target in (table, second):
                self.refer(lines, target, 2 * size)
            self.times[lines] = table

    def write(self, folder):
        for name, columns in self.tables.items():
            frame = pd.DataFrame(columns)[self.random.permutation(list(columns))]
            frame = frame.sample(frac=1, random_state=0) if self.random.random() < 0.5 else frame
            layout = self.pick(["csv", "tsv", "european", "counted", "parquet", "jsonl"])
            if layout == "parquet":
                frame.to_parquet(folder / f"{name}.parquet", index=False)
            elif layout == "jsonl":
                frame.to_json(folder / f"{name}.jsonl", orient="records", lines=True)
            else:
                marks = {
                    "tsv": {"sep": "\t"},
                    "european": {"sep": ";", "decimal": ",", "lineterminator": "\r\n"},
                }
                frame = frame.reset_index(drop=True)
                frame.to_csv(
                    folder / f"{name}.csv", index=layout == "counted", **marks.get(layout, {})
                )


def differences(schema, found):
    """Each (table, column) on which the proposal and the schema disagree."""

    def table_of(entry):
        return entry["file"].rpartition(".")[0]

    tables = {name: table_of(node) for name, node in found.nodes.items()}
    ids = {(table_of(node), node["id"]) for node in found.nodes.values()}
    keys = {
        (table_of(edge), end["column"]): tables.get(end["type"]) if "to" not in end else None
        for edge in found.edges.values()
        for end in (edge["src"], edge["dst"])
        if (table_of(edge), end["column"]) not in ids
    }
    times = {
        table_of(entry): tables[time["from"]] if isinstance(time, dict) else time
        for entry in (*found.nodes.values(), *found.edges.values())
        if (time := entry.get("time"))
    }
    wrong = {place for place, _ in keys.items() ^ schema.keys.items()}
    wrong |= {(table, time) for table, time in times.items() ^ schema.times.items()}
    return wrong


def check(seed, folder):
    """Whether the proposal is exact. If it is not, a doubt must name a column that differs."""
    schema = Schema(seed)
    folder.mkdir()
    schema.write(folder)
    found = Proposal(folder)
    wrong = differences(schema, found)
    doubted = set(re.findall(r"- ([^.,:]+)\.\w+, column '([^']+)'", found.said))
    assert not wrong or wrong & doubted, f"seed {seed}: {wrong}\n{schema.keys}\n{found.text}"
    assert not (wrong and schema.meaningful), f"seed {seed}: {wrong}\n{found.text}"
    return not wrong


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 15), marks=pytest.mark.slow)])
def test_a_random_schema_is_found_or_the_doubt_is_named(seeds, tmp_path):
    exact = [check(seed, tmp_path / str(seed)) for seed in seeds]
    assert np.mean(exact) > 0.6
