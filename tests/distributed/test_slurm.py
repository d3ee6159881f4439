"""The SLURM script near its time limit, with stand-ins for SLURM's commands and for training."""

import os
import subprocess

import pytest

from tests.helpers import ROOT

STAND_INS = {
    "scontrol": 'if [ "$1" = show ]; then echo first; else echo "scontrol $*" >> log; fi',
    "scancel": 'echo "scancel $*" >> log; kill -TERM "$(cat pid)"',
    "srun": 'shift 3; SLURM_NODEID=0 exec "$@"',
    # Its parent is the batch script, which it warns of the time limit as SLURM would.
    "python": """
        echo "$*" | grep -o 'run_dir.*' >> log
        echo $$ > pid
        trap 'sleep 0.2; echo saved >> log; exit $STATUS' TERM
        [ -z "$OUT_OF_TIME" ] && exit $STATUS
        if [ "$OUT_OF_TIME" = preempted ]; then kill -TERM $PPID $$; else kill -USR1 $PPID; fi
        for _ in $(seq 300); do sleep 0.1; done
    """,
}
FIRST, LATER = (f"run_dir=runs/slurm-77 resume={resume}" for resume in ("false", "true"))
STOPS, REQUEUES = ["scancel --signal=TERM 77", "saved"], ["scontrol requeue 77"]


@pytest.mark.parametrize(
    ("out_of_time", "status", "restarts", "log"),
    [
        ("yes", 1, 0, [FIRST, *STOPS, *REQUEUES]),
        ("yes", 1, 19, [LATER, *STOPS, *REQUEUES]),
        ("yes", 1, 20, [LATER, *STOPS]),
        ("yes", 0, 0, [FIRST, *STOPS]),  # The run ended just in time.
        ("preempted", 1, 0, [FIRST, "saved"]),  # SLURM requeues this one itself.
        ("", 2, 0, [FIRST]),
        ("", 0, 1, [LATER]),
    ],
)
def test_only_a_run_that_the_time_limit_stops_is_requeued(
    tmp_path, out_of_time, status, restarts, log
):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PYTHON": tmp_path / "python",
        "OUT_OF_TIME": out_of_time,
        "STATUS": status,
        "SLURM_JOB_ID": 77,
        "SLURM_JOB_NODELIST": "first",
        "SLURM_JOB_NUM_NODES": 1,
        "SLURM_CPUS_PER_TASK": 1,
        "SLURM_SUBMIT_DIR": ROOT,
        "SLURM_RESTART_COUNT": restarts,
    }
    script = ROOT / "scripts" / "launch_slurm.sbatch"
    assert "#SBATCH --signal=B:USR1@" in script.read_text()
    job = subprocess.run([script], cwd=tmp_path, env={k: str(v) for k, v in env.items()})
    assert (job.returncode, (tmp_path / "log").read_text().splitlines()) == (status, log)
