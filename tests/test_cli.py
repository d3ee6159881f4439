import json

import pytest
import yaml

from heddle import config
from tests.helpers import ROOT, python, settings_from
from tests.shop import write_shop


def train(*arguments, cwd):
    return python(ROOT / "train.py", *arguments, cwd=cwd)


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
    data = "data=tables", f"data.path={path}", "tracking=none", "trainer.epochs=1"
    result = train("--config-dir", "mine", "model=thin", *data, "run_dir=lr=0.1", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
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
        ("model.dropout=1", "must be below 1"),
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
    result = train(*overrides.split(), cwd=tmp_path)
    assert result.returncode == 2 and message in result.stderr, result.stderr
    assert len(result.stderr.splitlines()) <= 3 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["~/x", "2026_01_02", "007", "a,b", "it's", "C:\\new\\", "true"])
def test_paths_reach_the_settings_unchanged(text):
    assert settings_from(f"run_dir={text}").run_dir == text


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
        assert "needs data." in str(error)
        assert settings_from(choice, "data.name=x" if "name" in str(error) else "data.path=x")


@pytest.mark.parametrize("command", config.SCHEMAS)
def test_help_lists_every_key(tmp_path, command):
    result = python(ROOT / f"{command}.py", "--help", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert all(f"  {key}=" in result.stdout for key, _, _ in config.reference(command))
