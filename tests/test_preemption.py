"""Jobs that are preempted, under submitit's own signal handlers and its local executor."""

import json
import signal

import pytest

from heddle.runtime.errors import Stopped
from heddle.training.trainer import Trainer
from tests.helpers import ROOT, python
from tests.shop import write_shop
from tests.training.test_resume import SETTINGS, assert_same_run, train

# Each Python process starts with this. A job then gets what SLURM sends on preemption: SIGTERM
# first, and then the warning.
PREEMPTS = """
import os
import signal

if "SUBMITIT_LOCAL_JOB_ID" in os.environ:
    from heddle.training.trainer import Trainer

    real = Trainer.train_step

    def preempted(trainer, batch):
        step = trainer.progress.step
        with open("steps", "a") as steps:
            print(step, os.getpid(), file=steps)
        if number := {3: signal.SIGTERM, 6: signal.SIGUSR2}.get(step):
            signal.raise_signal(number)
        return real(trainer, batch)

    Trainer.train_step = preempted
"""


@pytest.mark.slow
def test_a_preempted_job_saves_and_resumes_its_own_folder(tmp_path):
    path, settings = write_shop(tmp_path), SETTINGS | {"trainer.checkpoint_steps": 1000}
    (tmp_path / "sitecustomize.py").write_text(PREEMPTS)
    overrides = [f"{key}={value}" for key, value in settings.items()]
    sweep = "-m", "hydra/launcher=submitit_local", "hydra.launcher.timeout_min=60", "run_dir=sweep"
    result = python(
        *(ROOT / "train.py", *sweep, "data=tables", f"data.path={path}", *overrides),
        cwd=tmp_path,
        PYTHONPATH=f"{ROOT}:{tmp_path}",
    )
    assert result.returncode == 0, result.stderr
    whole = train(path, tmp_path / "whole", **settings)
    steps, jobs = zip(*map(str.split, (tmp_path / "steps").read_text().splitlines()), strict=True)
    assert list(map(int, steps)) == list(range(whole.summary["steps"]))  # None is taken twice.
    assert len(set(jobs[:7])) == 1 and jobs[7] != jobs[6]
    summary = json.loads((tmp_path / "sweep" / "0" / "summary.json").read_text())
    assert summary["test"] == pytest.approx(whole.summary["test"], abs=1e-5)


def test_the_warning_stops_any_run_with_its_state_saved(tmp_path, monkeypatch):
    path, real = write_shop(tmp_path), Trainer.train_step

    def warned(trainer, batch):
        if trainer.progress.step == 1:
            signal.raise_signal(signal.SIGUSR2)
        return real(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(Stopped, match="at step 2") as stop:
        patch.setattr(Trainer, "train_step", warned)
        train(path, tmp_path / "parts")
    assert stop.value.signal == signal.SIGUSR2
    assert (tmp_path / "parts" / "checkpoints" / "last.pt").exists()
    train(path, tmp_path / "parts", resume=True)
    train(path, tmp_path / "whole")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
