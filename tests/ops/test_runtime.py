import errno
import os
import re
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numba
import numpy as np
import pytest
import torch

from heddle.ops.cpu import cache
from heddle.ops.cpu.runtime import ParallelKernel, on_one_thread
from heddle.runtime.files import cache_root
from tests.helpers import ROOT, python

REDUCE = """
import logging, torch
from heddle.ops import segment_reduce
logging.basicConfig(level=logging.INFO)
x, ptr = torch.ones(4000, 32), torch.arange(0, 4001, 4)
def total():
    return int(segment_reduce(x, ptr).numpy().sum())
"""


@pytest.mark.slow
def test_kernels_compile_once_outside_the_package_and_survive_a_damaged_cache(tmp_path):
    def compiles(_=None):
        result = python("-c", REDUCE + "print(total())", HEDDLE_CACHE_DIR=tmp_path)
        assert result.stdout == "128000\n", result.stderr
        return result.stderr.count("Compiling CPU kernels")

    with ThreadPoolExecutor(2) as pool:  # As ranks do, these two start together.
        assert sorted(pool.map(compiles, range(2))) == [0, 1]
    (code,) = tmp_path.glob("kernels/*/*")
    stored = code.read_bytes()
    code.write_bytes(stored[:2000] + bytes(64) + stored[2064:])
    assert code.read_bytes() != stored and compiles() == 1
    code.write_bytes(code.read_bytes()[:40])
    assert [compiles(), compiles()] == [1, 0]


def note_thread(task, tasks, visits, threads):
    visits[task] += tasks
    threads[task] = numba.get_thread_id()


def test_each_task_runs_once_and_small_work_stays_on_one_thread(empty_cache):
    kernel = ParallelKernel(note_thread)

    def threads_used(tasks):
        visits, threads = np.zeros((2, tasks + 1), np.int64)
        kernel(tasks, visits, threads)
        assert visits.tolist() == [tasks] * tasks + [0]
        return len(set(threads[:tasks]))

    usual = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    assert [threads_used(tasks) for tasks in (0, 1, 2 * usual + 1)] == [0, 1, usual]
    with on_one_thread():
        assert threads_used(5) == 1
    assert threads_used(usual) == usual


def doubled(x):
    return 2 * x


def compilations(*values):
    """How many of these arguments a new process would have to compile `doubled` for."""
    compiled = numba.njit(doubled)
    cache.keep_on_disk(compiled, "doubled")
    assert [compiled(value) for value in values] == [2 * value for value in values]
    return sum(compiled.stats.cache_misses.values())


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_version", lambda _: "version")
    monkeypatch.setenv("HEDDLE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_read_only_cache_is_used_and_missing_kernels_go_elsewhere(empty_cache, monkeypatch):
    assert compilations(1) == 1
    before = sorted(empty_cache.rglob("*"))
    monkeypatch.setattr("tempfile.tempdir", str(empty_cache.parent))
    monkeypatch.setattr("tempfile.TemporaryFile", Mock(side_effect=OSError(errno.EROFS, "")))
    assert [compilations(1), compilations(1, 0.5), compilations(1, 0.5)] == [0, 1, 0]
    assert sorted(empty_cache.rglob("*")) == before


def test_kernels_run_on_a_full_disk(empty_cache, monkeypatch):
    for name in ("os.mkdir", "tempfile.TemporaryFile"):
        monkeypatch.setattr(name, Mock(side_effect=OSError(errno.ENOSPC, "")))
    assert [compilations(1), compilations(1)] == [1, 1]


@pytest.mark.slow
def test_macos_gets_the_workqueue_layer_and_two_threads_can_share_it(monkeypatch):
    script = """
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
import numba
from heddle.ops.cpu import runtime
runtime.sys = SimpleNamespace(platform="darwin")
with ThreadPoolExecutor(2) as pool:
    print(set(pool.map(lambda _: total(), range(400))), numba.threading_layer())
"""
    monkeypatch.delenv("NUMBA_THREADING_LAYER", raising=False)
    result = python("-c", REDUCE + script)
    assert result.stdout == "{128000} workqueue\n", result.stderr


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_run_kernels_and_torch_keeps_its_threads():
    script = """
import os
torch.set_num_threads(1)
total()
print(torch.get_num_threads(), flush=True)
if os.fork() == 0:
    print(total(), flush=True)
    os._exit(0)
os.wait()
"""
    assert python("-c", REDUCE + script).stdout == "1\n128000\n"


@pytest.mark.slow
def test_the_vector_kernels_on_a_cpu_without_avx():
    folder = ROOT / "tests" / "ops"
    tests = (
        f"{folder}/test_matmul.py::test_matches_oracle",
        f"{folder}/test_sum_products.py::test_bfloat16_rounds_only_the_factors",
        f"{folder}/test_attention.py::test_attend_and_its_gradients",
        f"{folder}/test_contracts.py::test_every_half_is_read_exactly",
    )
    chosen = "not (nested or loop or auto or dtype1 or float32)"
    result = python("-m", "pytest", "-rp", *tests, "-k", chosen, NUMBA_CPU_NAME="generic")
    assert result.returncode == 0, result.stdout
    passed = set(re.findall(r"^PASSED .*::(\w+)", result.stdout, re.MULTILINE))
    assert passed == {test.rpartition("::")[2] for test in tests}


@pytest.mark.slow
def test_the_vector_kernels_compile_for_arm():
    """Their LLVM code, as it is for a CPU without AVX, goes through LLVM's AArch64 back end."""
    script = """
import re, numba, numpy as np
from llvmlite import binding
from heddle.ops.cpu import attention_simd, reduce, sparse_rows, term_blocks

@numba.njit(_nrt=False)
def both(x, half, ptr, rows):
    n = ptr[0]
    term_blocks.multiply((n, n, n), (n, n), (n, n, n), (n, n, n), True, n > 0, (n, n, n), x[0])
    term_blocks.sum_bags(ptr, n, n, n, ptr, x[0])
    sparse_rows.add_sparse_product(n, (n, n), (n, n), n, True, n, (n, n, n), x[0])
    attention_simd.add_dots(n, (n, n), (n, n), (n, n, n), (n, n, n), x)
    attention_simd.exponentiate(n, n, n, n, n, x)
    reduce._sum_bags(half, ptr, rows, x[0], True, x, (0, 0))

x = np.zeros((1, 1), np.float32)
both.compile(tuple(map(numba.typeof, (x, x.astype("u2"), x[0].astype("i8"), x[0].astype("i4")))))
code = re.sub("^target .*", "", both.inspect_llvm(both.signatures[0]), flags=re.MULTILINE)
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
arm = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
print(arm.emit_assembly(binding.parse_assembly(code)))
"""
    result = python("-c", script, NUMBA_CPU_NAME="generic")
    assert re.search(r"fmla\s+v\d+\.4s", result.stdout) and "prfm" in result.stdout, result.stderr


def test_an_unusable_cache_folder_falls_back_to_a_stable_one(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HEDDLE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert cache_root().is_dir() and cache_root() == cache_root()
