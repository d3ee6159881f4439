"""`init_from`: weights follow their names onto a graph that has changed."""

import logging
import shutil
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import heddle
from heddle.dataset.readers.registry import open_reader
from heddle.engine.checkpoint import BEST, load_checkpoint, save_checkpoint
from heddle.engine.layerwise import Inference
from heddle.engine.trained_rows import without_trained_rows
from heddle.runtime.errors import HeddleError
from heddle.training.setup import build_trainer, training_data
from heddle.training.warm_start import names
from tests.graphs import settings_of
from tests.helpers import ROOT, assert_close
from tests.released import cases
from tests.released.test_released import TABLES, with_static_edges
from tests.tables import noise, table

RELEASED = ROOT / "tests" / "released"
ROWS = noise(240, 30).drop_duplicates(["s", "d"]).sort_values("t", ignore_index=True)
USERS = pd.DataFrame({"id": range(30), "age": np.arange(30) % 7, "y": list("bcd") * 10})
LABEL = {"node": "user", "column": "y"}
TIMED = {"history": True, "ages": True}


def spec(predict=LABEL, newer=False, degrees=False, **keys):
    """The newer graph has an island of new ids, with a new class, a node type and relations. All
    sort before the old ones, so that everything is numbered anew."""
    users, rows = USERS.astype({"id": str}), ROWS.astype({"s": str, "d": str})
    edges = {"likes": table(rows[::3], **keys), "knows": table(rows[::4], dst="user", **keys)}
    if newer:
        island = pd.DataFrame({"s": ["-1", "-2"], "d": ["-1", "-2"], "t": 1, "y": 1})
        users = pd.concat([users, pd.DataFrame({"id": island.s, "age": 1, "y": "a"})])
        rows = pd.concat([rows, island])
        edges["asks"] = table(island, features={"y": "numeric"}, **keys)
        edges["at"] = table(island, dst="area", **keys)
    edges["buys"] = table(rows, features={"y": "numeric"}, **keys)
    user = {"file": users, "id": "id", "features": {"age": "numeric"}, "embedding": True}
    if predict is LABEL:  # So that new rows move no old one to another split.
        users["fold"] = ["valid"] * 4 + ["test"] * 4 + ["train"] * (len(users) - 8)
        predict = predict | {"split": "fold"}
    if "node" in predict and "column" in predict:
        predict = predict | {"static": True}
    return {"nodes": {"user": user | {"degrees": degrees}}, "edges": edges, "predict": predict}


def trainer_of(source, init_from=None, **groups):
    groups["model"] = {"hidden_channels": 4} | groups.get("model", {})
    settings = settings_of(**{"sampler": {"fanouts": -1}, "devices": {"compute": "cpu"}} | groups)
    settings = replace(settings, init_from=init_from and str(init_from))
    return build_trainer(settings, training_data(settings, heddle.load_graph(source)))


def described(trainer):
    return trainer.describe(trainer.pipeline.settings)


def stored(folder, source, **groups):
    """A run with random weights, none of which a fresh model would have."""
    trainer = trainer_of(source, **groups)
    with torch.no_grad():
        for weight in trainer.module.parameters():
            weight.uniform_(-1, 1)
    save_checkpoint(folder / BEST, described(trainer), trainer.module.state_dict(), 0)
    return trainer


def nodes_of(trainer, node_type, ids):
    dataset = trainer.pipeline.dataset
    return torch.from_numpy(dataset.find(node_type, ids)) + dataset.graph.start_of(node_type)


def outputs_of_old_users(old, new):
    ids = old.pipeline.dataset.ids_of("user")
    return [Inference(own.pipeline)(nodes_of(own, "user", ids)) for own in (old, new)]


MODELS = {
    "rgcn": {"residual": True, "norm": True},
    "bases": {"num_bases": 2},
    "blocks": {"num_blocks": 5, "hidden_channels": 10},
    "one-hot": {"input": "one_hot"},
    "one-hot-bases": {"input": "one_hot", "num_bases": 2},
    "mlp": {"kind": "mlp"},
    "labels": {"label_input": True, "id_embeddings": False},
    "labels-sage": {"label_input": True, "kind": "graphsage"},
    **{aggr: {"kind": "graphsage", "aggr": aggr} for aggr in ("mean", "max", "gcn")},
    "rgat": {"kind": "rgat", "heads": 2, "hidden_channels": 6},
    "hgt": {"kind": "hgt", "heads": 2, "hidden_channels": 6},
    "pyg": {"kind": "pyg", "layer": "GATv2Conv"},
}


@pytest.mark.parametrize("name", MODELS)
def test_old_nodes_get_the_old_outputs_on_a_graph_that_is_numbered_anew(tmp_path, name):
    model, degrees = MODELS[name], name in ("rgcn", "mean", "mlp", "rgat", "hgt")
    old = stored(tmp_path, spec(degrees=degrees), model=model)
    newer, attends = spec(newer=True, degrees=degrees), name == "pyg"
    if attends:  # A new class would have a say in the last layer's attention.
        newer["nodes"]["user"]["file"].replace({"y": {"a": "b"}}, inplace=True)
    new = trainer_of(newer, tmp_path, model=model)
    before, now = outputs_of_old_users(old, new)
    assert new.task.head.classes == ["b", "c", "d", "a"][: 4 - attends]
    assert_close(now[:, :3], before)


def test_what_has_gone_is_left_out_and_all_is_counted(tmp_path, caplog):
    caplog.set_level(logging.INFO, "heddle")
    old = stored(tmp_path / "big", spec(newer=True))
    new = trainer_of(spec(), tmp_path / "big")
    assert_close(*outputs_of_old_users(new, old))
    assert "relations: 3 kept, 0 new, 2 gone" in caplog.text
    stored(tmp_path / "small", spec())
    trainer_of(spec(newer=True), tmp_path / "small")
    for line in ("node types: 2 kept, 1 new", "relations: 3 kept, 2 new", "classes: 3 kept, 1 new"):
        assert line in caplog.text
    assert "user embeddings: 30 kept, 2 new, 0 gone" in caplog.text
    assert "start fresh" not in caplog.text


def test_a_renamed_relation_starts_fresh_although_no_shape_changes(tmp_path):
    old, renamed = stored(tmp_path, spec()), spec()
    renamed["edges"]["adores"] = renamed["edges"].pop("likes")
    before, now = (
        own.pipeline.model.layers[1].weights.by_type[0]
        for own in (old, trainer_of(renamed, tmp_path))
    )
    assert now[1].equal(before[0])  # `buys`, reversed
    assert not any(now[0].equal(weight) for weight in before)


@pytest.mark.parametrize("reciprocal", [False, True])
def test_a_decoder_keeps_each_relation_s_vectors(tmp_path, reciprocal):
    task, predict = {"reciprocal": reciprocal}, {"edge": "buys"}
    old = stored(tmp_path, spec(predict), task=task)
    new = trainer_of(spec(predict, newer=True), tmp_path, task=task)
    for relation in old.pipeline.dataset.graph.relations:
        before, now = (
            own.task.head.query(
                torch.ones(2, 4),
                2 * own.pipeline.dataset.graph.relations.index(relation) + torch.arange(2),
            )
            for own in (old, new)
        )
        assert now.equal(before)


@pytest.mark.parametrize(
    "predict",
    [
        {"node": "user", "column": "age", "type": "numeric"},
        {"edge": "buys", "column": "y", "type": "numeric"},
        {"edge": "buys", "horizon": 30, "repeats": True}
        | {"split": {"by": "time", "valid": 150, "test": 190}},
    ],
)
def test_encoders_scalers_and_heads_are_the_old_ones(tmp_path, predict):
    source = spec(predict, time="t")
    source["nodes"]["user"]["features"] = {}
    old, newer = stored(tmp_path, source, model=TIMED), deepcopy(source)
    newer["nodes"]["user"]["file"]["age"] *= 10
    rows = newer["edges"]["buys"]["file"]
    rows["y"], rows["t"] = rows.y * 3, rows.t + 5
    new = trainer_of(newer, tmp_path, model=TIMED)
    assert new.pipeline.shape == old.pipeline.shape
    encoders = [own.pipeline.dataset.readings["edge_encoders"] for own in (old, new)]
    assert encoders[0] == encoders[1]
    afresh = {f"head.{name}" for name in new.task.head.fitted_afresh}  # Item-to-item scores.
    now, before = (
        {name: value for name, value in own.module.state_dict().items() if name not in afresh}
        for own in (new, old)
    )
    torch.testing.assert_close(now, before, rtol=0, atol=0)


def test_history_keeps_its_columns_and_gains_those_of_a_new_relation(tmp_path):
    old = stored(tmp_path, spec(time="t"), model=TIMED)
    new = trainer_of(spec(newer=True, time="t"), tmp_path, model=TIMED)
    before, now = (names.history_columns(described(own), "user") for own in (old, new))
    kept = [now.index(name) for name in before]
    assert len(now) > len(before)
    was, is_now = old.pipeline.model.readout, new.pipeline.model.readout
    assert is_now.weight[-1][kept].equal(was.weight[-1])
    assert is_now.scalers[-1].numbers[:, kept].equal(was.scalers[-1].numbers)
    with torch.no_grad():
        is_now.weight[-1][[at for at in range(len(now)) if at not in kept]] = 0
    before, now = outputs_of_old_users(old, new)
    assert_close(now[:, :3], before)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"model": {"hidden_channels": 8}}, "model.hidden_channels=8 .* model.hidden_channels=4"),
        ({"model": {"kind": "graphsage", "aggr": "max"}}, "model=graphsage .* has model=rgcn"),
        ({"task": {"kind": "unsupervised"}}, "task=unsupervised .* task=node_classification"),
    ],
)
def test_settings_that_do_not_fit_are_named_with_the_old_value(tmp_path, groups, message):
    stored(tmp_path, spec())
    with pytest.raises(HeddleError, match=message):
        trainer_of(spec(), tmp_path, **groups)


def test_a_wrong_folder_or_graph_is_refused(tmp_path):
    with pytest.raises(HeddleError, match=r"init_from=.*Name a trained run"):
        trainer_of(spec(), tmp_path)
    stored(tmp_path, spec())
    with pytest.raises(HeddleError, match="has the node types item, user"):
        trainer_of({"edges": {"e": table(ROWS, "a", "b")}, "predict": {"edge": "e"}}, tmp_path)
    for run_dir in (tmp_path, tmp_path / "next"):
        with pytest.raises(HeddleError, match="would change the folder of init_from"):
            trainer_of(spec(), tmp_path, run_dir=str(run_dir), resume=True)


def overlaps(trainer):
    return [warning for warning in trainer.pipeline.dataset.warnings if "init_from" in warning]


@pytest.mark.parametrize(
    "predict", [LABEL, {"edge": "buys"}, {"edge": "buys", "column": "y", "type": "numeric"}]
)
def test_held_out_rows_that_any_earlier_run_trained_on_are_left_out(tmp_path, predict):
    def with_folds(test, newer=False):
        source = spec(predict | {"split": "fold"}, newer)
        rows = (source["nodes"]["user"] if "node" in predict else source["edges"]["buys"])["file"]
        rows["fold"] = ["valid"] * 4 + ["test"] * test + ["train"] * (len(rows) - 4 - test)
        return source

    def tested(trainer):
        return len(trainer.task.examples.rows["test"])

    first, second, third = (tmp_path / name for name in "123")
    stored(first, with_folds(5))
    assert tested(trainer_of(with_folds(5, newer=True), first)) == 5
    assert tested(stored(second, with_folds(8, newer=True), init_from=first)) == 5
    assert tested(stored(third, with_folds(9), init_from=second)) == 5
    assert tested(trainer_of(with_folds(9, newer=True), third)) == 5
    source = heddle.load_graph(with_folds(9))
    fresh = training_data(settings_of(), source)
    left = without_trained_rows(fresh, load_checkpoint(third / BEST)[0])
    assert [len(data.examples.rows["test"]) for data in (fresh, left)] == [9, 5]


@pytest.mark.parametrize(
    "question",
    [{"node": "user", "forecast": {"of": "buys", "aggregate": "count"}}, {"edge": "buys"}],
)
def test_a_forecast_is_not_tested_on_dates_that_an_earlier_run_learned(tmp_path, question):
    def dated(valid):
        split = {"by": "time", "valid": valid, "test": valid + 30}
        return spec(question | {"horizon": 30, "split": split}, time="t")

    stored(tmp_path, dated(130))
    newer = stored(tmp_path / "newer", dated(160), init_from=tmp_path)
    assert not any("trained on" in note for note in newer.pipeline.dataset.notes)
    for old_run, valid in ((tmp_path, 115), (tmp_path / "newer", 130)):
        with pytest.raises(HeddleError, match=r"learned the outcomes of all \d+ valid rows"):
            trainer_of(dated(valid), old_run)


@pytest.mark.parametrize("name", cases.FIRST)
def test_a_run_of_format_1_is_taken_whole(tmp_path, name):
    shutil.unpack_archive(RELEASED / "runs" / f"{name}.zip", tmp_path)
    description, weights = load_checkpoint(tmp_path / BEST)
    tables = with_static_edges(name, tmp_path / "tables") if "timed" in name else TABLES
    path = cases.data_path(name, tables)
    data = replace(description.settings.data, path=str(path), cache_dir=None)
    settings = replace(description.settings, data=data, init_from=str(tmp_path), run_dir=None)
    reader = open_reader(data)
    trainer = build_trainer(settings, training_data(settings, reader))
    taken = dict(trainer.module.state_dict())
    if "regression_timed" in name:  # The labels of earlier events are a new input.
        taken = {key: value for key, value in taken.items() if ".edge_terms." not in key}
    torch.testing.assert_close(taken, dict(weights), rtol=0, atol=0)
    unrecorded = not name.startswith(("node", "unsupervised"))
    assert ["does not record" in warning for warning in overlaps(trainer)] == [True] * unrecorded
