import functools
import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from filelock import FileLock
from pyarrow import parquet

import heddle
from heddle.engine.checkpoint import BEST, read_tensors, write_tensors
from heddle.runtime.errors import HeddleError
from heddle.training.trainer import Trainer
from tests.helpers import ROOT
from tests.shop import shop_frames, write_shop

SETTINGS = {
    "tracking": "none",
    "report.enabled": False,
    "model.hidden_channels": 8,
    "sampler.batch_size": 64,
    "sampler.fanouts": 2,
    "sampler.prefetch": 2,
    "trainer.epochs": 5,
    "trainer.checkpoint_steps": 3,
}
VARIANTS = {
    "nodes": {},
    "links": {"task": "link_prediction", "sampler.batch_size": 256},
    "averaged": {"trainer.average": 0.9, "trainer.log_every": 3},
    "accumulated": {
        "sampler.batch_size": 32,
        "trainer.accumulate": 2,
        "trainer.optimizer": "adamw",
        "trainer.weight_decay": 0.1,
        "trainer.grad_clip": 0.1,
        "trainer.warmup_steps": 14,
    },
    "sgd": {"trainer.optimizer": "sgd"},
}


class Crash(Exception):
    pass


def train(path, folder, **settings):
    return heddle.train(path, run_dir=folder, **SETTINGS | settings)


def crash_at(step, monkeypatch, *arguments, **settings):
    real = Trainer.train_step

    def failing(trainer, batch):
        if trainer.progress.step == step:
            raise Crash
        return real(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Trainer, "train_step", failing)
        train(*arguments, **settings)


def assert_same_run(a, b):
    for name in ("last.pt", "best.pt"):
        first, second = (read_tensors(run / "checkpoints" / name)["weights"] for run in (a, b))
        assert all(torch.equal(first[key], second[key]) for key in first)
    first, second = map(logged, (a, b))
    assert first == second and first


def logged(folder):
    """Without what depends on the clock or the machine."""
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    passing = ("time/", "speed/", "memory/")
    return [{k: v for k, v in record.items() if not k.startswith(passing)} for record in records]


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_shop(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="module")
def whole(path):
    """The folder of an unbroken run of each of VARIANTS, trained once."""
    return functools.cache(lambda name: train(path, path.parent / name, **VARIANTS[name]).run_dir)


@pytest.fixture
def finished(whole, tmp_path):
    return shutil.copytree(whole("nodes"), tmp_path / "run")


@pytest.mark.parametrize(
    ("variant", "step", "damaged"),
    [
        ("nodes", 1, False),
        ("nodes", 5, False),
        ("nodes", 11, False),
        ("nodes", 11, True),
        ("links", 1, False),
        ("links", 11, False),
        ("links", 11, True),
        ("averaged", 11, False),
        ("accumulated", 11, False),
        ("sgd", 11, False),
    ],
)
def test_a_crashed_run_ends_as_an_unbroken_one(
    path, whole, tmp_path, monkeypatch, variant, step, damaged
):
    crash_at(step, monkeypatch, path, tmp_path, **VARIANTS[variant])
    if damaged:
        last = tmp_path / "checkpoints" / "last.pt"
        last.write_bytes(last.read_bytes()[:5000])
    train(path, tmp_path, resume=True, **VARIANTS[variant])
    assert_same_run(whole(variant), tmp_path)


@pytest.mark.parametrize(
    ("crash", "every", "epochs", "released"),
    [(15, 9, 2, False), (15, 9, 2, True), (11, 6, 1, False), (5, 100, 1, False)],
)
def test_the_summary_describes_a_best_model_that_was_ahead_of_the_state(
    path, tmp_path, monkeypatch, crash, every, epochs, released
):
    settings = {"trainer.checkpoint_steps": every, "trainer.metric": "loss"}
    crash_at(crash, monkeypatch, path, tmp_path, **settings)
    stored = read_tensors(tmp_path / BEST)
    assert stored["step"] == crash // 4 * 4 > crash // every * every
    if released:  # As format 1 is migrated, which did not store the step.
        write_tensors(tmp_path / BEST, stored | {"step": None})
    run = train(path, tmp_path, resume=True, **settings, **{"trainer.epochs": epochs})
    assert run.predict().equals(parquet.read_table(tmp_path / "predictions.parquet"))
    for split, measured in run.evaluate().items():
        assert run.summary[split] == pytest.approx(measured)
    assert released or run.summary["best_epoch"] * 4 == read_tensors(tmp_path / BEST)["step"]


def test_a_run_that_resumes_with_no_step_left_is_validated(path, tmp_path, monkeypatch):
    crash_at(3, monkeypatch, path, tmp_path)
    run = train(path, tmp_path, resume=True, **{"trainer.max_steps": 2})
    assert run.summary["valid"] == pytest.approx(run.evaluate()["valid"])


@pytest.mark.parametrize("gone", [(), ("summary.json", "metrics.jsonl")])
@pytest.mark.parametrize("settings", [{}, {"model": "mlp"}])
def test_a_finished_run_without_its_state_is_not_trained_again(path, finished, gone, settings):
    for name in ("checkpoints/last.pt", "checkpoints/previous.pt", *gone):
        (finished / name).unlink()
    before = contents(finished)
    with pytest.raises(HeddleError, match="is finished"):
        train(path, finished, resume=True, **settings)
    assert contents(finished) == before


def test_an_older_state_cannot_undo_a_finished_run(path, whole, finished):
    (finished / "checkpoints" / "last.pt").unlink()
    before = contents(finished)
    with pytest.raises(HeddleError, match="finished at step 20"):
        train(path, finished, resume=True, **{"trainer.epochs": 1})
    with pytest.raises(HeddleError, match=r"model\.kind was rgcn"):
        train(path, finished, resume=True, model="mlp")
    assert contents(finished) == before
    train(path, finished, resume=True)
    assert_same_run(whole("nodes"), finished)


def test_only_the_same_run_starts_again_over_an_unfinished_model(path, tmp_path, monkeypatch):
    crash_at(5, monkeypatch, path, tmp_path, **{"trainer.checkpoint_steps": None})
    before = contents(tmp_path)
    with pytest.raises(HeddleError, match=r"model\.kind was rgcn"):
        train(path, tmp_path, resume=True, model="mlp")
    assert contents(tmp_path) == before


def test_no_summary_outlives_its_model(path, finished, monkeypatch):
    crash_at(25, monkeypatch, path, finished, resume=True, **{"trainer.epochs": 9})
    assert read_tensors(finished / BEST)["step"] == 24
    with pytest.raises(HeddleError, match="Finish the run"):
        _ = heddle.Run(finished).summary


def test_a_lost_best_model_is_chosen_anew(path, finished, caplog):
    (finished / BEST).write_bytes(b"PK")
    run = train(path, finished, resume=True)
    assert "chosen anew" in caplog.text
    assert run.summary["valid"] == pytest.approx(run.evaluate()["valid"])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_state(path, tmp_path, number):
    folder = tmp_path / "parts"
    long = {"trainer.patience": None, "trainer.checkpoint_steps": None, "trainer.epochs": 10_000}
    overrides = [f"{k}={json.dumps(v).strip(chr(34))}" for k, v in (SETTINGS | long).items()]
    command = [sys.executable, ROOT / "train.py", "data=tables", f"data.path={path}", *overrides]
    with subprocess.Popen(
        [*command, f"run_dir={folder}"], stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            while job.poll() is None and not (folder / "checkpoints" / "best.pt").exists():
                time.sleep(0.05)
            job.send_signal(number)
            errors = job.communicate(timeout=120)[1]
        finally:
            job.kill()
    assert job.returncode == 128 + number and "resume=true" in errors, errors
    step = json.loads(read_tensors(folder / "checkpoints" / "last.pt")["meta"])["progress"]["step"]
    ending = long | {"trainer.epochs": step // 4 + 2}
    train(path, folder, resume=True, **ending)
    train(path, tmp_path / "whole", **ending)
    assert_same_run(tmp_path / "whole", folder)


def test_another_model_other_data_and_a_live_run_are_refused(path, finished, tmp_path):
    folder, frames = finished, shop_frames()
    with pytest.raises(HeddleError, match=r"model\.dropout was 0\.5 and is now 0\.1"):
        train(path, folder, resume=True, **{"model.dropout": 0.1})
    with FileLock(folder / ".lock"), pytest.raises(HeddleError, match="still going"):
        train(path, folder, resume=True)
    with pytest.raises(HeddleError, match="not by a run"):
        train(path, tmp_path, resume=True)
    frames["orders.csv"] = frames["orders.csv"][1:]
    with pytest.raises(HeddleError, match="the data differs in its graph"):
        train(write_shop(tmp_path, frames), folder, resume=True)


def test_a_full_disk_costs_no_checkpoint(path, whole, tmp_path, monkeypatch):
    folder = tmp_path / "run"
    crash_at(7, monkeypatch, path, folder)

    def fail(_, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(HeddleError, match="Is the disk full"):
        patch.setattr(torch, "save", fail)
        train(path, folder, resume=True)
    train(path, folder, resume=True)
    assert_same_run(whole("nodes"), folder)
