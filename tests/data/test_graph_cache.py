"""The cache of graphs stays small and private, and never stops a prediction."""

import errno
import gc
import os
from unittest.mock import Mock

import pytest

import heddle
from heddle.dataset import store
from tests.commands import command, quick
from tests.graphs import random_dataset
from tests.shop import write_shop


def entries(folder):
    return {path.name for path in folder.iterdir() if path.is_dir()}


def cache(folder, source, day=0):
    gc.collect()
    key = store.cache_key(source, day, [])
    return key, store.cached(folder, key, random_dataset)


def test_newer_data_replaces_an_entry_once_nothing_uses_it(tmp_path):
    other, (first, in_use) = cache(tmp_path, "other")[0], cache(tmp_path, "shop", 1)
    source = in_use.graph.source[:3]
    del in_use
    second = cache(tmp_path, "shop", 2)[0]
    assert entries(tmp_path) == {other, first, second}
    del source
    third = cache(tmp_path, "shop", 3)[0]
    assert {path.name for path in tmp_path.iterdir()} == {other, third}


def test_past_the_limit_the_entry_used_longest_ago_goes(tmp_path, monkeypatch):
    keys = [cache(tmp_path, source)[0] for source in "ab"]
    for time, key in enumerate(keys):
        os.utime(tmp_path / key, (time, time))
    size = sum(file.stat().st_size for file in (tmp_path / keys[0]).iterdir())
    monkeypatch.setenv("HEDDLE_CACHE_GB", str(2.5 * size / 1e9))
    kept = {cache(tmp_path, source)[0] for source in "ac"}
    assert entries(tmp_path) == kept
    monkeypatch.setenv("HEDDLE_CACHE_GB", "lots")
    with pytest.raises(heddle.HeddleError, match="HEDDLE_CACHE_GB=lots"):
        cache(tmp_path, "d")


def test_half_built_entries_go_unless_they_are_being_built(tmp_path, monkeypatch):
    monkeypatch.setenv("HEDDLE_CACHE_GB", "0")
    killed, building = (f"{store.cache_key(name, 0, [])}.x1_y.partial" for name in "ab")
    users_own = {"notes.partial", "0" * 32}
    for name in (killed, building, *users_own):
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.npy").write_bytes(b"some")
    _lease = store.Lease(tmp_path / building)
    key = cache(tmp_path, "c")[0]
    assert entries(tmp_path) == {key, building, *users_own}


def test_only_the_owner_can_read_an_entry(tmp_path):
    cache(tmp_path / "graphs", "shop")
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("train", *quick(write_shop(tmp_path)), "data.cache_dir=graphs", "run_dir=run")
    return tmp_path


def test_a_daily_job_keeps_one_graph_beside_that_of_training(shop):
    orders = shop / "orders.csv"
    for _ in range(3):
        gc.collect()
        orders.write_text(orders.read_text() + orders.read_text().splitlines(True)[-1])
        command("predict", "run_dir=run", "output=today.csv")
        assert len(entries(shop / "graphs")) == 2


def test_a_full_disk_does_not_stop_a_prediction(shop, monkeypatch):
    before = entries(shop / "graphs")
    with monkeypatch.context() as patch:
        patch.setattr(store, "save_npy", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
        assert "No space left" in command("predict", "run_dir=run", "output=full.csv").stderr
    assert entries(shop / "graphs") == before
    command("predict", "run_dir=run", "output=cached.csv")
    assert (shop / "full.csv").read_text() == (shop / "cached.csv").read_text()
