"""`devices.features=pinned` and the loader's thread: on a GPU, or else on the simulated device."""

import threading
from dataclasses import replace

import pytest
import torch

from heddle.data.dataset import Features
from heddle.data.feature_tables import MemoryTable, PinnedTable
from heddle.data.loader import Loader
from heddle.data.placement import HOST, Placement
from heddle.engine.memory import resting_memory
from tests.devices.test_placement import logged, needs_the_log, placed, simulated, ways_that_ids_go
from tests.jobs import trainer_for

pytest.importorskip("triton")
DEVICE = simulated.DEVICE if simulated else torch.device("cuda", 0)
JOB, FEW = "node_classification", {"batch_size": 3, "fanouts": 2}


@pytest.fixture(autouse=True)
def second_device(monkeypatch):
    if simulated:
        simulated.attach(monkeypatch)
        simulated.use_triton(monkeypatch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_kernel_reads_the_rows_where_they_lie(dtype):
    rows, ptr, ids = (
        torch.randn(9, 5).to(dtype),
        torch.tensor([0, 3, 3, 4]),
        torch.tensor([8, 0, 2, 8]),
    )
    expected = MemoryTable(rows).read_bags(ptr, ids, "mean", HOST)
    table = Placement(compute=DEVICE, storage="pinned").place_features(Features(rows)).fixed
    assert isinstance(table, PinnedTable) and table.table.is_cpu
    for source in (HOST, DEVICE):
        for target in (HOST, DEVICE):
            found = table.read_bags(ptr.to(source), ids.to(source), "mean", target)
            assert found.device == target
            torch.testing.assert_close(found.cpu(), expected)


@needs_the_log
@pytest.mark.parametrize("graph", ["cpu", "cuda"])
def test_ids_go_to_the_device_in_place_of_rows(graph):
    """Users have only fixed features. Items have learned ones too, which are on the host."""
    pipeline = placed(JOB, (graph, "pinned", "cuda"), sampler=FEW).pipeline
    on_host = trainer_for(JOB, sampler=FEW)
    expected = next(on_host.loader.batches([0])).batch
    sample = pipeline.sample(expected.sample.seeds, 0)
    batch, events = logged(pipeline.fetch, sample, 0)
    assert ways_that_ids_go(events) == {"up" if graph == "cpu" else "down"}
    copied = [e.values.shape[1] for e in events if e.values is not None and e.values.dim() == 2]
    assert copied == ([] if graph == "cpu" else [2]), "only the items' rows, and only then"
    for own, features in zip(batch.inputs, pipeline.features, strict=True):
        assert (own.fixed is None) == (features.fixed is None)
    found = pipeline.model.eval()(batch).cpu()
    torch.testing.assert_close(found, on_host.pipeline.model.eval()(expected))


def test_the_estimate_counts_what_torch_takes():
    pipeline = trainer_for(JOB).pipeline
    dataset = replace(pipeline.dataset, features=(Features(torch.ones(1025, 4)),))

    def estimate(features):
        devices = replace(pipeline.settings.devices, features=features, compute="auto")
        settings = replace(pipeline.settings, devices=devices)
        return resting_memory(settings, dataset, pipeline.model, True).features

    assert (estimate("cpu"), estimate("pinned")) == (16_400, 32_768)


def test_the_loaders_thread_sets_its_device_before_it_makes_a_batch(monkeypatch):
    own, set_device = threading.local(), torch.accelerator.set_device_index

    def noting(device):
        own.device = device
        set_device(device)

    def make(items, step):
        return threading.current_thread().name, getattr(own, "device", None)

    monkeypatch.setattr(torch.accelerator, "set_device_index", noting)
    made = Loader(4, 2, make, prefetch=1, gpu=DEVICE).batches(range(2))
    assert list(made) == [("heddle-loader_0", DEVICE)] * 2
