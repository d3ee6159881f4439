"""A label that follows from one thing in the graph, among many that mean nothing."""

import re

import numpy as np
import pandas as pd
import pytest

import heddle
from tests.tables import train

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
        map(str, np.flatnonzero(is_bad)),
        lambda r: bool(re.match("(mean|sum of) amount in ", r["column"] or "")),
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


def posts(random, cause, timed):
    """Every post has one author. It is spam mostly because of one column of that author."""
    count = 1500
    users, made = with_noise("user", count, random), with_noise("post", count, random)
    author, frame, is_bad = random.permutation(count), made["file"], random.random(count) < 0.2
    at = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(10**7, size=count), "s")
    age = pd.to_timedelta(np.where(is_bad, 1, random.integers(10**6, 10**8, count)), "s")
    kind, cells = {
        "reports": ("numeric", random.poisson(np.where(is_bad, 12, 2))),
        "plan": ("category", np.where(is_bad, "trial", random.choice(["free", "paid"], count))),
        "joined": ("date", at - age),
    }[cause]
    users["features"][cause], users["file"][cause] = kind, np.asarray(cells)[author.argsort()]
    frame["user"], frame["at"] = users["file"].user.to_numpy()[author], at
    frame["spam"] = random.random(count) < np.where(is_bad, 0.9, 0.03)
    return {
        "nodes": {"user": users, "post": made | ({"time": "at"} if timed else {})},
        "edges": {"post_user": edges(frame, "post", "user", **{"time": "at"} if timed else {})},
        "predict": {"node": "post", "column": "spam"},
    }, frame[is_bad].nlargest(CASES, "at")


@pytest.mark.parametrize(
    ("cause", "timed"), [("reports", False), ("plan", False), ("reports", True), ("joined", True)]
)
def test_the_column_of_a_neighbour_that_every_example_has_comes_first(tmp_path, cause, timed):
    spec, cases = posts(np.random.default_rng(4), cause, timed)
    settings = {"model.hidden_channels": 16, "sampler.batch_size": 128}
    settings |= {"recipe": "event"} if timed else {}
    run = train(heddle.load_graph(spec), tmp_path, 8, **settings)
    reasons = run.explain(list(cases.post)).to_pandas()
    first = reasons.groupby("id", sort=False).head(1).reset_index()
    is_right = (first.column == cause) & (first.src == cases.user.to_numpy()) & (first.effect > 0)
    assert is_right.mean() >= 0.9
    assert cause != "joined" or set(first.note[is_right]) == {"1 second earlier"}
    edge_notes = reasons.query("kind == 'edge'").note
    assert (edge_notes == "against a typical user").all()
    largest = reasons.effect.abs().groupby(reasons.id).transform("max")
    assert (reasons.effect.abs() > 0.01 * largest).all()


def test_a_neighbour_that_matters_for_being_itself_shows_as_its_edge(tmp_path):
    random = np.random.default_rng(5)
    made = with_noise("post", 1000, random)
    frame = made["file"].assign(user=random.integers(20, size=1000))
    made["file"] = frame = frame.assign(spam=frame.user < 4)
    spec = {"nodes": {"post": made}, "edges": {"post_user": edges(frame, "post", "user")}}
    spec["predict"] = {"node": "post", "column": "spam"}
    settings = {"model.num_layers": 1, "model.hidden_channels": 16, "sampler.batch_size": 128}
    run = train(heddle.load_graph(spec), tmp_path, 8, **settings)
    first = run.explain(list(frame.post[frame.spam][:10]), top=1).to_pandas()
    assert set(first.note) == {"against a typical user"} and (first.effect > 0).all()


def test_the_word_that_matters_is_named(tmp_path):
    random = np.random.default_rng(6)
    spec, _ = posts(random, "reports", False)
    frame, spec["nodes"]["post"]["features"]["body"] = spec["nodes"]["post"]["file"], "text"
    frame["spam"], words = random.random(len(frame)) < 0.3, [f"w{n}" for n in range(40)]
    frame["body"] = [
        " ".join([*random.choice(words, 8), "Casino!" * is_spam]) for is_spam in frame.spam
    ]
    settings = {"model.hidden_channels": 16, "sampler.batch_size": 128}
    run = train(heddle.load_graph(spec), tmp_path, 8, **settings)
    first = run.explain(list(frame.post[frame.spam][:10]), top=1).to_pandas()
    assert set(first.column) == {"body"} and set(first.words) == {"casino"}
