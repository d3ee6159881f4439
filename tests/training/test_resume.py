import json
import signal
import subprocess
import sys
import time

import pytest
import torch
from filelock import FileLock

import heddle
from heddle.errors import HeddleError
from heddle.inference.checkpoint import read_tensors
from heddle.training.trainer import Trainer
from tests.helpers import ROOT
from tests.shop import shop_frames, write_shop

SETTINGS = {
    "tracking": "none",
    "report.enabled": False,
    "sampler.batch_size": 64,
    "sampler.fanouts": 2,
    "sampler.prefetch": 2,
    "trainer.epochs": 5,
    "trainer.checkpoint_steps": 3,
}


def train(path, folder, **settings):
    return heddle.train(path, run_dir=folder, **SETTINGS | settings)


def crash_at(step, monkeypatch, *arguments, **settings):
    real = Trainer.train_step

    def failing(trainer, batch):
        if trainer.progress.step == step:
            raise MemoryError
        return real(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Trainer, "train_step", failing)
        train(*arguments, **settings)


def assert_same_run(a, b):
    for name in ("last.pt", "best.pt"):
        first, second = (read_tensors(run / "checkpoints" / name)["weights"] for run in (a, b))
        assert all(torch.equal(first[key], second[key]) for key in first)
    logs = [map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) for run in (a, b)]
    first, second = ([r for r in log if "train/loss" not in r] for log in logs)
    assert first == second and first


@pytest.mark.parametrize("task", ["auto", "link_prediction"])
@pytest.mark.parametrize(("step", "damaged"), [(1, False), (11, False), (11, True)])
def test_a_crashed_run_ends_as_an_unbroken_one(tmp_path, monkeypatch, task, step, damaged):
    path = write_shop(tmp_path)
    train(path, tmp_path / "whole", task=task)
    crash_at(step, monkeypatch, path, tmp_path / "parts", task=task)
    if damaged:
        last = tmp_path / "parts" / "checkpoints" / "last.pt"
        last.write_bytes(last.read_bytes()[:5000])
    train(path, tmp_path / "parts", task=task, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_state(tmp_path, number):
    path, folder = write_shop(tmp_path), tmp_path / "parts"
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


def test_another_model_other_data_and_a_live_run_are_refused(tmp_path):
    path, folder, frames = write_shop(tmp_path), tmp_path / "run", shop_frames()
    train(path, folder)
    with pytest.raises(HeddleError, match=r"model\.dropout was 0\.5 and is now 0\.1"):
        train(path, folder, resume=True, **{"model.dropout": 0.1})
    with FileLock(folder / ".lock"), pytest.raises(HeddleError, match="still going"):
        train(path, folder, resume=True)
    with pytest.raises(HeddleError, match="not by a run"):
        train(path, tmp_path, resume=True)
    frames["orders.csv"] = frames["orders.csv"][1:]
    with pytest.raises(HeddleError, match="the data differs in its graph"):
        train(write_shop(tmp_path, frames), folder, resume=True)


def test_a_full_disk_costs_no_checkpoint(tmp_path, monkeypatch):
    path, folder = write_shop(tmp_path), tmp_path / "run"
    crash_at(7, monkeypatch, path, folder)

    def fail(_, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(HeddleError, match="Is the disk full"):
        patch.setattr(torch, "save", fail)
        train(path, folder, resume=True)
    train(path, folder, resume=True)
    train(path, tmp_path / "whole")
    assert_same_run(tmp_path / "whole", folder)
