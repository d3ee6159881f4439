"""Random shops with day and clock times, late columns and static tables, and a plain account of
when each of their cells is known."""

import numpy as np
import pandas as pd

import heddle

START, DAY = pd.Timestamp("2024-01-01"), pd.Timedelta(days=1)
SPLIT = {"by": "time", "valid": "2024-02-02", "test": "2024-02-10"}
ANY_VISIT = {"of": "visits", "aggregate": "any"}
QUESTIONS = {
    "forecast": {"node": "customer", "forecast": ANY_VISIT, "horizon": "4d"},
    "timed labels": {"node": "customer", "id": "id", "time": "at", "column": "y", "horizon": "2d"},
    "node event": {"node": "order", "column": "y"},
    "edge event": {"edge": "visits", "column": "y"},
    "links": {"edge": "visits"},
    "link forecast": {"edge": "visits", "horizon": "4d", "repeats": True},
    "range forecast": {
        "node": "customer", "horizon": "3d", "gap": "1d", "quantiles": [0.1, 0.9],
        "forecast": {"of": "visits", "aggregate": "sum", "column": "size"},
        "for": {"is_large": True}, "weight": "size",
    },
    "path forecast": {
        "node": "customer", "horizon": "4d",
        "forecast": {"of": ["visits", "made_by"], "aggregate": "count_distinct", "column": "brand"},
    },
    "computed edge event": {"edge": "visits", "column": "outcome", "weight": "size"},
}  # fmt: skip
COMPUTING = ("range forecast", "path forecast", "computed edge event")
# Nothing says that `mixed` is as late as `late`, or that the feature `y` is as late as the label.
COMPUTE = {
    "size": "1 + abs(x)",
    "is_large": "size > 1.2",
    "mixed": "x + ascii(late)",
    "outcome": "y > 0",
}
TIMED = ("customer", "order", "visits", "reviews")
KEYS = {"customer": 30, "product": 12}


class Shop:
    """Each timed table has its time in `at`, an ordinary column `x`, and a late one, `late`."""

    def __init__(self, question, seed):
        self.question, self.random = question, np.random.default_rng([seed, len(question)])
        random = self.random
        self.events = ("order" if "node" in question else "visits") if "event" in question else None
        self.by_day = {name: random.random() < 0.5 for name in (*TIMED, "labels", "done")}
        self.known = {name: random.choice(["after", "36h", "done"]) for name in (*TIMED, "y")}
        self.tables = {name: self._rows(name, 260) for name in (*TIMED[1:], "labels")}
        self.tables["customer"] = self._rows("customer", KEYS["customer"], -9, -1)
        self.tables["labels"]["id"] = self.tables["labels"].customer
        self.tables["labels"] = self.tables["labels"].drop_duplicates(["id", "at"])
        self.tables["product"] = pd.DataFrame({"id": range(12), "x": random.normal(size=12)})

    def _times(self, name, days):
        seconds = 0 if self.by_day[name] else self.random.integers(1, 86_399, len(days))
        return START + pd.to_timedelta(days * 86_400 + seconds, "s")

    def _rows(self, name, count, first=0, last=56):
        days = self.random.integers(first, last, count)
        rows = {"id": range(count), "at": self._times(name, days)}
        rows["done"] = self._times("done", days + self.random.integers(1, 5, count))
        return pd.DataFrame(rows | self._cells(count))

    def _cells(self, count):
        random = self.random
        keys = {key: random.integers(size, size=count) for key, size in KEYS.items()}
        kinds = random.choice(list("abc"), count)
        return keys | {
            "x": random.normal(size=count),
            "late": kinds,
            "y": random.integers(2, size=count),
        }

    def graph(self, tables=None):
        tables = tables or self.tables

        def entry(name):
            late = {"type": "category", "known": self.known[name]}
            features = {"x": "numeric", "late": late}
            if self.question not in COMPUTING:
                return {"file": tables[name], "time": "at", "features": features}
            features |= {"mixed": "numeric"} | ({"y": "numeric"} if name == self.events else {})
            return {"file": tables[name], "time": "at", "features": features, "compute": COMPUTE}

        def ends(src, dst, src_column=None):
            src = {"type": src, "column": src_column or src}
            return {"src": src, "dst": {"type": dst, "column": dst}}

        nodes = {name: entry(name) | {"id": "id"} for name in TIMED[:2]}
        nodes["product"] = {"file": tables["product"], "id": "id", "features": {"x": "numeric"}}
        edges = {name: entry(name) | ends("customer", "product") for name in TIMED[2:]}
        edges |= {f"of_{key}": {"file": tables["order"]} | ends("order", key, "id") for key in KEYS}
        brands = pd.DataFrame({"product": range(12), "brand": np.arange(12) % 3})
        edges["made_by"] = {"file": brands, "static": True} | ends("product", "brand")
        predict = QUESTIONS[self.question] | {"split": SPLIT}
        if self.question == "timed labels":
            predict["file"] = tables["labels"]
        if "event" in self.question:
            predict["known"] = self.known["y"]
        return heddle.load_graph({"nodes": nodes, "edges": edges, "predict": predict})

    def _end(self, name, times):
        sees_its_day = "forecast" in self.question and self.by_day["visits"]
        return times + pd.Timedelta(seconds=86_399 * (self.by_day[name] and not sees_its_day))

    def row_known(self, name):
        return self._end(name, self.tables[name]["at"])

    def cell_known(self, name, column):
        rows, known = self.row_known(name), self.known[name if column == "late" else column]
        after = rows + pd.Timedelta(milliseconds=1)
        done = self._end("done", self.tables[name]["done"])
        return {"after": after, "36h": rows + 1.5 * DAY, "done": np.maximum(done, after)}[known]

    def changed_after(self, now, asked=()):
        """The tables, with every cell changed that is not known at `now`. The rows `asked` of the
        events' table are examples, which see their own keys and at-once columns."""
        events = self.events
        tables = {name: table.copy() for name, table in self.tables.items()}
        for name in TIMED:
            table, other = tables[name], pd.DataFrame(self._cells(len(tables[name])))
            other["x"] *= 1000
            other["late"] = other["late"].replace("a", "new")
            future = (self.row_known(name) > now) & ~(table.id.isin(asked) & (name == events))
            table.loc[future, [*KEYS, "x"]] = other[future]
            for column in ("late", "y") if name == events else ("late",):
                table[column] = table[column].mask(
                    self.cell_known(name, column) > now, other[column]
                )
            table.loc[self._end("done", table["done"]) > now, "done"] += DAY
            if name in ("visits", "reviews"):
                gone = (
                    future
                    & (self.random.random(len(table)) < 0.2)
                    & (table["at"] < START + 52 * DAY)
                )
                tables[name] = table[~gone]
        labels = tables["labels"]
        labels.loc[labels["at"] + 2 * DAY > now, "y"] ^= 1
        return tables
