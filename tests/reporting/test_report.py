"""The report, in a real browser."""

import math
import re
import shlex
import shutil
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from sklearn.metrics import roc_auc_score

import heddle
from heddle.config import compose
from heddle.overrides import as_command
from tests import tables
from tests.helpers import settings_from, unavailable
from tests.reporting.graphs import analysed, visits
from tests.shop import SPEC, shop_frames, write_shop

MARKUP = "<img src=x onerror=alert(1)>$^$&amp;"
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        unavailable("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


def opened(browser, run):
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((run.run_dir / "report.html").as_uri())
    assert len(requests) == 1 and page.locator("img, script").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return page


def rows_under(page, heading):
    title = f"//*[self::h2 or self::summary][starts-with(., '{heading}')]"
    rows = page.locator(f"xpath={title}/following::table[1]//tr").all()
    return [row.locator("td, th").all_text_contents() for row in rows]


def train(folder, frames=None, spec=SPEC, **settings):
    settings = {"tracking": "none", "trainer.epochs": 6, "sampler.batch_size": 128} | settings
    return heddle.train(write_shop(folder, frames, spec), run_dir=folder / "run", **settings)


def test_a_node_report(browser, tmp_path):
    frames, spec = shop_frames(), deepcopy(SPEC)
    frames["customers.csv"] = frames["customers.csv"].replace("sport", MARKUP)
    frames["customers.csv"][MARKUP] = frames["customers.csv"].pop("age")
    features = spec["nodes"]["customer"]["features"]
    features[MARKUP] = features.pop("age")
    spec["edges"][MARKUP] = spec["edges"].pop("bought")
    spec["edges"]["made_by"]["dst"]["type"] = "</svg><script>$^$"
    run = train(tmp_path, frames, spec, **{"report.mlp": True})
    page = opened(browser, run)
    accuracy = {row[0]: row[1] for row in rows_under(page, "Results on 30 test nodes")[1:]}
    assert accuracy.pop("The model") == f"{run.summary['test']['accuracy']:.3f}"
    assert accuracy["Majority"] == "0.333" and max(map(float, accuracy.values())) < 0.7
    assert {"Gradient boosting on own columns", "An MLP trained without the graph"} < set(accuracy)
    assert page.inner_text(".verdict").startswith("The model beats every baseline")
    columns = [row[:2] for row in rows_under(page, "Which columns")[1:]]
    assert len(columns) == 5 and [MARKUP, "customer"] in columns and ["tags", "product"] in columns
    first = rows_under(page, "Which relations")[1]
    assert first[:2] == [f"customer -{MARKUP}-> product", "1,200"] and float(first[2]) < -0.3
    assert MARKUP in [row[0] for row in rows_under(page, "By class")]
    assert [row[:2] for row in rows_under(page, "By degree")[1:]] == [["4\u20137", "30"]]
    assert "</svg><script>$^$" in page.locator("svg text").all_text_contents()
    assert page.inner_text("pre") == run.summary["command"]


def test_a_forecast_report(browser, tmp_path):
    run, _ = analysed(tmp_path, visits(), **{"trainer.epochs": 3})
    page = opened(browser, run)
    table = pd.read_parquet(run.run_dir / "predictions.parquet")
    test = table[table.split == "test"].assign(truth=lambda rows: rows.label == "1")
    dates = {
        name: [f"{rows.time.min():%F} to {rows.time.max():%F}", f"{len(rows):,}"]
        for name, rows in table.groupby("split")
    }
    assert {row[0]: row[1:3] for row in rows_under(page, "The split")[1:]} == dates
    assert [row[:3] for row in rows_under(page, "By date")[1:]] == [
        [f"{time:%F}", str(len(rows)), f"{roc_auc_score(rows.truth, rows.probability):.3f}"]
        for time, rows in test.groupby("time")
    ]
    for row, share in zip(rows_under(page, "Lift")[1:], (0.01, 0.05, 0.1), strict=True):
        top = test.nlargest(math.ceil(share * len(test)), "probability").truth
        assert row[1:4] == [
            str(len(top)),
            f"{top.mean():.3f}",
            f"{top.mean() / test.truth.mean():.2f}",
        ]
    threshold = page.inner_text(".threshold")
    assert f"{run.summary['threshold']:.3f}" in threshold
    assert f"flags {(test.prediction == '1').mean():.1%}" in threshold
    drawn = {
        "predicted probability",
        "precision",
        "recall",
        "strongest baseline",
        f"{test.time.min():%F}",
    }
    assert drawn <= set(page.locator("svg text").all_text_contents())
    assert page.locator("svg #threshold").count() == 1 and not page.locator(".weakness").count()


def uneven_events(count=3000):
    """The label follows from `size`, but for one kind of row and in the last days."""
    random = np.random.default_rng(0)
    rows = tables.noise(count, 50).assign(size=random.normal(size=count))
    rows["at"] = pd.Timestamp("2024-01-01 00:00:07") + pd.to_timedelta(rows.t * 9001, "s")
    rows["kind"] = np.where(random.random(count) < 0.25, MARKUP, "question")
    is_blind = (rows.kind == MARKUP) | (rows.t >= 0.97 * count)
    rows["y"] = np.where(is_blind, random.normal(size=count), rows["size"]) > 0.5
    split = {"by": "time", "valid": "2024-06-15", "test": "2024-07-25"}
    return {
        "edges": {"e": tables.table(rows, time="at", features={"size": "numeric"})},
        "predict": {"edge": "e", "column": "y", "split": split},
    }


@pytest.mark.slow
def test_the_headline_names_a_weak_segment_and_a_weak_period(browser, tmp_path):
    settings = {"report.by": ["kind"], "trainer.backtest": 1, "task.threshold.recall": 0.5}
    run, _ = analysed(tmp_path, uneven_events(), model="trees", **settings)
    page = opened(browser, run)
    weakness, weak = page.inner_text(".weakness"), run.summary["segments"]["kind"][MARKUP]
    assert f"where kind is \u201c{MARKUP}\u201d" in weakness
    assert re.search(r"from 2024-\d\d-\d\d to 2024-11-08", weakness)
    assert f"{weak['roc_auc']:.3f}" in page.inner_text(".verdict")
    assert [MARKUP, str(weak["count"]), f"{weak['roc_auc']:.3f}"] in [
        row[:3] for row in rows_under(page, "By kind")
    ]
    (origin,) = run.summary["backtest"]
    assert rows_under(page, "Backtest")[1][::2] == [
        origin["origin"],
        f"{origin['test']['roc_auc']:.3f}",
    ]
    assert "a recall of 50%" in page.inner_text(".threshold")
    assert not re.search(r"\d\d:\d\d", page.inner_text("body"))


def test_warnings_come_first_and_a_far_relation_is_out_of_reach(browser, tmp_path):
    frames = shop_frames()
    frames["orders.csv"] = frames["orders.csv"].head(400)
    run = train(tmp_path, frames, **{"model.num_layers": 1, "trainer.epochs": 1})
    page = opened(browser, run)
    *warnings, _ = page.locator(".warning, .verdict").all_text_contents()
    assert warnings == [f"Warning: {warning}" for warning in run.summary["warnings"]]
    assert "200 of the 300 labelled customer nodes have no edge" in warnings[-1]
    near, far = rows_under(page, "Which relations")[1:]
    assert near[0] == "customer -bought-> product" and math.isfinite(float(near[2]))
    assert far[:3] == ["product -made_by-> maker", "30", "out of reach"]


def test_a_link_report_with_bounded_ablations(browser, tmp_path):
    run = train(tmp_path, task="link_prediction", **{"report.max_ablations": 1})
    page, test = opened(browser, run), run.summary["test"]
    columns = {column[0]: column for column in zip(*rows_under(page, "All metrics"), strict=True)}
    for name in ("mrr", "recall@20"):
        _, model, low, high, popularity, _ = columns[name]
        assert [model, popularity] == [f"{test[key]:.3f}" for key in (name, f"popularity_{name}")]
        assert float(low) - 1e-3 <= test[name] <= float(high) + 1e-3
    assert "the popularity baseline" in page.inner_text(".verdict")
    assert [row[0] for row in rows_under(page, "Which")[1:]] == ["the 2 other relations together"]
    assert {row[0] for row in rows_under(page, "By relation")[1:]} == {"bought", "made_by"}


@pytest.mark.parametrize(
    ("predict", "settings", "baseline"),
    [
        (
            {"node": "customer", "column": "spend", "type": "numeric"},
            {"model": "mlp"},
            "Training mean",
        ),
        ({"node": "customer", "column": "segment", "type": "tags"}, {}, "Majority"),
        ({"edge": "bought", "column": "gift"}, {}, "Majority"),
        (SPEC["predict"], {"task": "unsupervised"}, "Majority"),
        (None, {"task": "unsupervised"}, "no validation or test rows"),
    ],
)
def test_every_task_has_a_report_that_agrees_with_its_summary(
    tmp_path, predict, settings, baseline
):
    frames = shop_frames()
    frames["customers.csv"]["spend"] = frames["customers.csv"].age / 10
    frames["orders.csv"]["gift"] = frames["orders.csv"].index % 4 == 0
    run = train(tmp_path, frames, SPEC | {"predict": predict}, **settings, **{"trainer.epochs": 1})
    page, metric = (run.run_dir / "report.html").read_text(), run.summary["metric"]
    assert baseline in page
    assert not predict or f"<td>The model</td><td>{run.summary['test'][metric]:.3f}</td>" in page


@pytest.mark.parametrize(
    "values",
    [
        {
            "experiment": "aifb",
            "data.path": "it's a $(path)",
            "data.drop_relations": ["a:b#c", "7"],
        },
        {
            "task": "unsupervised",
            "task.decoder": "distmult",
            "data": "synthetic",
            "trainer.patience": None,
        },
        {"model": "graphsage", "task.class_weights": {"not ok": 2.5}, "sampler.fanouts": [3, -1]},
    ],
)
def test_the_command_reproduces_the_settings(values):
    settings = compose(values)
    assert settings_from(*shlex.split(as_command(settings))[1:]) == settings
