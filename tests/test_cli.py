import json
import re
import shlex

import pytest
import yaml

from heddle import config
from heddle.overrides import as_command, quoted
from tests.commands import command, quick
from tests.helpers import ROOT, python, settings_from
from tests.shop import write_shop


def train(*arguments, cwd):
    return python(ROOT / "train.py", *arguments, cwd=cwd)


@pytest.mark.slow
def test_the_main_job(tmp_path):
    result = train("model=rgcn", "trainer.epochs=3", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    summary = json.loads((folder / "summary.json").read_text())
    assert json.loads(result.stdout)["test"] == summary["test"]
    assert summary["test"]["accuracy"] > 0.8
    assert yaml.safe_load((folder / "config.yaml").read_text())["trainer"]["epochs"] == 3
    assert len(list(folder.glob("wandb/offline-run-*/*.wandb"))) == 1
    assert "13,767 nodes" in result.stderr and "segment_matmul: grouped" in result.stderr


def test_a_users_own_group_and_unusual_paths(tmp_path):
    path = write_shop(tmp_path / "données (2)")
    (tmp_path / "mine" / "model").mkdir(parents=True)
    (tmp_path / "mine" / "model" / "thin.yaml").write_text(
        "defaults: [graphsage]\nhidden_channels: 7"
    )
    own = "--config-dir", "mine", "model=thin"
    command("train", *own, *quick(path), "run_dir=lr=0.1", cwd=tmp_path)
    model = yaml.safe_load((tmp_path / "lr=0.1" / "config.yaml").read_text())["model"]
    assert (model["kind"], model["hidden_channels"]) == ("graphsage", 7)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.hiden_channels=3", "Did you mean 'model.hidden_channels'"),
        ("+model.hiden=3", "model.hiden: there is no such setting"),
        ("lr=0.1", "trainer.lr"),
        ("model=rgnc", "Did you mean 'rgcn'"),
        ("modle=rgcn", "Did you mean 'model'"),
        ("trainer.epochs=many", "trainer.epochs: Value 'many'"),
        ("trainer.lr=nan", "finite"),
        ("model.dropout=1", "model.dropout=1.0: must be less than 1."),
        ("trainer.lr=0", "trainer.lr=0.0: must be greater than 0."),
        ("trainer.lr=inf", "trainer.lr=inf: must be a finite number."),
        ("trainer.epochs=0", "trainer.epochs=0: must be greater than or equal to 1."),
        ("model.aggr=lstm", "model=rgcn takes"),
        ("model.num_bases=2 model.num_blocks=2", "not both"),
        ("sampler.fanouts=[1,2,3]", "each of the 2 layers"),
        ("sampler.fanouts=-2", "from -1 up"),
        ("data=tables", "needs data.path"),
        ("data.path=x.yaml", "Add data=tables"),
        ("rgcn", "key=value"),
    ],
)
def test_a_bad_setting_is_refused_before_any_work(tmp_path, overrides, message):
    errors = command("train", *overrides.split(), cwd=tmp_path, status=2).stderr
    assert message in errors and len(errors.splitlines()) <= 3 and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_refusal_is_all_that_a_fresh_process_prints(tmp_path):
    result = train("model=rgnc", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "") and not list(tmp_path.iterdir())
    assert result.stderr == "Error: model=rgnc: there is no such model. Did you mean 'rgcn'?\n"


DOLLARS = ["${oc.env:HOME}/x", "a\\${seed}", "a\\\\${seed}\\", "${", "$HOME", "it's ${now:%Y}"]


@pytest.mark.parametrize(
    "text", ["~/x", "2026_01_02", "007", "a,b", "it's", "C:\\new\\", "true", *DOLLARS]
)
def test_paths_reach_the_settings_unchanged(text):
    for settings in (
        settings_from(f"run_dir={text}", "data=tables", f"data.path={quoted(text)}"),
        config.compose({"run_dir": text, "data": {"kind": "tables", "path": text}}),
    ):
        assert settings.run_dir == settings.data.path == text
    assert settings_from(*shlex.split(as_command(settings))[1:]).data.path == text


@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_a_path_that_looks_like_an_interpolation_stays_as_typed(tmp_path, sweep):
    path, name = write_shop(tmp_path / "${oc.env:HOME}"), "${oc.env:HOME} run"
    command("train", *sweep, *quick(path), f"run_dir={name}", cwd=tmp_path)
    folder = tmp_path / name / ("0" if sweep else "")
    stored = yaml.safe_load((folder / "config.yaml").read_text())
    assert stored["data"]["path"] == str(path) and tmp_path / stored["run_dir"] == folder
    words = shlex.split(json.loads((folder / "summary.json").read_text())["command"])
    assert settings_from(*words[1:]).data.path == str(path)
    command("predict", f"run_dir={folder}", "output=${seed}.csv", cwd=tmp_path)
    assert (tmp_path / "${seed}.csv").is_file()


def test_a_users_own_config_still_interpolates(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP", str(write_shop(tmp_path / "shop")))
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(
        "# @package _global_\ndata: {kind: tables, path: '${oc.env:SHOP}'}\nrun_dir: run_${seed}"
    )
    others = *quick(None)[2:], "seed=3", "data.split_seed=${seed}"
    command("train", "--config-dir", tmp_path, "experiment=mine", *others, cwd=tmp_path)
    stored = yaml.safe_load((tmp_path / "run_3" / "config.yaml").read_text())["data"]
    assert (stored["path"], stored["split_seed"]) == (str(tmp_path / "shop" / "graph.yaml"), 3)


def test_a_sweep_over_lists():
    typed = "data.drop_relations=[],[a,7],['b,c']"
    expected = "data.drop_relations=[],['a','7'],['b,c']"
    assert config.prepare_overrides([typed], "train", multirun=True) == [expected]


def test_lists_and_mappings_on_the_command_line():
    settings = settings_from("data.drop_relations=[http://a.org/o#b,7]", "task.class_weights={x:2}")
    assert settings.data.drop_relations == ["http://a.org/o#b", "7"]
    assert settings.task.class_weights == {"x": 2}


@pytest.mark.parametrize(
    "choice", [f"{g}={option}" for g in config.GROUPS for option in config.group_options(g)]
)
def test_every_config_composes(choice):
    try:
        assert settings_from(choice).model.hidden_channels > 0
    except config.HeddleError as error:
        (needed,) = re.findall(r"needs (data\.name|data\.path|model\.layer)=", str(error))
        assert settings_from(choice, f"{needed}=my.Layer")


@pytest.mark.parametrize("name", config.SCHEMAS)
def test_help_lists_every_key(name):
    text = command(name, "--help").stdout
    assert all(f"  {key}=" in text for key, _, _ in config.reference(name))
