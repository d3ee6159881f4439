"""Triton's sampler against the CPU's: on a GPU, or else on the simulated device."""

import logging
from dataclasses import replace

import pytest
import torch

from heddle.data.placement import Placement
from heddle.data.sampler import NeighborSampler
from heddle.ops import dispatch, sampling
from heddle.ops.sampling_types import Csc, Numbering
from tests.data.test_restricted_sampling import random_graph
from tests.helpers import tensors_in
from tests.jobs import trainer_for

cuda = pytest.importorskip("heddle.ops.cuda", exc_type=ModuleNotFoundError)
if torch.cuda.is_available():
    simulated, DEVICE = None, torch.device("cuda", 0)
else:
    from tests.devices import launches, simulated

    DEVICE = simulated.DEVICE
needs_the_count = pytest.mark.skipif(not simulated, reason="only the simulated device counts")


@pytest.fixture(autouse=True)
def second_device(monkeypatch):
    def poisoned(tensor, *args, real=torch.Tensor.new_empty, **options):
        out = real(tensor, *args, **options)
        if not out.is_cpu:  # So that a value which no kernel writes cannot be right by chance.
            getattr(out, "held", out).fill_(-77)
        return out

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    if simulated:
        simulated.attach(monkeypatch)
        simulated.use_triton(monkeypatch, floats=False)


def assert_same_sample(graph, fanouts, *asked, by_triton=True, **options):
    here = NeighborSampler(graph, fanouts, **options)
    there = NeighborSampler(Placement(DEVICE).place_graph(graph), fanouts, **options)
    assert bool(there._gpu) == by_triton
    found, expected = there.sample(*asked), here.sample(*asked)
    on_host = [tensor.cpu() for tensor in tensors_in(found)]
    torch.testing.assert_close(on_host, list(tensors_in(expected)), rtol=0, atol=0)
    return expected


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["uniform", "recent"])
@pytest.mark.parametrize("scope", ["total", "relation"])
@pytest.mark.parametrize("seed", range(8))
def test_the_very_same_sample(strategy, scope, seed):
    """With tied times, repeated edges, isolated nodes and hubs. Each edge's id is its position."""
    nodes, size = [(8, 60), (20, 12), (2, 200), (6, 90)][seed % 4]
    graph = random_graph(seed, seed % 3 > 0 or strategy == "recent", nodes, size)
    if graph.time is not None and seed % 2:  # Relations without times, one of them a node's only.
        graph.time[graph.edge_list()[1] % 3 == 1 + (seed > 4)] = -torch.inf
    fanouts = [[3, 1], [1, 1, 2], [33], [2, -1], [0, 2], [1, 2], [-1], [4, 2]][seed]
    times = torch.randint(-1, 10, (4,)).double() if seed % 5 else None
    exclude = graph.edge_list()[:, ::5][:, torch.randint(9, (14,))] if seed != 6 else None
    if exclude is not None:
        exclude[1, ::4] = 3  # Mostly edges that the graph lacks.
    keys = torch.randint(-(2**63), 2**63 - 1, (2 * nodes,))
    graph = replace(graph, node_key=keys, edge_id=torch.arange(len(graph.source)))
    options = {"by_relation": seed % 2 == 0, "oldest_first": seed % 4 == 1, "seed": seed}
    options |= {"fixed": seed in (2, 3, 5), "with_edges": seed % 4 < 3}
    asked = torch.randint(2 * nodes, (4,)), 3, times, exclude
    assert_same_sample(graph, fanouts, *asked, scope=scope, strategy=strategy, **options)


def test_no_seeds_no_edges_to_see_and_nothing_to_exclude():
    graph, seeds = random_graph(0), torch.arange(3)
    assert not assert_same_sample(graph, [2, 2], seeds[:0], 0).num_edges
    assert not assert_same_sample(graph, [2, 2], seeds, 0, torch.full((3,), -1.0)).num_edges
    assert not assert_same_sample(graph, [2], seeds, 0, None, graph.edge_list()).num_edges
    assert assert_same_sample(graph, [2], seeds, 0, None, graph.edge_list()[:, :0]).num_edges


@pytest.mark.parametrize("timed", [False, True])
def test_more_copies_of_an_excluded_edge_than_there_was_room_for(timed):
    graph = random_graph(0, timed, nodes=2, size=600)
    everything = graph.edge_list()
    assert (everything == everything[:, :1]).all(0).sum() > cuda.exclusion.COPIES
    assert_same_sample(graph, [-1], torch.arange(2), 0, None, everything[:, :1], with_edges=True)


@pytest.mark.parametrize(("fanouts", "strategy"), [([513], "uniform"), ([2], "weighted")])
def test_torch_draws_what_the_kernels_cannot(fanouts, strategy):
    graph = random_graph(0, nodes=2, size=600)
    assert_same_sample(graph, fanouts, torch.arange(2), 0, strategy=strategy, by_triton=False)


def test_positions_beyond_two_to_the_31():
    """The first node's edges are never touched."""
    first = 2**31 + 5
    source = torch.empty(first + 9, dtype=torch.int16, device=DEVICE)
    source[first:] = torch.arange(9, device=DEVICE)
    runs = torch.tensor([0, 1] + [2] * 8), torch.zeros(2).int(), torch.tensor([0, first, first + 9])
    csc, nodes = Csc(*(part.to(DEVICE) for part in runs), source), torch.tensor([1]).to(DEVICE)
    numbering = Numbering(*(torch.tensor(own).to(DEVICE) for own in ([0], [0], [0, 9])))
    excluded = cuda.sampling.locate(csc, torch.tensor([[4], [0], [1]]), True)
    draw = cuda.sampling.DrawRules(7, False, False, 5, excluded=excluded)
    bags, _ = cuda.sampling.sample_bags(csc, nodes, draw, numbering, True)
    none = nodes[:0]
    rules = sampling.Rules(0, none, none, nodes * (first + 4), none, none)
    assert bags.position.tolist() == sampling.draw_edges(csc, nodes, 7, False, 5, rules)[1].tolist()
    assert bags.source.tolist() == (bags.position - first).tolist()


@pytest.mark.slow
def test_the_check_at_first_use_passes_and_finds_a_wrong_draw(monkeypatch, caplog):
    assert dispatch.checked_kernels(DEVICE, torch.int64) is cuda, caplog.text

    def wrong(csc, nodes, draw, *rest, right=cuda.sampling.sample_bags):
        return right(csc, nodes, draw._replace(key=draw.key % 2**32), *rest)

    monkeypatch.setattr(cuda.sampling, "sample_bags", wrong)
    with caplog.at_level(logging.WARNING):
        assert dispatch.checked_kernels(DEVICE, torch.int64) is None
    assert "of a sample differs" in caplog.text and "plain torch" in caplog.text


@pytest.mark.parametrize("job", ["link_prediction-timed", "node_classification-forecast"])
def test_the_loader_gives_the_same_blocks_from_its_side_stream(job):
    places = dict.fromkeys(["graph", "features", "compute"], "cuda")
    trainers = [trainer_for(job, devices=own, sampler={"batch_size": 3}) for own in (places, {})]
    assert trainers[0].pipeline.sampler._gpu
    steps = [next(trainer.loader.batches([1])) for trainer in trainers]
    found, expected = ([t.cpu() for t in tensors_in(step.batch.blocks)] for step in steps)
    assert [t.shape for t in found] == [t.shape for t in expected]
    assert all(
        a.equal(b) for a, b in zip(found, expected, strict=True) if not a.is_floating_point()
    )


@pytest.mark.slow
@needs_the_count
@pytest.mark.parametrize("links", [False, True], ids=["nodes", "links"])
@pytest.mark.parametrize("timed", [False, True], ids=["plain", "timed"])
def test_a_mag_sample_takes_at_most_80_launches_and_a_read_back_a_hop(links, timed):
    graph, options = launches.dataset("mag").graph, {}
    exclude = graph.with_reverses(graph.edge_list()[:, -1:]) if links else None
    seeds, time = torch.tensor(graph.type_starts[:-1]), None
    if timed:
        graph, time = replace(graph, time=torch.zeros(len(graph.source)).double()), seeds.double()
        options = {"strategy": "recent", "scope": "relation", "with_edges": True}
    sampler = NeighborSampler(Placement(DEVICE).place_graph(graph), [25, 20], **options)
    sample, count = simulated.counted(sampler.sample, seeds, 0, time, exclude)
    assert all(len(bags.index) for block in sample.blocks for bags in block.bags)
    assert len(count.launches) <= 80 and count.read_backs == 2
