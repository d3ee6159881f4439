"""History, block sums and ages against brute force."""

import numpy as np
import pandas as pd
import pytest
import torch

import heddle
from heddle.dataset.load import load_dataset
from heddle.dataset.readers.registry import DataSettings
from heddle.features.events import Events, Windows
from heddle.features.history import History, HistoryLayout
from heddle.features.joins import Joins
from heddle.ingest.read_options import ReadOptions
from heddle.ops import cpu, reference
from heddle.ops.cpu.ranges import EventColumns, block_sums


def brute_force(times, columns, now, unit):
    """The statistics of one group by name, from its events in order."""
    seen = times <= now
    times, columns = times[seen], {name: cells[seen] for name, cells in columns.items()}
    windows = {"": np.ones(len(times), bool)} | {
        f" in the last {size:g} horizon{'s' if size != 1 else ''}": times > now - size * unit
        for size in (0.25, 1, 3, 12)
    }
    found = {}
    for when, inside in windows.items():
        found[f"count{when}"] = inside.sum()
        found[f"distinct times{when}"] = len(set(times[inside]))
        found |= {f"{name}, sum{when}": np.nansum(cells[inside]) for name, cells in columns.items()}
    for which, at in (("first", 0), ("last", -1)):
        found[f"time since the {which}"] = (now - times[at]) / unit if len(times) else np.nan
    latest = {"latest": 1, "mean": len(times)} | {f"mean of the last {n}": n for n in (3, 10, 30)}
    for which, count in latest.items():
        found |= {
            f"{name}, {which}": pd.Series(own[-count:]).mean() for name, own in columns.items()
        }
    return found


@pytest.mark.parametrize("seed", range(8))
def test_statistics_equal_brute_force(seed):
    random = np.random.default_rng(seed)
    sizes = random.permutation([0, 0, 1, 15, 16, 17, 300, random.integers(5000)])
    ptr, count = np.append(0, sizes.cumsum()), sizes.sum()
    times = np.concatenate([np.sort(random.integers(200, size=n)) for n in sizes]).astype(float)
    own = random.normal(size=(count, 2)).astype(np.float32)
    own[random.random(own.shape) < 0.3] = np.nan
    rows, others = random.permutation(count), random.integers(5, size=count)
    shared = random.normal(size=(5, 1)).astype(np.float32)
    events = Events(ptr, times, EventColumns(own, rows, shared, others), 8, Windows())
    groups, now = random.integers(len(sizes), size=30), random.integers(-5, 260, 30).astype(float)
    columns, cells = Windows().columns("abc"), np.hstack([own[rows], shared[others]]).astype(float)
    names = [column.name for column in columns]
    assert [c.centred for c in columns] == ["mean" in name or "latest" in name for name in names]
    for group, moment, found in zip(groups, now, events(groups, now), strict=True):
        span = slice(*ptr[group : group + 2])
        expected = brute_force(times[span], dict(zip("abc", cells[span].T, strict=True)), moment, 8)
        assert sorted(expected) == sorted(names)
        np.testing.assert_allclose(found, [expected[name] for name in names], rtol=1e-5, atol=1e-6)
    assert (events.have_begun(groups, now) == (events(groups, now)[:, 0] > 0)).all()


@pytest.mark.parametrize("seed", range(3))
def test_a_graphs_history_equals_brute_force_on_its_tables(seed):
    random = np.random.default_rng(seed)
    items = pd.DataFrame({"id": range(9), "price": random.random(9).round(2)})
    columns = {"user": random.integers(6, size=400), "item": random.integers(9, size=400)}
    sales = pd.DataFrame(
        columns | {"t": random.permutation(400), "n": random.integers(9, size=400)}
    )
    ends = {"src": {"type": "user", "column": "user"}, "dst": {"type": "item", "column": "item"}}
    spec = {
        "nodes": {"item": {"file": items, "id": "id", "features": {"price": "numeric"}}},
        "edges": {"buys": {"file": sales, "time": "t", "features": {"n": "numeric"}} | ends},
    }
    dataset = load_dataset(heddle.load_graph(spec), DataSettings(), ReadOptions(history=True))
    layout, users = (
        HistoryLayout.fit(Joins(dataset, 20, windows=Windows()), ["user"]),
        random.integers(6, size=20),
    )
    now = random.integers(420, size=20).astype(float)
    seeds = torch.from_numpy(users) + dataset.graph.start_of("user")
    found = History.open(dataset, layout)(seeds, torch.from_numpy(now))
    assert found.by_type[0].shape == (0, 0) and found.rows.tolist() == list(range(20))
    for user, moment, row in zip(users, now, found.by_type[1], strict=True):
        own = sales[sales.user == user].sort_values("t")
        cells = {"n": own.n.to_numpy(float), "item.price": items.price[own.item].to_numpy()}
        expected = brute_force(own.t.to_numpy(), cells, moment, 20)
        wanted = [expected[column.name] for column in layout.columns[1]]
        np.testing.assert_allclose(row, wanted, rtol=1e-5)


def test_a_huge_value_costs_the_ranges_beside_it_no_precision():
    values, rows = np.ones((100_000, 1), np.float32), np.arange(100_000)
    values[[3, 99_999]] = 1e30
    columns = EventColumns(values, rows, values[:, :0].copy(), rows)
    events = Events(np.array([0, 4, 100_000]), rows.astype(float), columns, 1000, Windows())
    row = events(np.array([1]), np.array([99_998.0]))[0]
    found = {column.name: value for column, value in zip(Windows().columns("a"), row, strict=True)}
    assert (found["a, sum"], found["a, sum in the last 1 horizon"]) == (99_995, 1000)
    assert block_sums(columns).sums.nbytes < values.nbytes / 3


@pytest.mark.parametrize("columns", [1, 3])
def test_ages_match_their_reference_and_their_formula(columns):
    lengths = torch.randint(5, (3000,))
    ptr = torch.cat([lengths[:1] * 0, lengths.cumsum(0)])
    times = 1e9 + 100 * torch.randn(int(ptr[-1]), columns, dtype=torch.float64)
    times[::7], times[::11] = torch.nan, -torch.inf
    now, scales = (
        1e9 + 100 * torch.randn(3000, dtype=torch.float64),
        torch.tensor([1.0, 30]).double(),
    )
    found = cpu.age_sums(times, ptr, now, scales)
    torch.testing.assert_close(found, reference.age_sums(times, ptr, now, scales))
    one = torch.tensor([[70.0], [130], [torch.nan]]).double(), torch.tensor([0, 1, 3])
    ages = cpu.age_sums(*one, torch.tensor([100.0, 100]).double(), scales)
    torch.testing.assert_close(ages, torch.tensor([[30 / 31, 0.5], [-30 / 31, -0.5]]))
