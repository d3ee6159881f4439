"""`heddle.loader` with `device=`: on a GPU, or else on the simulated device."""

import threading

import pytest
import torch

from heddle.loader import LinkNeighborLoader, NeighborLoader
from tests.loader.pyg_graphs import random_graph

if torch.cuda.is_available():
    simulated, DEVICE = None, torch.device("cuda", 0)
else:
    from tests.devices import simulated

    DEVICE = simulated.DEVICE


@pytest.fixture(autouse=True)
def second_device(monkeypatch):
    if simulated:
        simulated.attach(monkeypatch)


def epoch(data, links=False, **options):
    torch.manual_seed(1)
    options |= {"batch_size": 4, "shuffle": True}
    if links:
        return LinkNeighborLoader(data, [2, 2], ("a", "to", "b"), neg_sampling="binary", **options)
    return NeighborLoader(data, [2, 2], "a", **options)


def tensors(batch):
    return [value for store in batch.stores for value in store.values() if torch.is_tensor(value)]


def feature_rows(values):
    return sum(len(t) for t in values if t.is_floating_point() and t.shape[1:] == (3,))


@pytest.mark.parametrize("links", [False, True])
@pytest.mark.parametrize("features_there", [False, True])
def test_batches_arrive_whole_and_nothing_comes_back(links, features_there):
    data = random_graph(True)
    data.scale = torch.ones(2)
    expected = [tensors(batch) for batch in epoch(data, links)]
    data = data.to(DEVICE, "x") if features_there else data
    loader = epoch(data, links, device=DEVICE)
    first = len(simulated.events) if simulated else 0
    found = [tensors(batch) for batch in loader]
    if simulated:
        events = simulated.events[first:]
        assert {event.kind for event in events} == {"up"} and all(e.overlaps for e in events)
        copied = feature_rows(event.values for event in events if event.side_stream)
        assert copied == (0 if features_there else sum(map(feature_rows, expected)))
    assert {tensor.device for batch in found for tensor in batch} == {DEVICE}
    torch.testing.assert_close([[t.cpu() for t in batch] for batch in found], expected)


def test_a_transform_gets_the_batch_on_the_device_and_on_the_callers_thread():
    def where(batch):
        return batch["a"].x.device, threading.current_thread()

    loader = epoch(random_graph(True), device=DEVICE, transform=where, num_workers=1)
    assert set(loader) == {(DEVICE, threading.current_thread())}


def test_leaving_an_epoch_stops_the_thread():
    batches = iter(epoch(random_graph(True), device=DEVICE))
    next(batches)
    assert any(thread.name.startswith("heddle-loader") for thread in threading.enumerate())
    del batches
    assert not any(thread.name.startswith("heddle-loader") for thread in threading.enumerate())


def test_learned_features_are_read_after_each_update():
    data = random_graph(True)
    data["a"].x = torch.nn.Parameter(torch.zeros(14, 3))
    for step, batch in enumerate(epoch(data, device=DEVICE)):
        assert (batch["a"].x.detach().cpu() == step).all()
        data["a"].x.data += 1
