"""`model=pyg` and `model=custom` train, resume and predict, from Python and by command."""

import sys
from dataclasses import replace

import pandas as pd
import pytest
from pyarrow import parquet

import heddle
from heddle import cli, console
from heddle.engine.checkpoint import BEST, load_checkpoint, save_checkpoint
from heddle.runtime.errors import HeddleError
from tests.models.own_layers import Averaged, Difference
from tests.shop import write_shop
from tests.training.test_loaded_run import QUICK, write_graph
from tests.training.test_resume import assert_same_run, crash_at, train

DROPOUT = {"layer_options": {"dropout": 0.3}, "hidden_channels": 16}
MODELS = {
    "pyg": {"kind": "pyg", "layer": "GATv2Conv", "heads": 2},
    "custom": {"kind": "custom", "layer": Averaged},
    "custom, as in PyG": {"kind": "custom", "layer": Difference},
}
MODULE = """
from pathlib import Path
from tests.models.own_layers import Averaged
Path("imported").touch()
"""


@pytest.mark.parametrize("name", MODELS)
def test_a_layer_with_dropout_learns_resumes_exactly_and_predicts(tmp_path, monkeypatch, name):
    path, settings = write_shop(tmp_path), {"model": MODELS[name] | DROPOUT, "trainer.epochs": 3}
    settings |= {"trainer.lr": 0.03}
    whole = train(path, tmp_path / "whole", **settings)
    crash_at(7, monkeypatch, path, tmp_path / "parts", **settings)
    train(path, tmp_path / "parts", resume=True, **settings)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert whole.summary["test"]["accuracy"] > 0.8
    written = parquet.read_table(whole.run_dir / "predictions.parquet")
    assert whole.predict().equals(written)
    assert heddle.Run(whole.run_dir, layer=MODELS[name]["layer"]).predict().equals(written)


@pytest.mark.parametrize("name", ["pyg", "custom"])
@pytest.mark.parametrize("question", ["forecast", "link"])
def test_they_serve_forecasts_and_links(tmp_path, name, question):
    settings = QUICK | {"model": MODELS[name]}
    run = heddle.train(write_graph(tmp_path, question), run_dir=tmp_path / "run", **settings)
    whole, one = run.predict().to_pandas(), run.predict(ids=["c7"]).to_pandas()
    rows = whole[whole.iloc[:, 0] == "c7"].reset_index(drop=True)
    assert len(one)
    pd.testing.assert_frame_equal(one, rows, atol=1e-5)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, and leaves its logging and allocator as they are."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "tune_process", lambda: None)
    monkeypatch.setattr(console, "show_log", lambda: None)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    write_shop(tmp_path)

    def run(function, arguments):
        monkeypatch.setattr(sys, "argv", ["heddle", *arguments.split()])
        function()
        return capsys.readouterr().out

    yield run
    sys.modules.pop("my_layers", None)


TRAIN = "data=tables data.path=graph.yaml run_dir=run tracking=none report.enabled=false "
TRAIN += "trainer.epochs=1 +model.layer_options.dropout=0.1"


def test_a_pyg_layer_by_command(command, tmp_path):
    command(cli.train, f"{TRAIN} model=pyg model.layer=TransformerConv model.heads=2")
    command(cli.predict, "run_dir=run output=again.parquet")
    assert parquet.read_table("again.parquet").equals(parquet.read_table("run/predictions.parquet"))


def test_a_checkpoint_never_imports_what_it_names(command, tmp_path, capsys):
    (tmp_path / "my_layers.py").write_text(MODULE)
    command(cli.train, f"{TRAIN} model=custom model.layer=my_layers.Averaged")
    del sys.modules["my_layers"]
    (tmp_path / "imported").unlink()

    with pytest.raises(SystemExit, match="2"):
        command(cli.predict, "run_dir=run")
    assert "name it again if you trust it" in capsys.readouterr().err
    best = tmp_path / "run" / BEST
    description, weights = load_checkpoint(best)
    posing = replace(description.settings, model=replace(description.settings.model, kind="pyg"))
    save_checkpoint(tmp_path / "other" / BEST, replace(description, settings=posing), weights, 1)
    with pytest.raises(HeddleError, match="PyG has no such layer"):
        heddle.Run("other").predict()
    assert not (tmp_path / "imported").exists()

    command(cli.predict, "run_dir=run model.layer=my_layers.Averaged output=again.parquet")
    assert (tmp_path / "imported").exists()
    assert parquet.read_table("again.parquet").equals(parquet.read_table("run/predictions.parquet"))
    with pytest.raises(HeddleError, match="weights do not fit"):
        heddle.Run("run", layer=Difference).predict()
