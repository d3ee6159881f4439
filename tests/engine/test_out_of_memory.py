"""Running out of memory gives advice. Each error here is the one that its library really raises."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest
import torch

import heddle
from heddle import cli
from heddle.engine.out_of_memory import memory_advice
from heddle.predict.predictor import Predictor
from heddle.reporting.trackers import MetricsFile
from heddle.runtime.errors import HeddleError
from heddle.training.trainer import Trainer
from tests.commands import command, quick
from tests.shop import write_shop

TOO_MUCH = 2**60


def in_torch(*_, **__):
    torch.empty(TOO_MUCH, dtype=torch.uint8)


def in_duckdb():
    with duckdb.connect(config={"memory_limit": "2MB", "temp_directory": ""}) as connection:
        connection.execute("SELECT list(range) FROM range(10000000)").fetchall()


def blamed_on_a_file():
    try:
        pa.allocate_buffer(TOO_MUCH)
    except pa.ArrowException as error:
        raise HeddleError("The file cannot be read.") from error


@pytest.mark.parametrize(
    "allocate",
    [
        in_torch,
        in_duckdb,
        blamed_on_a_file,
        lambda: bytearray(TOO_MUCH),
        lambda: np.empty(TOO_MUCH, np.uint8),
        lambda: pa.allocate_buffer(TOO_MUCH),
    ],
)
def test_each_librarys_error_becomes_advice(allocate):
    advice = r"ran out of memory.*sampler\.batch_size"
    with pytest.raises(HeddleError, match=advice), memory_advice("training"):
        allocate()


def test_another_error_is_left_alone():
    with pytest.raises(RuntimeError, match="must match"), memory_advice("training"):
        torch.ones(2) + torch.ones(3)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = write_shop(tmp_path_factory.mktemp("shop"))
    command("train", *quick(path), "run_dir=run", cwd=path.parent)
    return path


def test_training_and_its_trackers_end_with_status_2(path, tmp_path, monkeypatch):
    statuses = []
    monkeypatch.setattr(Trainer, "train_step", in_torch)
    monkeypatch.setattr(MetricsFile, "close", lambda _, status: statuses.append(status))
    for sweep in ([], ["-m"]):
        errors = command("train", *sweep, *quick(path), cwd=tmp_path, status=2).stderr
        assert "ran out of memory" in errors and "Traceback" not in errors
    assert statuses == [2, 2]


@pytest.mark.parametrize("place", [(Predictor, "_load"), (torch, "load")])
def test_prediction_gives_advice(path, monkeypatch, place):
    run = heddle.Run(path.parent / "run")
    monkeypatch.setattr(*place, in_torch)
    for ask in (run.predict, run.evaluate, lambda: run.embed("maker")):
        with pytest.raises(HeddleError, match=r"ran out of memory.*ids="):
            ask()
    assert "ran out of memory" in command("predict", f"run_dir={run.run_dir}", status=2).stderr


def test_the_other_commands_give_advice(monkeypatch):
    monkeypatch.setattr(cli.comparison, "find_runs", in_torch)
    assert "ran out of memory" in command("compare", "runs", status=2).stderr
