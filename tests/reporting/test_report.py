"""The report, in a real browser."""

import shlex
import shutil
from copy import deepcopy

import pytest
from playwright.sync_api import sync_playwright

import heddle
from heddle.config import compose
from heddle.overrides import as_command
from tests.helpers import settings_from
from tests.shop import SPEC, shop_frames, write_shop

MARKUP = "<img src=x onerror=alert(1)>$^$&amp;"
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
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
    rows = page.locator(f"xpath=//h2[starts-with(., '{heading}')]/following::table[1]//tr").all()
    return [row.locator("td, th").all_text_contents() for row in rows]


def train(folder, frames=None, spec=SPEC, **settings):
    settings = {"tracking": "none", "trainer.epochs": 6, "sampler.batch_size": 128} | settings
    return heddle.train(write_shop(folder, frames, spec), run_dir=folder / "run", **settings)


def test_a_node_report(browser, tmp_path):
    frames, spec = shop_frames(), deepcopy(SPEC)
    frames["customers.csv"] = frames["customers.csv"].replace("sport", MARKUP)
    spec["edges"][MARKUP] = spec["edges"].pop("bought")
    spec["edges"]["made_by"]["dst"]["type"] = "</svg><script>$^$"
    run = train(tmp_path, frames, spec, **{"report.mlp": True})
    page = opened(browser, run)
    header, accuracy, _ = rows_under(page, "Results on 30 test nodes")
    assert header[3:] == ["Majority", "Edges removed", "Trained MLP"]
    assert accuracy[:2] == ["accuracy", f"{run.summary['test']['accuracy']:.3f}"]
    assert accuracy[3] == "0.333" and float(accuracy[4]) < 0.7 > float(accuracy[5])
    assert page.inner_text(".verdict").startswith("The edges help")
    first = rows_under(page, "Which relations")[1]
    assert first[:2] == [f"customer -{MARKUP}-> product", "1,200"] and float(first[2]) < -0.3
    assert MARKUP in [row[0] for row in rows_under(page, "By class")]
    assert [row[:2] for row in rows_under(page, "By degree")[1:]] == [["4\u20137", "30"]]
    assert "</svg><script>$^$" in page.locator("svg text").all_text_contents()
    assert page.inner_text("pre") == run.summary["command"]


def test_a_link_report_with_bounded_ablations(browser, tmp_path):
    run = train(tmp_path, task="link_prediction", **{"report.max_ablations": 1})
    page, test = opened(browser, run), run.summary["test"]
    rows = {row[0]: row for row in rows_under(page, "Results on")}
    for name in ("mrr", "recall@20"):
        assert rows[name][1::2] == [f"{test[key]:.3f}" for key in (name, f"popularity_{name}")]
        low, high = map(float, rows[name][2].split(" to "))
        assert low - 1e-3 <= test[name] <= high + 1e-3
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
    assert not predict or f"<td>{metric}</td><td>{run.summary['test'][metric]:.3f}</td>" in page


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
