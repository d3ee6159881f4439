"""`init_from` as a user types it: inherited settings, new columns, resuming and ranks."""

import json
import shutil
from copy import deepcopy

import pytest
import torch
import yaml

import heddle
from heddle.engine.checkpoint import BEST, load_checkpoint
from heddle.runtime.errors import HeddleError
from tests.commands import command
from tests.distributed.test_ranks import torchrun
from tests.helpers import ROOT, assert_close
from tests.shop import SPEC, shop_frames, write_shop
from tests.tables import train
from tests.training.test_warm_start import outputs_of_old_users, spec, stored, trainer_of

QUIET = {"tracking": "none", "report.enabled": False}
OLD = {"model": "graphsage", "model.hidden_channels": 6, "model.dropout": 0.1, "trainer.lr": 0.03}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    graph = heddle.load_graph(write_shop(folder / "data", shop_frames(90)))
    return train(graph, folder / "run", 2, **OLD, **{"sampler.batch_size": 16}).run_dir


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return write_shop(tmp_path_factory.mktemp("newer"), shop_frames(120))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def config_of(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def test_the_old_settings_are_the_defaults_and_the_old_folder_stays(old, newer, tmp_path):
    before, typed = contents(old), ["model.dropout=0.5", "tracking=none", "report.enabled=false"]
    command("train", f"init_from={old}", f"data.path={newer}", f"run_dir={tmp_path}", *typed)
    config, expected = config_of(tmp_path), config_of(old)
    assert config["model"] == expected["model"] | {"dropout": 0.5}
    assert config["trainer"] == expected["trainer"] and config["sampler"] == expected["sampler"]
    assert config["data"] == expected["data"] | {"path": str(newer)}
    assert contents(old) == before
    assert len(heddle.Run(tmp_path).predict()) == 120


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "rgcn"}, "model=rgcn .* has model=graphsage"),
        ({"model": {"hidden_channels": 64}}, "hidden_channels=64 .* model.hidden_channels=6"),
    ],
)
def test_a_key_that_is_typed_at_its_default_is_not_inherited(old, keys, message):
    with pytest.raises(HeddleError, match=message):
        heddle.train(init_from=old, **keys)


def test_a_layer_of_the_user_s_own_must_be_named_again(tmp_path):
    stored(tmp_path, spec(), model={"kind": "custom", "layer": "torch_geometric.nn.GraphConv"})
    with pytest.raises(HeddleError, match="name it again if you trust it"):
        heddle.train(heddle.load_graph(spec()), init_from=tmp_path)


def test_a_resumed_run_needs_the_old_one_no_more(old, newer, tmp_path):
    source = shutil.copytree(old, tmp_path / "source")
    keys = QUIET | {"init_from": source, "data.path": newer}
    whole = heddle.train(run_dir=tmp_path / "whole", **keys)
    heddle.train(run_dir=tmp_path / "parts", **keys, **{"trainer.epochs": 1})
    shutil.rmtree(source)
    parts = heddle.train(run_dir=tmp_path / "parts", resume=True, **keys)
    assert parts.summary["steps"] == whole.summary["steps"]
    assert parts.summary["warnings"] == whole.summary["warnings"]
    assert parts.predict().equals(whole.predict())


def test_new_columns_are_read_after_the_old_ones(tmp_path):
    old, newer = stored(tmp_path, spec()), spec()
    user = newer["nodes"]["user"]
    user["file"]["about"], user["features"]["about"] = 0.0, "numeric"
    newer["edges"]["buys"]["file"]["tax"] = 0.0
    newer["edges"]["buys"]["features"]["tax"] = "numeric"
    new = trainer_of(newer, tmp_path)
    assert [own["column"] for own in new.pipeline.dataset.encoders["user"]] == ["age", "about"]
    assert new.pipeline.shape.inputs[-1].dense == old.pipeline.shape.inputs[-1].dense + 1
    assert_close(*outputs_of_old_users(old, new))


def test_a_new_text_column_keeps_the_old_token_vectors(old, tmp_path):
    frames, newer = shop_frames(90), deepcopy(SPEC)
    frames["products.csv"]["brand"] = "acme|best"
    newer["nodes"]["product"]["features"]["brand"] = "tags"
    graph = heddle.load_graph(write_shop(tmp_path / "data", frames, newer))
    run = train(graph, tmp_path / "run", 1, init_from=old, **{"trainer.lr": 1e-12})
    before, now = (
        load_checkpoint(folder / BEST)[1]["model.encoders.2.tokens.weight"]
        for folder in (old, run.run_dir)
    )
    assert len(now) == len(before) + 2
    torch.testing.assert_close(now[:-2], before)


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (["0", "1"], ["off", "on"]),
        (["no", "yes"], ["no", "sure"]),
        (["a", "b", "c"], ["x", "y", "z"]),
        ([["a"], ["a", "b"]], [["x"], ["x", "y"]]),
    ],
)
def test_classes_that_are_spelt_anew_are_refused(tmp_path, before, now):
    def labelled(cells):
        source = spec()
        source["nodes"]["user"]["file"]["y"] = cells * (30 // len(cells))
        return source

    stored(tmp_path, labelled(before))
    with pytest.raises(HeddleError, match=f"but these labels have '{now[0][0]}.*Spell them as"):
        trainer_of(labelled(now), tmp_path)


def test_two_classes_may_become_three(tmp_path):
    source = spec()
    source["nodes"]["user"]["file"].replace({"y": {"d": "c"}}, inplace=True)
    old, new = stored(tmp_path, source), trainer_of(spec(), tmp_path)
    assert new.pipeline.dataset.readings["label"]["classes"] == [*old.task.head.classes, "d"]
    first = [own.pipeline.model.layers[0].state_dict() for own in (old, new)]
    torch.testing.assert_close(*first, rtol=0, atol=0)


@pytest.mark.slow
def test_ranks_start_from_the_old_weights(old, tmp_path):
    typed = ["trainer.lr=1e-12", "trainer.epochs=1", "tracking=none", "report.enabled=false"]
    job = torchrun(ROOT / "train.py", f"init_from={old}", "run_dir=run", *typed, cwd=tmp_path)
    assert job.returncode == 0, job.stderr
    before, now = (json.loads((f / "summary.json").read_text()) for f in (old, tmp_path / "run"))
    assert now["ranks"] == 2 and now["valid"] == pytest.approx(before["valid"], abs=1e-5)
