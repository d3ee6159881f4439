"""Features on disk, in float16, and larger than the memory that a process may have."""

import json
import os
import sys
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch

import heddle
from heddle.data import mapped
from heddle.data.disk import DiskTable
from heddle.dataset.load import load_dataset
from heddle.dataset.readers.registry import DataSettings
from heddle.ops import reference
from heddle.runtime import files
from heddle.runtime.errors import HeddleError
from tests.helpers import python
from tests.shop import SPEC, shop_frames, write_shop

QUICK = {"tracking": "none", "report.enabled": False, "trainer.epochs": 2}


def shop_with_vectors(folder, vectors, frames=None, **customer):
    spec = deepcopy(SPEC)
    spec["nodes"]["customer"] |= {"features": {"v": {"type": "vector", "file": "v.npy"}}} | customer
    path = write_shop(folder, frames, spec)
    np.save(folder / "v.npy", vectors)
    return path


def stored(path, **settings):
    return load_dataset(heddle.load_graph(path), DataSettings(**settings)).features[0].dense


@pytest.fixture
def little_memory(monkeypatch):
    """Every matrix is then cut into several blocks, and goes to a file."""
    monkeypatch.setattr(mapped, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(mapped, "memory_limit", lambda: 800)


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", "<f2", "<i2"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_vectors_pass_through_blocks_unchanged(tmp_path, little_memory, dtype, order):
    frames = shop_frames()
    frames["customers.csv"] = pd.concat([frames["customers.csv"][:1], frames["customers.csv"]])
    vectors = np.asarray(np.random.default_rng(0).integers(-99, 99, (301, 7)), dtype, order)
    dense = stored(shop_with_vectors(tmp_path, vectors, frames, duplicates="last"))
    assert dense.dtype == (torch.float16 if dtype == "<f2" else torch.float32)
    np.testing.assert_array_equal(dense, vectors[1:])


def test_vectors_beside_other_columns_and_a_bad_value_in_a_late_block(tmp_path, little_memory):
    vectors = np.random.default_rng(0).random((300, 7), np.float32)
    dense = stored(shop_with_vectors(tmp_path, vectors, degrees=True))
    np.testing.assert_array_equal(dense[:, :7], vectors)
    np.testing.assert_allclose(dense[:, 7:].expm1(), 4, rtol=1e-6)
    vectors[250, 3] = 1e5
    with pytest.raises(HeddleError, match="customer '0250' has a value beyond 65,504"):
        stored(shop_with_vectors(tmp_path, vectors), feature_dtype="float16")
    vectors[250, 3] = np.nan
    with pytest.raises(HeddleError, match="row 252"):
        stored(shop_with_vectors(tmp_path, vectors))


def test_float16_storage_on_disk_is_float32_on_the_rounded_values(tmp_path):
    vectors = np.random.default_rng(0).standard_normal((300, 21), np.float32)
    exact = shop_with_vectors(tmp_path / "a", vectors.astype(np.float16).astype(np.float32))
    rounded = {"data.feature_dtype": "float16", "devices.features": "disk"}
    runs = (
        heddle.train(exact, run_dir=tmp_path / "1", **QUICK),
        heddle.train(
            shop_with_vectors(tmp_path / "b", vectors), run_dir=tmp_path / "2", **QUICK | rounded
        ),
    )
    assert runs[0].predict().equals(runs[1].predict())
    assert runs[0].summary["test"] == runs[1].summary["test"]


@pytest.mark.parametrize("rows", [[], [0], [3, 4, 5, 9, 9, 2999, 7], list(range(0, 3000, 2))])
@pytest.mark.parametrize("width", [5, 100])
def test_rows_from_disk(rows, width):
    table = torch.randn(3000, width)
    assert torch.equal(DiskTable(table).read(torch.tensor(rows).int()), table[rows])


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize("rows_at_once", [1, 4, 7])
def test_a_hub_is_read_from_disk_in_pieces(reduce, rows_at_once, monkeypatch):
    table, ptr = torch.randn(50, 3) - 2, torch.tensor([0, 0, 4, 4, 4, 29, 30, 33, 33])
    ids, out, sizes, read = (
        torch.randint(50, (33,)),
        torch.full((8, 3), torch.nan),
        [],
        DiskTable.read,
    )
    monkeypatch.setattr("heddle.data.disk.MOST_BYTES", 12 * rows_at_once)
    monkeypatch.setattr(DiskTable, "read", lambda *args: sizes.append(len(args[1])) or read(*args))
    DiskTable(table).reduce_into(out, ptr, ids, reduce)
    torch.testing.assert_close(out, reference.reduce_bags(table, ptr, ids, None, reduce))
    assert max(sizes) <= rows_at_once


def test_a_file_cut_short_under_a_run_is_an_error(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((3000, 5), np.float32))
    table = DiskTable(mapped.as_tensor(mapped.map_npy(tmp_path / "x.npy")))
    os.truncate(tmp_path / "x.npy", 1000)
    with pytest.raises(HeddleError, match="can no longer be read"):
        table.read(torch.tensor([2999]))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's data")
def test_import_training_and_prediction_on_a_table_larger_than_memory(tmp_path):
    limit, count, width = 1_500_000_000, 200_000, 2048
    path = shop_with_vectors(tmp_path, np.zeros(1), shop_frames(count))
    vectors = np.lib.format.open_memmap(tmp_path / "v.npy", "w+", np.float32, (count, width))
    assert vectors.nbytes > limit  # The file is sparse.
    del vectors
    script = f"""
import json, resource
resource.setrlimit(resource.RLIMIT_DATA, ({limit}, {limit}))
import heddle
run = heddle.train({str(path)!r}, run_dir="run", devices={{"compute": "cpu"}}, tracking="none",
    report={{"enabled": False}}, trainer={{"max_steps": 20}}, sampler={{"fanouts": 3}},
    model={{"num_layers": 1}})
peak = [line for line in open("/proc/self/status") if "VmHWM" in line][0].split()[1]
print(json.dumps([run.summary, len(run.predict()), int(peak) * 1024]))
"""
    # The limit counts what threads and Arrow's own allocator merely reserve.
    lean = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"], 2)
    result = python("-c", script, cwd=tmp_path, ARROW_DEFAULT_MEMORY_POOL="system", **lean)
    assert result.returncode == 0, result.stderr
    summary, predictions, peak = json.loads(result.stdout)
    assert "features on disk" in summary["devices"] and summary["test"]["accuracy"] > 0.9
    assert predictions == count and peak < limit


def test_a_large_file_is_read_again_only_when_it_changes(tmp_path, monkeypatch):
    path, reads, read = tmp_path / "large", [], files._read_digest
    monkeypatch.setattr(files, "LARGE_FILE", 1)
    monkeypatch.setattr(files, "_read_digest", lambda file: reads.append(file) or read(file))
    path.write_bytes(b"one")
    assert files.file_digest(path) == files.file_digest(path) and len(reads) == 2, (
        "too new to trust"
    )
    monkeypatch.setattr(files.time, "time", lambda: path.stat().st_ctime + 10)
    first, stamp = files.file_digest(path), path.stat()
    assert files.file_digest(path) == first and len(reads) == 3
    while path.stat().st_ctime_ns == stamp.st_ctime_ns:
        path.write_bytes(b"two")
        os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert files.file_digest(path) != first
