"""Real offline runs, read back."""

import json
import signal
import sys
from contextlib import closing, suppress
from dataclasses import asdict
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import heddle
from heddle.reporting.trackers import open_trackers
from heddle.runtime.errors import HeddleError, Stopped
from heddle.settings import TrackingSettings
from tests.helpers import python
from tests.shop import write_shop


def train(folder, **settings):
    return heddle.train(
        write_shop(folder), run_dir=folder / "run", **{"trainer.epochs": 3} | settings
    )


def wandb_files(run):
    return sorted(run.run_dir.glob("wandb/offline-run-*/*.wandb"))


def leet(*arguments):
    result = python("-m", "wandb", "leet", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_both_dashboards_get_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "from-the-environment")
    keys = {
        "tracking.group": "my-group",
        "tracking.tags": ["my-tag"],
        "tracking.log_checkpoint": True,
    }
    run = train(tmp_path, tracking=["wandb", "tensorboard"], **keys)
    (file,) = wandb_files(run)
    stored = json.loads(leet("summary", file))
    assert stored["summary"]["test/accuracy"] == run.summary["test"]["accuracy"]
    assert (
        stored["config"]["trainer"]["epochs"] == 3 and stored["project"] == "from-the-environment"
    )
    logged = {"train/lr", "speed/edges_per_second", "time/sampling_ms", "memory/peak_gb"}
    assert logged <= stored["summary"].keys()
    (table,) = file.parent.glob("files/media/table/confusion_matrix*")
    assert sum(sum(row[1:]) for row in json.loads(table.read_text())["data"]) == 30
    assert all(text in file.read_bytes() for text in (b"my-group", b"my-tag", b"best.pt"))

    records = map(json.loads, (run.run_dir / "metrics.jsonl").read_text().splitlines())
    losses = [record["train/loss"] for record in records if "train/loss" in record]
    events = EventAccumulator(str(run.run_dir / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx(losses) and len(losses) == 3


def test_a_resumed_link_run_keeps_its_id_and_logs_ranks(tmp_path):
    train(tmp_path, task="link_prediction", **{"trainer.epochs": 1, "report.enabled": False})
    first, second = wandb_files(train(tmp_path, task="link_prediction", resume=True))
    assert first.name == second.name
    assert list(second.parent.glob("files/media/table/rank_histogram*"))


def test_online_without_a_key_neither_prompts_nor_connects(tmp_path, monkeypatch, caplog):
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    run = train(tmp_path, **{"tracking.mode": "online", "report.enabled": False})
    assert len(wandb_files(run)) == 1 and "no API key" in caplog.text


@pytest.mark.slow
def test_online_finds_the_key_that_wandb_login_stored(tmp_path, monkeypatch):
    """In a new process, since wandb reads its settings once. No run is started."""
    script = """
from pathlib import Path
from unittest import mock
import wandb
from wandb.sdk.lib.wbauth import write_netrc_auth
from heddle.reporting.wandb_tracker import WandbTracker
from heddle.settings import TrackingSettings

def mode():
    with mock.patch("wandb.init") as init:
        WandbTracker(Path(), {"tracking": vars(TrackingSettings(mode="online"))})
    return init.call_args.kwargs["mode"]

before = mode()
write_netrc_auth(host=wandb.Settings().base_url, api_key="0" * 40)
print(before, mode())
"""
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    result = python("-c", script, cwd=tmp_path, NETRC=tmp_path / "netrc", WANDB_CONFIG_DIR=tmp_path)
    assert result.stdout == "offline online\n", result.stderr


def exit_code_after(error, folder):
    config = {"tracking": asdict(TrackingSettings(wandb=True))}
    with (
        mock.patch("wandb.init") as init,
        suppress(type(error) if error else ()),
        closing(open_trackers(folder, config, range(1), "loss")),
    ):
        if error:
            raise error
    return init.return_value.finish.call_args.kwargs["exit_code"]


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (None, 0),
        (RuntimeError(), 1),
        (HeddleError(), 2),
        (KeyboardInterrupt(), 130),
        (Stopped("", signal.SIGTERM), 143),
    ],
)
def test_wandb_gets_the_exit_code(tmp_path, error, code):
    assert exit_code_after(error, tmp_path) == code
    try:
        raise MemoryError
    except MemoryError:  # The caller tries again after an earlier failure.
        assert exit_code_after(error, tmp_path) == code


def test_a_diverged_run_reaches_wandb_as_failed(tmp_path):
    with mock.patch("wandb.init") as init, pytest.raises(HeddleError, match=r"trainer\.lr"):
        train(tmp_path, **{"trainer.lr": 1e30})
    init.return_value.finish.assert_called_once_with(exit_code=2)


def test_a_failing_tracker_costs_one_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert train(tmp_path, tracking="tensorboard", **{"report.enabled": False}).summary["test"]
    assert caplog.text.count("pip install tensorboard") == 1
