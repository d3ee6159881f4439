"""The second process that compiles kernels during a first run."""

import errno
import json
from unittest.mock import Mock

import pytest

from heddle import first_run
from heddle.ops.cpu import usual
from heddle.runtime.helper_process import start_module
from tests.commands import command
from tests.helpers import ROOT, python


@pytest.fixture
def started(tmp_path, monkeypatch):
    """The processes that were started, with an empty cache on two cores."""
    processes = []

    def start(*arguments, **streams):
        processes.append(start_module(*arguments, **streams))
        return processes[-1]

    monkeypatch.setattr(first_run, "start_module", start)
    monkeypatch.setattr(first_run, "core_budget", lambda: 2)
    monkeypatch.setattr(first_run, "memory_limit", lambda: 8e9)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("HEDDLE_CACHE_DIR", str(tmp_path))
    return processes


def run(name="train"):
    with first_run.compiling_ahead(name):
        pass


def test_only_the_first_run_starts_a_process_and_it_ends_with_the_run(started):
    with first_run.compiling_ahead("train"):
        run()  # Another command at the same time.
        assert [process.poll() for process in started] == [None]
    run("predict")
    assert len(started) == 1 and started[0].returncode


def test_a_run_that_fails_at_once_does_not_count_as_the_first(started):
    with pytest.raises(SystemExit), first_run.compiling_ahead("train"):
        raise SystemExit(2)
    run()
    assert len(started) == 2 and all(process.returncode for process in started)


@pytest.mark.parametrize("lacks", ["cores", "threads", "memory", "disk"])
def test_no_process_starts_without_room_for_it(lacks, started, monkeypatch):
    if lacks == "threads":
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
    elif lacks == "disk":
        monkeypatch.setattr("os.mkdir", Mock(side_effect=OSError(errno.ENOSPC, "")))
    else:
        limit = "core_budget" if lacks == "cores" else "memory_limit"
        monkeypatch.setattr(first_run, limit, lambda: 1)
    run()
    assert not started


@pytest.fixture
def run_dir(tmp_path):
    quick = "trainer.max_steps=1", "trainer.evaluate=false", "tracking=none", "devices=cpu"
    command("train", *quick, "run_dir=run", cwd=tmp_path)
    return "run_dir=run"


@pytest.mark.slow
def test_prediction_uses_the_kernels_that_the_process_compiled(run_dir, started, tmp_path):
    with first_run.compiling_ahead("predict"):
        assert started[0].wait() == 0
    bundled, forecast = json.loads(usual.LIST.read_text())["predict"].values()
    assert len([*tmp_path.glob("kernels/*/*")]) == sum(entry in forecast for entry in bundled) > 0
    result = python(ROOT / "predict.py", run_dir, "devices=cpu", "output=a.csv", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert len([*tmp_path.glob("kernels/*/*")]) == len(bundled)


@pytest.mark.parametrize(("cached", "compiled"), [("", "cb"), ("x", "cbyx"), ("a", "cbda")])
def test_the_process_goes_on_only_with_the_kind_of_run_under_way(
    cached, compiled, tmp_path, monkeypatch
):
    order, runs = [], {"bundled": [*"abcd"], "forecast": [*"xbyc"]}
    (tmp_path / "usual.json").write_text(json.dumps({"train": runs}))
    monkeypatch.setattr(usual, "LIST", tmp_path / "usual.json")
    monkeypatch.setattr(usual, "_resolved", lambda name: (Mock(compile=order.append), name))
    monkeypatch.setattr(usual, "_is_cached", lambda _, name: name in cached)
    usual.compile_usual("train")
    assert "".join(order) == compiled


@pytest.mark.slow
def test_the_list_of_usual_kernels_is_current(tmp_path):
    result = python(ROOT / "scripts" / "write_kernel_list.py", tmp_path / "usual.json")
    assert result.returncode == 0, result.stderr
    found, listed = (
        {
            (name, run, str(entry))
            for name, runs in json.loads(path.read_text()).items()
            for run, entries in runs.items()
            for entry in entries
        }
        for path in (tmp_path / "usual.json", usual.LIST)
    )
    assert found == listed, "Run: python scripts/write_kernel_list.py"


def test_the_listed_types_are_read_back_as_they_were_written():
    for entries in json.loads(usual.LIST.read_text())["train"].values():
        for _, *arguments in entries:
            assert [usual.describe(usual.type_of(own)) for own in arguments] == arguments
