"""scripts/check_gpu.sh, with a stand-in for Python, and the test option that it relies on."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.helpers import ROOT, python

STAND_IN = f"""#!{sys.executable} -S
import os, sys, time

def stuck_in_a_kernel():
    time.sleep(60)

command = " ".join(sys.argv[1:])
print("ran", command)
if os.environ["HANGS"] in command:
    stuck_in_a_kernel()
sys.exit(os.environ["FAILS"] in command)
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")


def check(folder, *parts, hangs="nothing", fails="nothing", limit=570):
    (stand_in := folder / "python").write_text(STAND_IN)
    stand_in.chmod(0o755)
    results = folder / "out" / "results.txt"
    env = os.environ | {
        "HANGS": hangs,
        "FAILS": fails,
        "LIMIT": str(limit),
        "RESULTS": str(results),
    }
    command = [ROOT / "scripts" / "check_gpu.sh", stand_in, *parts]
    job = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert job.stdout == results.read_text()
    return job.returncode, job.stdout


def test_training_comes_first_then_parallel_tests_then_timings(tmp_path):
    status, output = check(tmp_path)
    steps = "train.py devices=gpu", "predict.py devices=gpu", "-n logical", "gpu.py steps"
    places = [output.index(step) for step in (*steps, "gpu.py kernels")]
    assert status == 0 and places == sorted(places)


@pytest.mark.parametrize("fails", ["train.py devices=gpu", "- bfloat16"])
def test_a_failure_stops_no_later_part(tmp_path, fails):
    status, output = check(tmp_path, "train", "tiles", fails=fails)
    summary = output.partition("== Summary")[2]
    assert status == 1 and "train: FAILED" in summary and "tiles: passed" in summary


def test_a_missing_package_stops_only_the_part_that_needs_it(tmp_path):
    status, output = check(tmp_path, "tests", "kernels", fails="xdist")
    assert status == 1 and "tests: FAILED" in output and "kernels: passed" in output
    assert "-m pytest" not in output


def test_training_goes_without_a_report_where_that_lacks_a_package(tmp_path):
    assert "report.enabled=true" in check(tmp_path, "train")[1]
    status, output = check(tmp_path, "train", fails="lightgbm")
    assert status == 0 and "report.enabled=false" in output and "no report" in output


@pytest.mark.slow
def test_the_bundled_graph_needs_only_the_common_packages(tmp_path):
    absent = ["duckdb", "wandb", "bs4", "lightgbm", "matplotlib", "sklearn", "torch_geometric"]
    program = f"import sys; sys.modules |= dict.fromkeys({absent}); from heddle import cli; cli."
    keys = "tracking=none", "report.enabled=false", "trainer.max_steps=2", "data.cache_dir=cache"
    for command, *own in (("train()", *keys), ("predict()", "output=scores.parquet")):
        job = python("-c", program + command, "run_dir=run", *own, cwd=tmp_path)
        assert job.returncode == 0, job.stderr
    assert (tmp_path / "scores.parquet").exists()


def test_a_part_that_hangs_shows_where(tmp_path):
    status, output = check(tmp_path, "tests", hangs="-m pytest", limit=3)
    assert status == 1 and "stuck_in_a_kernel" in output and "tests: RAN OUT OF TIME" in output


@pytest.mark.slow
def test_a_killed_test_run_has_shown_its_failures(tmp_path):
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path)
    (tmp_path / "test_two.py").write_text(
        "import os\n"
        "def test_wrong(): assert 2 + 2 == 5\n"
        f"def test_killed(): os.kill(os.getpid(), {int(signal.SIGKILL)})\n"
    )
    job = python("-m", "pytest", "--failures-at-once", cwd=tmp_path)
    assert job.returncode == -signal.SIGKILL and "assert (2 + 2) == 5" in job.stdout
