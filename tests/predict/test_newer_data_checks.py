"""Newer data that would make an answer wrong is refused, and ordinary change passes."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml

import heddle
from heddle.engine import migrate
from heddle.engine.checkpoint import BEST, read_tensors, write_tensors
from heddle.runtime.errors import HeddleError
from tests.serving import serving

START, DAY = pd.Timestamp("2024-01-01"), pd.Timedelta(days=1)
ENDS = {"src": {"type": "user", "column": "user"}, "dst": {"type": "item", "column": "item"}}
QUICK = {"trainer.max_steps": 1, "model.hidden_channels": 8, "report.enabled": False}


def events(first, last, a_day=8, seed=0):
    random = np.random.default_rng(seed)
    day = np.arange(first, last).repeat(a_day)
    return pd.DataFrame(
        {"user": random.integers(60, size=len(day)), "item": random.integers(20, size=len(day))}
        | {"day": START + DAY * day, "paid": random.lognormal(3, 1, len(day)).round(2)}
        | {"shop": random.choice(list("abc"), len(day))}
    )


ORDERS, VIEWS = events(0, 240), events(0, 240, seed=1)  # To 2024-08-27.


def spec_of(orders, views):
    features = {"paid": "numeric", "shop": "category"}
    edges = {"orders": {"file": orders, "time": "day", "features": features} | ENDS}
    edges |= {} if views is None else {"views": {"file": views, "time": "day"} | ENDS}
    forecast = {"of": "orders", "aggregate": "count", "above": 3}
    return {"edges": edges, "predict": {"node": "user", "forecast": forecast, "horizon": "30d"}}


def shop(orders=ORDERS, views=VIEWS):
    return heddle.load_graph(spec_of(orders, views))


def grown(days, **changes):
    new = events(240, 240 + days, seed=2)
    return shop(pd.concat([ORDERS, new.assign(**changes)]), pd.concat([VIEWS, new]))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    ORDERS.to_csv(folder / "orders.csv")
    VIEWS.to_csv(folder / "views.csv")
    (folder / "graph.yaml").write_text(yaml.safe_dump(spec_of("orders.csv", "views.csv")))
    places = {"data": "tables", "data.path": folder / "graph.yaml", "run_dir": folder / "run"}
    return heddle.train(tracking="none", **QUICK | places)


WRONG = {
    "last month": ("history", "edges.orders has 2", lambda: shop(ORDERS[-240:], VIEWS[-240:])),
    "half of the users": ("history", "and had 1,", lambda: shop(ORDERS[ORDERS.user < 30])),
    "no table": ("history", "edges.views has 0", lambda: shop(views=None)),
    "lagging": ("stale", "orders stops at 2024-08-27", lambda: shop(views=events(0, 300))),
    "pence": ("scale", "paid", lambda: shop(ORDERS.assign(paid=ORDERS.paid * 100))),
    "tenths": ("scale", "paid", lambda: shop(ORDERS.assign(paid=ORDERS.paid / 20))),
    "new rows in pence": ("scale", "later than", lambda: grown(10, paid=lambda f: f.paid * 100)),
    "other codes": ("scale", "unseen", lambda: shop(ORDERS.assign(shop=ORDERS.shop + "1"))),
    "emptied": ("scale", "empty", lambda: shop(ORDERS.assign(paid=np.nan))),
}


@pytest.mark.parametrize("case", WRONG)
def test_wrong_data_is_refused_until_it_is_accepted(run, tmp_path, case):
    name, message, make = WRONG[case]
    graph, refusal = make(), rf"{message}.*accept=\[{name}\]"
    with pytest.raises(HeddleError, match=refusal):
        run.predict(graph, ids=[1])
    assert len(run.predict(graph, ids=[1], accept=[name])) == 1
    if case in ("half of the users", "new rows in pence"):
        settings = {"init_from": run.run_dir, "run_dir": tmp_path / "new", "tracking": "none"}
        with pytest.raises(HeddleError, match=refusal):
            heddle.train(graph, **settings, **QUICK)
        assert heddle.train(graph, accept=[name], **settings, **QUICK).predict(ids=[1])


ORDINARY = {
    "growth": lambda: shop(*[pd.concat([old, events(240, 330, 80)]) for old in (ORDERS, VIEWS)]),
    "dearer": lambda: grown(30, paid=lambda f: f.paid * 3),
    "a holiday": lambda: shop(views=events(0, 254)),
    "some users forgotten": lambda: shop(ORDERS[ORDERS.user < 54]),
    "an older export": lambda: shop(ORDERS[:800], VIEWS[:800]),
}


@pytest.mark.parametrize("case", ORDINARY)
def test_ordinary_change_passes(run, case):
    assert len(run.predict(ORDINARY[case](), ids=[1])) == 1


def test_the_time_asked_decides(run):
    late = {"day": "2024-11-01", "user": 1, "item": 1}
    examples = pd.DataFrame({"id": [1, 2], "time": ["2024-05-01", late["day"]]})
    for asked in ({"at": late["day"]}, {"examples": examples}, {"rows": {"views": [late]}}):
        with pytest.raises(HeddleError, match="stops at 2024-08-27"):
            run.predict(**asked)
    assert run.predict(shop(views=events(0, 300)), at="2024-09-01")
    assert run.predict(shop(ORDERS[:800]), examples=examples[:1].assign(time="2024-04-01"))
    assert heddle.Run(run.run_dir, accept=["stale"]).predict(at=late["day"])
    assert run.predict(shop(views=None), accept="history")
    with pytest.raises(HeddleError, match="no check 'stail'"):
        run.predict(accept=["stail"])


@pytest.mark.parametrize("overlays", [True, False])
@pytest.mark.parametrize(("check", "kept"), [("stale", slice(1400)), ("history", slice(900, None))])
def test_rows_that_fill_a_gap_lift_its_refusal(run, monkeypatch, overlays, check, kept):
    monkeypatch.setattr("heddle.predict.predictor.Predictor._takes_overlays", overlays)
    short = heddle.Run(run.run_dir, shop(views=VIEWS[kept]))
    missing = VIEWS.drop(VIEWS.index[kept])[["user", "item", "day"]].astype(str).to_dict("records")
    for asked in ({}, {"at": "2024-08-20"}):
        found = short.predict(ids=[1], rows={"views": missing}, **asked).to_pandas()
        pd.testing.assert_frame_equal(found, run.predict(ids=[1], **asked).to_pandas(), atol=1e-5)
        for few in (missing[:8], missing[-8:], []):
            with pytest.raises(HeddleError, match=rf"edges.views.*accept=\[{check}\]"):
                short.predict(ids=[1], rows={"views": few}, **asked)


@pytest.mark.parametrize("cell", [lambda paid: paid * 100, lambda paid: paid / 100])
def test_a_changed_scale_is_refused_from_when_it_changes(run, cell):
    graph = shop(ORDERS.assign(paid=ORDERS.paid.mask(ORDERS.day > "2024-01-31", cell)))
    assert run.predict(graph, at="2024-01-31").equals(run.predict(at="2024-01-31"))
    for use in (lambda: run.predict(graph, at="2024-02-03"), lambda: run.evaluate(graph)):
        with pytest.raises(HeddleError, match=r"accept=\[scale\]"):
            use()


def test_a_missing_month_is_refused_until_a_horizon_has_followed_it(run):
    graph = shop(pd.concat([ORDERS, events(275, 330)]), events(0, 330))
    with pytest.raises(HeddleError, match=r"no rows between 2024-08-27 and 2024-10-02.*\[stale\]"):
        run.predict(graph, at="2024-10-10")
    assert run.predict(graph, at="2024-08-27") and run.predict(graph)


def test_a_season_that_training_saw_passes(tmp_path):
    orders = pd.concat([events(0, 100), events(200, 300)])
    run = heddle.train(shop(orders, None), run_dir=tmp_path, tracking="none", **QUICK)
    assert run.predict(at=START + 400 * DAY)
    with pytest.raises(HeddleError, match="stale"):
        run.predict(at=START + 600 * DAY)


def test_the_server_refuses_late_times_and_files_that_are_half_copied(run):
    tables = {run.run_dir.parent / "orders.csv": ORDERS, run.run_dir.parent / "views.csv": VIEWS}
    with serving(run.run_dir) as client:
        late = client.post("/predict", json={"ids": ["1"], "at": "2025-01-01"})
        assert (late.status_code, "stale" in late.text) == (422, True)
        for stop, status in ((900, 409), (None, 200)):
            for path, table in tables.items():
                table[:stop].to_csv(path)
            assert client.post("/reload", json={}).status_code == status


def test_a_released_run_is_checked_by_what_it_stored(run, tmp_path):
    stored = read_tensors(run.run_dir / BEST)
    meta = json.loads(stored["meta"])
    del meta["readings"]["activity"]
    exact = meta["readings"]["profiles"]["edges.orders"]["columns"]["paid"].pop("sizes")
    bare = meta | {"readings": meta["readings"] | {"profiles": {}}}
    bare = json.dumps(bare)
    migrate._add_activity(meta["readings"])
    sizes = meta["readings"]["profiles"]["edges.orders"]["columns"]["paid"]["sizes"]
    assert sizes["high"] == pytest.approx(exact["high"], rel=0.4)
    for text, cases in ((json.dumps(meta), ["half of the users", "pence"]), (bare, [])):
        write_tensors(tmp_path / BEST, stored | {"meta": text})
        old = heddle.Run(tmp_path)
        assert old.predict(ORDINARY["growth"](), ids=[1])
        for name, _, make in (WRONG[case] for case in (*cases, "last month", "lagging")):
            with pytest.raises(HeddleError, match=rf"accept=\[{name}\]"):
                old.predict(make())


def test_ids_and_rows_of_a_graph_without_times(tmp_path):
    def people(visits):
        users = pd.DataFrame({"id": range(60), "age": range(60), "kind": ["a", "b"] * 30})
        nodes = {"user": {"file": users, "id": "id", "features": {"age": "numeric"}}}
        predict = {"node": "user", "column": "kind"}
        edges = {"visits": {"file": visits} | ENDS}
        return heddle.load_graph({"nodes": nodes, "edges": edges, "predict": predict})

    visits = ORDERS[["user", "item"]]
    padded = visits.assign(item=visits["item"].map("{:03}".format))
    run = heddle.train(people(padded), run_dir=tmp_path / "run", tracking="none", **QUICK)
    refresh = {"init_from": run.run_dir, "run_dir": tmp_path / "new", "tracking": "none"}
    for use in (run.predict, run.evaluate, lambda graph: heddle.train(graph, **refresh)):
        with pytest.raises(HeddleError, match=r"0 of the 20 item ids.*'010'.*accept=\[ids\]"):
            use(people(visits))
    with pytest.raises(HeddleError, match=r"edges\.visits has 960 rows"):
        run.predict(people(padded[:960]))
    assert run.predict(people(padded[visits["item"] < 8]))
