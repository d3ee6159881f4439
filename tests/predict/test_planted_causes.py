"""A label that follows from one thing in the graph, among many that mean nothing."""

import numpy as np
import pandas as pd
import pytest

import heddle

ACCOUNTS, CASES = 2000, 30
pytestmark = pytest.mark.slow


def edges(frame, src, dst, **keys):
    ends = {"src": {"type": src, "column": src}, "dst": {"type": dst, "column": dst}}
    return {"file": frame, **ends, **keys}


def with_noise(name, count, random):
    columns = {"size": random.normal(size=count), "colour": random.choice(list("rgb"), count)}
    frame = pd.DataFrame({name: [f"{name}{n}" for n in range(count)], **columns})
    return {"file": frame, "id": name, "features": {"size": "numeric", "colour": "category"}}


def world(random):
    """Each account has six devices, and each device three of 60 places."""
    nodes = {
        name: with_noise(name, count, random)
        for name, count in (("account", ACCOUNTS), ("device", 6 * ACCOUNTS), ("place", 60))
    }
    accounts, devices, places = (own["file"][name].to_numpy() for name, own in nodes.items())
    uses = pd.DataFrame({"account": accounts.repeat(6), "device": devices})
    seen = pd.DataFrame(
        {"device": devices.repeat(3), "place": random.choice(places, 3 * len(devices))}
    )
    tables = {"uses": edges(uses, "account", "device"), "seen": edges(seen, "device", "place")}
    is_bad = nodes["account"]["file"]["bad"] = random.random(ACCOUNTS) < 0.4
    culprits = uses.iloc[6 * np.flatnonzero(is_bad) + random.integers(6, size=is_bad.sum())]
    return {
        "nodes": nodes,
        "edges": tables,
        "predict": {"node": "account", "column": "bad"},
    }, culprits


def share_found(spec, folder, causes, epochs, at=None, **settings):
    """`causes` has, for some ids, a test of a reason. The cases are not chosen by their score."""
    settings |= {"trainer": {"epochs": epochs, "lr": 0.01}, "model.hidden_channels": 16}
    settings |= {"model.dropout": 0.1, "sampler.batch_size": 128, "report.enabled": False}
    run = heddle.train(heddle.load_graph(spec), run_dir=str(folder), tracking="none", **settings)
    ids = list(causes)[:CASES]
    reasons = run.explain(ids, at=at, top=3).to_pylist()
    return len({r["id"] for r in reasons if r["effect"] > 0 and causes[r["id"]](r)}) / CASES


def has(**cells):
    return lambda reason: cells.items() <= reason.items()


def test_an_edge_two_hops_away(tmp_path):
    spec, culprits = world(random := np.random.default_rng(0))
    reports = culprits.assign(
        place=random.choice(spec["nodes"]["place"]["file"].place, len(culprits))
    )
    spec["edges"]["stolen"] = edges(reports, "device", "place")
    causes = {
        row.account: has(kind="edge", src=row.device, relation="stolen", dst=row.place)
        for row in reports.itertuples()
    }
    assert share_found(spec, tmp_path, causes, 5) >= 0.9


def test_a_neighbours_column(tmp_path):
    spec, culprits = world(random := np.random.default_rng(1))
    devices = spec["nodes"]["device"]
    frame, devices["features"]["alerts"] = devices["file"], "numeric"
    frame["alerts"] = np.where(
        frame.device.isin(culprits.device), 40, random.integers(3, size=len(frame))
    )
    causes = {
        row.account: has(kind="feature", src=row.device, column="alerts", value="40")
        for row in culprits.itertuples()
    }
    assert share_found(spec, tmp_path, causes, 5) >= 0.9


def test_a_history_column(tmp_path):
    """The label is the mean amount of some 40 payments, of which messages see only the last few."""
    random, count = np.random.default_rng(2), 40 * ACCOUNTS
    is_bad, account = random.random(ACCOUNTS) < 0.4, random.integers(ACCOUNTS, size=count)
    paid = pd.DataFrame({"account": account, "shop": random.integers(30, size=count)})
    paid["amount"] = random.normal(50 + 20 * is_bad[account], 20)
    paid["tip"], paid["day"] = random.normal(size=count), random.integers(100, size=count)
    labels = pd.DataFrame({"account": np.arange(ACCOUNTS), "day": 100, "bad": is_bad})
    labels["split"] = random.choice(["train", "valid", "test"], ACCOUNTS, p=[0.8, 0.1, 0.1])
    features = {"amount": "numeric", "tip": "numeric"}
    spec = {
        "edges": {"paid": edges(paid, "account", "shop", time="day", features=features)},
        "predict": {"node": "account", "file": labels, "id": "account", "time": "day"}
        | {"column": "bad", "horizon": 10, "split": "split"},
    }
    causes = dict.fromkeys(
        map(str, np.flatnonzero(is_bad)), lambda r: (r["column"] or "").startswith("amount, ")
    )
    assert share_found(spec, tmp_path, causes, 5, at=100) >= 0.9


def test_one_edge_among_a_hubs_hundreds(tmp_path):
    random, count, each = np.random.default_rng(3), 150, 300
    accounts = with_noise("account", count, random)
    is_bad = accounts["file"]["bad"] = np.arange(count) % 2 == 0
    shops = with_noise("shop", 1000, random)
    shops["file"]["risk"], shops["features"]["risk"] = 1.0 * (np.arange(1000) % 50 == 0), "numeric"
    visited = 50 * random.integers(20, size=(count, each)) + random.integers(1, 50, (count, each))
    visited[is_bad, 0] -= visited[is_bad, 0] % 50
    visits = pd.DataFrame({"account": accounts["file"].account.repeat(each).to_numpy()})
    visits["shop"] = shops["file"].shop.to_numpy()[visited.ravel()]
    spec = {
        "nodes": {"account": accounts, "shop": shops},
        "edges": {"visited": edges(visits, "account", "shop")},
        "predict": {"node": "account", "column": "bad"},
    }
    causes = {
        f"account{n}": has(kind="edge", dst=f"shop{visited[n, 0]}") for n in range(0, count, 2)
    }
    settings = {"model.aggr": "max", "model.num_layers": 1, "sampler.fanouts": -1}
    assert share_found(spec, tmp_path, causes, 40, **settings) >= 0.9
