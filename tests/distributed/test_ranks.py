"""Real `torchrun` jobs on CPU ranks, over loopback."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import pandas as pd
import psutil
import pytest
import torch

import heddle
from heddle.engine.checkpoint import read_tensors
from heddle.engine.devices import find_gpu
from heddle.runtime.errors import HeddleError
from heddle.runtime.ranks import ALONE, Ranks
from heddle.runtime.threads import core_budget
from tests.distributed.rank_program import outcome
from tests.helpers import ROOT, python
from tests.jobs import JOBS
from tests.shop import SPEC, shop_frames, write_shop
from tests.training.test_resume import assert_same_run

pytestmark = pytest.mark.slow

PROGRAM = ROOT / "tests" / "distributed" / "rank_program.py"
LOOPBACK = (
    "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --rdzv-conf=is_host=1 --local-addr=127.0.0.1"
)
QUICK = "devices=cpu tracking=none report.enabled=false sampler.batch_size=32 sampler.fanouts=2"


@contextmanager
def started(*command, cwd, **env):
    shared = {"PYTHONPATH": ROOT, "PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": "lo"}
    env = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"} | shared | env
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": cwd}
    with subprocess.Popen(
        list(map(str, command)), env={k: str(v) for k, v in env.items()}, **options
    ) as job:
        try:
            yield job
        finally:
            if job.poll() is None:  # It hangs. torchrun's ranks would outlive a kill of it alone.
                for process in (*psutil.Process(job.pid).children(recursive=True), job):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


def finished(job, seconds=240):
    out, errors = job.communicate(timeout=seconds)
    return subprocess.CompletedProcess(job.args, job.returncode, out, errors)


def torchrun(*arguments, cwd, ranks=2, restarts=0, seconds=240, **env):
    options = *LOOPBACK.split(), f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"
    with started(
        sys.executable, "-m", "torch.distributed.run", *options, *arguments, cwd=cwd, **env
    ) as job:
        return finished(job, seconds)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    result = torchrun(PROGRAM, "every_job", folder, cwd=folder)
    assert result.returncode == 0, result.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("job", JOBS)
def test_two_ranks_stay_equal_and_give_the_weights_of_one(outcomes, job):
    """Also where a rank has no items, or lacks a relation or an embedding table in a step."""
    (first, second), (weights, metrics) = (found[job] for found in outcomes), outcome(job, ALONE)
    torch.testing.assert_close(first[0], second[0], atol=0, rtol=0)
    torch.testing.assert_close(first[0], weights, atol=2e-6, rtol=0)
    for found in (first, second):
        assert found[1] == pytest.approx(metrics, abs=1e-4, nan_ok=True)


def test_4097_seeds_on_four_ranks(tmp_path):
    frames = shop_frames(4097 + 103)
    frames["customers.csv"]["fold"] = ["train"] * 4097 + ["valid"] * 103
    path = write_shop(tmp_path, frames, SPEC | {"predict": SPEC["predict"] | {"split": "fold"}})
    overrides = "sampler.batch_size=1024", "trainer.epochs=1", "model.num_layers=1", "run_dir=run"
    data = "data=tables", f"data.path={path}", *QUICK.split()
    result = torchrun(PROGRAM, "counted", tmp_path, *data, *overrides, cwd=tmp_path, ranks=4)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Building the graph") <= 1
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(4)]
    assert [rank["steps"] for rank in ranks] == [[4096, 1]] * 4
    assert {rank["threads"] for rank in ranks} <= set(range(1, max(1, core_budget() // 4) + 1))
    # Once for the predictions, and the last 103 once more for validation.
    assert (
        torch.cat([rank["nodes"] for rank in ranks]).bincount().tolist() == [1] * 4097 + [2] * 103
    )
    assert min(len(rank["nodes"]) for rank in ranks) > 1000
    written = pd.read_parquet(tmp_path / "run" / "predictions.parquet")
    pd.testing.assert_frame_equal(written, heddle.Run(tmp_path / "run").predict().to_pandas())


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Overrides, and the folder of their undisturbed run through the script for one host."""
    folder = tmp_path_factory.mktemp("whole")
    path = write_shop(folder / "my shop")
    overrides = ["data=tables", f"data.path={path}", *QUICK.split(), "trainer.checkpoint_steps=3"]
    overrides += [
        "trainer.epochs=50",
        "trainer.patience=2",
        "trainer.lr=0.2",
        "trainer.metric=loss",
    ]
    extras = "tracking=wandb", "report.enabled=true", "report.mlp=true"
    script = ROOT / "scripts" / "launch_multi_gpu.sh"
    with started(script, *overrides, *extras, cwd=folder, NPROC=2) as launched:
        result = finished(launched)
    assert result.returncode == 0, result.stderr
    (whole,) = (folder / "runs").iterdir()
    return overrides, whole, result


def test_the_ranks_share_one_folder_one_tracked_run_and_one_output(job):
    _, whole, result = job
    summary = json.loads((whole / "summary.json").read_text())
    assert summary["ranks"] == 2 and json.loads(result.stdout)["test"] == summary["test"]
    assert 8 < summary["steps"] < 200, "patience stops both ranks"
    assert len(list(whole.glob("wandb/offline-run-*"))) == 1 and (whole / "report.html").exists()
    assert result.stderr.count("Report: ") == 1


def test_two_hosts_that_share_no_folder_outlive_a_dead_rank(job, tmp_path):
    overrides, whole, _ = job
    script, hosts = ROOT / "scripts" / "launch_multi_node.sh", [tmp_path / "0", tmp_path / "1"]
    env = {"NNODES": 2, "NPROC": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with ExitStack() as stack:
        jobs = []
        for number, host in enumerate(hosts):
            host.mkdir()
            own = {"NODE_RANK": number, "MAX_RESTARTS": 2, "cwd": host}
            jobs.append(
                stack.enter_context(started(script, *overrides, "run_dir=run", **own, **env))
            )
        while not (hosts[0] / "run" / "checkpoints" / "last.pt").exists():
            assert jobs[0].poll() is None, finished(jobs[0]).stderr
        psutil.Process(jobs[1].pid).children()[0].kill()
        results = list(map(finished, jobs))
    assert [r.returncode for r in results] == [0, 0], [r.stderr for r in results]
    assert "Continuing from step" in results[0].stderr and not list(hosts[1].iterdir())
    assert_same_run(whole, hosts[0] / "run")


@pytest.mark.parametrize(("step", "resumes_at"), [(1, 0), (7, 6)])
def test_a_restart_continues_in_the_same_folder(job, tmp_path, step, resumes_at):
    overrides, whole, _ = job
    fault = {"FAULT": f"1,{step},SIGKILL", "restarts": 1}
    result = torchrun(PROGRAM, "disturbed", tmp_path, *overrides, cwd=tmp_path, **fault)
    assert result.returncode == 0, result.stderr
    assert f"Continuing from step {resumes_at}." in result.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    assert_same_run(whole, folder)


def test_a_signal_to_one_rank_stops_both_and_the_run_resumes(job, tmp_path):
    (overrides, whole, _), last = job, tmp_path / "run" / "checkpoints" / "last.pt"
    command = PROGRAM, "disturbed", tmp_path, *overrides, "run_dir=run"
    result = torchrun(*command, cwd=tmp_path, FAULT="1,4,SIGTERM")
    assert result.returncode != 0 and "Stopped at step 5" in result.stderr, result.stderr
    assert json.loads(read_tensors(last)["meta"])["progress"]["step"] == 5

    # Another launch is no restart, so it must ask to resume.
    result = torchrun("-m", "heddle", *overrides, "run_dir=run", cwd=tmp_path, restarts=1)
    assert result.returncode != 0 and "already in use" in result.stderr
    result = python(ROOT / "train.py", *overrides, "run_dir=run", "resume=true", cwd=tmp_path)
    assert result.returncode == 2 and "ranks was 2 and is now 1" in result.stderr
    assert "needs sampler.batch_size=64" in result.stderr

    result = torchrun("-m", "heddle", *overrides, "run_dir=run", "resume=true", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert_same_run(whole, tmp_path / "run")


@pytest.mark.parametrize(
    ("kind", "message"),
    [("SIGKILL", "SIGKILL"), ("full", "ran out of memory"), ("nan", "The loss is nan")],
)
def test_a_dead_or_diverged_rank_ends_the_job_and_keeps_the_checkpoint(
    job, tmp_path, kind, message
):
    command = PROGRAM, "disturbed", tmp_path, *job[0], "run_dir=run"
    result = torchrun(*command, cwd=tmp_path, FAULT=f"1,3,{kind}")
    assert result.returncode != 0 and message in result.stderr, result.stderr
    stored = read_tensors(tmp_path / "run" / "checkpoints" / "last.pt")
    assert json.loads(stored["meta"])["progress"]["step"] == 3


def test_a_sweep_is_refused_under_torchrun(tmp_path):
    result = python(ROOT / "train.py", "-m", "seed=0,1", cwd=tmp_path, RANK=0, WORLD_SIZE=2)
    assert result.returncode == 2 and "without torchrun" in result.stderr


def test_more_ranks_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(HeddleError, match="4 ranks on this host share 2 GPUs"):
        find_gpu(Ranks(0, 4, 0, 4))


def test_the_slurm_script_passes_the_hosts_and_overrides_on(tmp_path):
    """With stand-ins for SLURM's commands and for Python."""
    for name, body in {
        "scontrol": "printf 'first\\nsecond\\n'",
        "srun": 'shift 3; SLURM_NODEID=1 exec "$@"',
        "python": "printf '%s\\n' \"$@\"",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_NODELIST": "x", "JOB_NUM_NODES": 2, "JOB_ID": 77, "CPUS_PER_TASK": 8}
    slurm |= {"SUBMIT_DIR": ROOT, "RESTART_COUNT": 1}
    env = {f"SLURM_{key}": value for key, value in slurm.items()}
    env |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": tmp_path / "python"}
    script = ROOT / "scripts" / "launch_slurm.sbatch"
    with started(script, "data.path=my shop/$x", cwd=tmp_path, **env) as launched:
        words = finished(launched).stdout.splitlines()
    assert "--nnodes 2 --node-rank 1 --master-addr first" in " ".join(words)
    assert words[-3:] == ["run_dir=runs/slurm-77", "resume=true", "data.path=my shop/$x"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduling classes")
def test_ranks_end_cleanly_though_gloos_threads_are_late(tmp_path):
    keys = "data=tables", f"data.path={write_shop(tmp_path)}", "trainer.max_steps=2"
    result = torchrun(PROGRAM.with_name("late_threads.py"), *keys, *QUICK.split(), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("gloo threads at exit: 0") == 2
