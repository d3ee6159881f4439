"""What the releases stored and offered still works. make.py made the fixtures with their code."""

import gzip
import importlib
import json
import logging
import pkgutil
import shutil
import sys
import tomllib
from dataclasses import astuple
from functools import reduce
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml

import heddle
from heddle.config import compose
from heddle.dataset.readers.registry import DataSettings, open_reader
from heddle.engine import migrate
from heddle.engine.checkpoint import read_tensors
from heddle.features.events import Windows
from heddle.training.resume import Resumer
from tests.helpers import ROOT, settings_from
from tests.released import cases

HERE = Path(__file__).parent
TABLES = HERE / "tables"
INTERFACE = yaml.safe_load((HERE / "interface.yaml").read_text())
DECIMAL = "edge_regression_late_nodes_decimal_timed"
# What `experiment=fb15k237` changed of the defaults in c01e6f3.
FIRST_FB15K237 = yaml.safe_load("""{
    model.hidden_channels: 128, model.num_layers: 1, model.output_dropout: 0.2,
    model.num_blocks: 16, data.kind: triples, task.kind: link_prediction, task.reciprocal: true,
    task.num_negatives: 1024, task.penalty: 0.003, sampler.fanouts: 10, trainer.epochs: 8,
    trainer.lr: 0.005, trainer.eval_every: 2, report.max_ablations: 6}""")


def expected(name):
    return json.loads(gzip.decompress((HERE / "expected" / f"{name}.json.gz").read_bytes()))


def assert_holds(actual, released, where=""):
    """Equal within rounding. A mapping may have gained keys since."""
    if isinstance(released, dict):
        assert released.keys() <= actual.keys(), where
        for key in released:
            assert_holds(actual[key], released[key], f"{where}/{key}")
    elif isinstance(released, list):
        assert len(actual) == len(released), where
        for row, pair in enumerate(zip(actual, released, strict=True)):
            assert_holds(*pair, f"{where}/{row}")
    elif isinstance(released, float):
        assert actual == pytest.approx(released, rel=2e-4, abs=2e-4, nan_ok=True), where
    else:
        assert actual == released, where


def with_static_edges(name, folder):
    """A copy of the tables, with the line that a new run of a timed question needs."""
    tables = shutil.copytree(TABLES, folder)
    spec = yaml.safe_load((tables / f"{name}.yaml").read_text())
    for edge in spec["edges"].values():
        edge["static"] = not edge.get("time")
    (tables / f"{name}.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    return tables


def assert_reasons(actual, released):
    """CHANGELOG.md names the reasons that differ. Scores, paths and plain cells do not."""

    def by(keys, table, column):
        return dict(zip(zip(*map(table.get, keys), strict=True), table[column], strict=True))

    case, reason = ("id", "target", "label"), ("kind", "column", "src", "relation", "dst", "value")
    assert_holds(by(case, actual, "score"), by(case, released, "score"))
    now, before = (by((*reason, *case), table, "effect") for table in (actual, released))
    for key in before:
        if key[0] == "path" or (key in now and key[1] in ("age", "region", "price", "quantity")):
            assert_holds(now[key], before[key], str(key))


def assert_answers(actual, released):
    if "reasons" in released:
        assert_reasons(actual["reasons"], released.pop("reasons"))
    assert_holds(actual, released)


@pytest.fixture
def stored(name, tmp_path):
    shutil.unpack_archive(HERE / "runs" / f"{name}.zip", tmp_path / name)
    return tmp_path / name


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a command in this process, and returns what it printed."""
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    log = logging.getLogger("heddle")
    for attribute, value in {"handlers": [], "propagate": True, "level": log.level}.items():
        monkeypatch.setattr(log, attribute, value)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # These two keep a command from tuning the process.
    monkeypatch.setenv("MALLOC_ARENA_MAX", "8")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        try:
            pkgutil.resolve_name(scripts[name])()
        except SystemExit as end:
            assert not end.code, capsys.readouterr().err
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", cases.WITH_MODEL)
def test_a_released_run_predicts_the_same(name, stored):
    if name.startswith("triples"):
        run = heddle.Run(stored, open_reader(DataSettings("triples", path=str(TABLES / "triples"))))
    else:
        run = heddle.Run(stored, heddle.load_graph(cases.data_path(name, TABLES)))
    assert_answers(cases.answers(run, name, TABLES), expected(name)["stored"])


@pytest.mark.parametrize(
    "name", ["link_prediction", "edge_classification", "link_prediction_paths"]
)
def test_a_listed_pair_scores_as_it_did_alone_in_the_release(name, stored, monkeypatch):
    run = heddle.Run(stored, heddle.load_graph(cases.data_path(name, TABLES)))
    pairs = pd.read_csv(TABLES / "orders.csv")[["customer", "product"]].sort_values("customer")[:8]
    alone = pa.concat_tables(run.predict(pairs=pairs[at : at + 1]) for at in range(len(pairs)))
    monkeypatch.undo()  # From here on, today's rule holds in place of the one in conftest.py.
    assert_holds(cases.columns(run.predict(pairs=pairs)), cases.columns(alone))


@pytest.mark.parametrize(
    "name", ["triples", "node_regression_timed", "link_prediction", "node_forecast"]
)
def test_the_command_predicts_the_same(name, stored, command):
    data = cases.data_path(name, TABLES)
    for question, keys in cases.questions(name, TABLES).items():
        output = stored / f"{question}.parquet"
        keys = keys | {"run_dir": stored, "data.path": data, "output": output}
        command("heddle-predict", *(f"{key}={value}" for key, value in keys.items()))
        assert_holds(cases.columns(pq.read_table(output)), expected(name)["stored"][question])


def without_order_of_ties(released):
    """Pairs with the same paths tie, and the processor's rounding orders them. That moves the
    threshold and the metrics of order, but no probability or loss."""
    moved = {"average_precision", "roc_auc", "accuracy", "macro_f1", "f1", "precision", "recall"}
    moved |= {"threshold", "prediction", "confidence"}
    return {
        key: without_order_of_ties(value) if isinstance(value, dict) else value
        for key, value in released.items()
        if key.rpartition("/")[2] not in moved
    }


def assert_resumed(run, name):
    released = expected(name)["resumed"]
    if name == "link_prediction_timed":
        # It trains on ranking products alone, so the gradient of their last bias is nothing but
        # rounding, which Adam scales up into real steps. That bias moves scores, but not the loss.
        unscored = ("task", "metric", "steps", "parameters")
        released = {
            "curves": {"train/loss": released["curves"]["train/loss"]},
            "summary": {key: released["summary"][key] for key in unscored},
        }
    if name.startswith("link_forecast"):
        # The release broke the ties of these baselines by the candidates' order. They are now
        # averaged, which tests/tasks/test_ranking.py checks against brute force.
        del released["summary"]["test"]["own_history_recall@3"]
        for baseline in ("popularity_recall@3", "own_history_recall@3"):
            del released["curves"][f"valid/{baseline}"]
            if name == "link_forecast":
                del released["summary"]["valid"][baseline]
    outcome = cases.outcome(run, name, TABLES)
    if name == "link_forecast":  # It has such a bias too. All its scores move by the same amount.
        shift = outcome["answers"]["pairs"]["score"][0] - released["answers"]["pairs"]["score"][0]
        for table in (*released["answers"].values(), *released["files"].values()):
            if "score" in table:
                table["score"] = [score + shift for score in table["score"]]
    if name == "edge_classification_paths":
        released = without_order_of_ties(released)
    assert_answers(outcome["answers"], released.pop("answers", {}))
    assert_holds(outcome, released)


def assert_restored(trainer, stored):
    def exact_parts(weights, optimizer):
        tables = [list(moments) for moments in optimizer["moments"]]
        return dict(weights), optimizer["dense"]["state"], tables, optimizer["averages"]

    optimizer = trainer.optimizer.state_dict()
    torch.testing.assert_close(
        exact_parts(trainer.module.state_dict(), optimizer),
        exact_parts(stored["weights"], stored["optimizer"]),
        rtol=0,
        atol=0,
    )
    assert optimizer["steps"] == stored["optimizer"]["steps"]
    for key, value in json.loads(stored["meta"])["progress"].items():
        assert key == "loss_sum" or getattr(trainer.progress, key) == value


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.CASES)
def test_a_released_run_resumes_from_its_exact_state_to_the_same_result(name, stored, monkeypatch):
    restore, restored = Resumer.restore, []

    def checked(resumer):
        restore(resumer)
        assert_restored(resumer.trainer, read_tensors(resumer.paths[0]))
        restored.append(resumer.trainer.progress.step)

    monkeypatch.setattr(Resumer, "restore", checked)
    assert_resumed(cases.train(name, TABLES, stored, resume=True, **cases.LONGER), name)
    assert restored and all(restored)


@pytest.mark.parametrize("name", ["link_prediction_timed", "edge_regression_late_nodes_timed"])
def test_a_released_run_resumes_twice(name, stored):
    """The checkpoints that today's code writes for an old run keep its split and its encoders."""
    cases.train(name, TABLES, stored, resume=True, **{"trainer.epochs": 3})
    assert_resumed(cases.train(name, TABLES, stored, resume=True, **cases.LONGER), name)


@pytest.mark.parametrize("name", ["node_classification", DECIMAL])
def test_a_released_run_that_has_no_model_yet_resumes_as_it_read_its_data(name, stored):
    (stored / "checkpoints" / "best.pt").unlink()
    run = cases.train(name, TABLES, stored, resume=True, **cases.LONGER)
    assert_holds(cases.outcome(run, name, TABLES)["curves"], expected(name)["resumed"]["curves"])


@pytest.mark.parametrize("name", [DECIMAL, f"{DECIMAL}_search_stopped", "link_forecast"])
def test_a_released_run_refuses_other_data(name, stored, tmp_path):
    tables = shutil.copytree(TABLES, tmp_path / "tables")
    if name == DECIMAL:
        (stored / "checkpoints" / "best.pt").unlink()
    if name == "link_forecast":  # Its providers read a relation that is then gone.
        spec = tables / f"{name}.yaml"
        spec.write_text(spec.read_text().replace("bought", "ordered"))
    else:
        with (tables / "customers.csv").open("a") as file:
            file.write("c999,30,north,1990-01-01,2020-02-01,a,20,red\n")
    with pytest.raises(heddle.HeddleError, match="the data differs"):
        cases.train(name, tables, stored, resume=True, **cases.LONGER)


@pytest.mark.parametrize("name", ["link_forecast"])
def test_a_resumed_run_keeps_its_windows_when_the_default_changes(name, stored, monkeypatch):
    later = Windows(lengths=(0.5, 2.0), latest=(1, 2))
    monkeypatch.setattr(Windows.__init__, "__defaults__", astuple(later))
    assert Windows() == later
    # The released run has its providers in best.pt alone, and the one that resumed it in last.pt.
    cases.train(name, TABLES, stored, resume=True, **{"trainer.epochs": 2})
    (stored / "checkpoints" / "best.pt").unlink()
    run = cases.train(name, TABLES, stored, resume=True, **cases.LONGER)
    losses = cases.outcome(run, name, TABLES)["curves"]["train/loss"]
    assert_holds(losses, expected(name)["resumed"]["curves"]["train/loss"])


@pytest.mark.parametrize("name", ["node_regression_timed"])
def test_a_new_default_does_not_reach_a_run_that_lacks_the_key(name, stored, monkeypatch, tmp_path):
    conf = shutil.copytree(ROOT / "conf", tmp_path / "conf")
    with (conf / "model" / "graphsage.yaml").open("a") as file:
        file.write("norm: true\n")
    for module in ("config", "overrides"):
        monkeypatch.setattr(f"heddle.{module}.CONF", conf)
    assert compose({"model": "graphsage"}).model.norm
    with pytest.raises(heddle.HeddleError, match="norm was False and is now True"):
        cases.train(name, TABLES, stored, resume=True, **{"model.norm": True})
    cases.train(name, TABLES, stored, resume=True, **{"trainer.epochs": 2})
    assert_resumed(cases.train(name, TABLES, stored, resume=True, **cases.LONGER), name)


@pytest.mark.parametrize("name", ["node_regression_timed"])
def test_a_released_run_is_compared(name, stored, command):
    summary = heddle.Run(stored).summary
    assert f"{summary['test'][summary['metric']]:.4f}" in command("heddle-compare", stored)


@pytest.mark.parametrize("name", ["node_regression_timed"])
def test_a_released_run_is_grouped_with_a_new_one_of_its_settings(name, stored, command, tmp_path):
    config = stored / "config.yaml"
    as_before = migrate.settings_as_before(yaml.safe_load(config.read_text()))
    tables = with_static_edges(name, tmp_path / "declared")
    new = cases.train(name, tables, tmp_path / "new", recipe="none", **as_before).run_dir
    config.write_text(config.read_text().replace("/tmp/released/tables", str(tables.resolve())))
    (row,) = command("heddle-compare", stored, new).splitlines()[1:]
    assert row.split()[:3] == ["(all", "alike)", "2"]


@pytest.mark.slow
@pytest.mark.parametrize("name", INTERFACE["commands"])
def test_a_released_command_starts(command, name):
    assert name in command(name, "--help")


def settings_printed(command, name, keys, *arguments):
    printed = yaml.safe_load(command(name, *arguments, "--cfg", "job"))
    return {key: reduce(dict.__getitem__, key.split("."), printed) for key in keys}


@pytest.mark.parametrize("name", ["train", "predict", "serve"])
def test_released_keys_keep_their_defaults_and_can_be_set(command, name):
    defaults = INTERFACE[name]
    assert settings_printed(command, f"heddle-{name}", defaults) == defaults
    spelt = [f"{key}={json.dumps(value)}" for key, value in defaults.items()]
    assert settings_printed(command, f"heddle-{name}", defaults, *spelt) == defaults


@pytest.mark.parametrize("option", INTERFACE["options"])
def test_a_released_option_sets_what_it_did(command, option):
    settings = INTERFACE["train"] | INTERFACE["options"][option]
    keys = []
    if option == "recipe=forecast":  # It has changed, and the changelog has the way back.
        page = (ROOT / "CHANGELOG.md").read_text()
        keys = page.split("To come close to the old model, set `")[1].split("`")[0].split()
    assert settings_printed(command, "heddle-train", settings, option, *keys) == settings


def test_the_changelog_gives_the_keys_that_resume_a_first_fb15k237_run():
    recipe = "experiment=fb15k237"
    released = INTERFACE["train"] | FIRST_FB15K237 | {"data.path": "."}
    page = (ROOT / "CHANGELOG.md").read_text().replace("\\\n", "")
    keys = page.split(f"heddle-train {recipe} ")[1].splitlines()[0].split()
    settings = settings_from(recipe, *keys, "data.path=.", "resume=false", "run_dir=null")
    assert {key: reduce(getattr, key.split("."), settings) for key in released} == released


@pytest.mark.parametrize("module", INTERFACE["names"])
def test_released_names_are_exported(module):
    exported = importlib.import_module(module)
    for name in INTERFACE["names"][module]:
        assert name in exported.__all__ and callable(getattr(exported, name))


@pytest.mark.parametrize("function", INTERFACE["parameters"])
def test_released_calls_still_bind(function):
    released, now = (
        INTERFACE["parameters"][function],
        cases.parameters(pkgutil.resolve_name(function)),
    )
    positional = [parameter for parameter in released if parameter[1].startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    assert all(parameter in now for parameter in released)
    added = [parameter for parameter in now if parameter not in released]
    assert all(default or kind.startswith("VAR_") for _, kind, default in added)
