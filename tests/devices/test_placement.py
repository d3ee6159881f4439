"""Whole steps and runs under every placement: on a GPU, or else on the simulated device."""

import functools
import itertools
import logging
from dataclasses import replace
from unittest import mock

import pandas as pd
import pytest
import torch

import heddle
from heddle.data import batch as batches
from heddle.data.transfer import SideStream
from heddle.engine.devices import find_gpu
from heddle.engine.paths import open_inference
from heddle.models.embedding import learned_tables
from heddle.runtime.errors import HeddleError
from heddle.runtime.ranks import ALONE
from tests.helpers import tensors_in
from tests.jobs import FIRST_ID, MODELS, PATH_JOBS, TASKS, trainer_for, weights_after
from tests.shop import SPEC, write_shop

if torch.cuda.is_available():
    simulated = None
else:
    from tests.devices import simulated
needs_the_log = pytest.mark.skipif(not simulated, reason="only the simulated device keeps a log")

PLACEMENTS = list(
    itertools.product(["cpu", "cuda"], ["cpu", "cuda", "pinned", "disk"], ["cpu", "cuda"])
)
GPU, HOST_FEATURES = ("cuda", "cuda", "cuda"), ("cpu", "cpu", "cuda")
CASES = [
    *itertools.product(TASKS, PLACEMENTS),
    *itertools.product(
        MODELS, [GPU, HOST_FEATURES, ("cuda", "cpu", "cuda"), ("cpu", "cuda", "cuda")]
    ),
]
QUICK = [("node_classification", GPU), ("link_prediction-timed", HOST_FEATURES)]
each_case = pytest.mark.parametrize(
    ("job", "placement"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES],
    ids=lambda v: v if isinstance(v, str) else "/".join(v),
)


@pytest.fixture(autouse=True)
def second_device(monkeypatch):
    if simulated:
        simulated.attach(monkeypatch)


def placed(job, placement, **groups):
    devices = dict(zip(["graph", "features", "compute"], placement, strict=True))
    return trainer_for(job, devices=devices, **groups)


def results(trainer):
    model = trainer.pipeline.model
    # Otherwise the batch would hold whole tables under some placements, and rows under others.
    rows_only = mock.patch.object(model, "needs", replace(model.needs, gathers=False))
    with rows_only, mock.patch.object(trainer._sampler, "_batches", 0):  # A pool drops `edges`.
        step = next(trainer.loader.batches([1]))
    batch = [tensor.cpu() for tensor in tensors_in((step.batch, step.targets))]
    weights = weights_after(trainer)
    return batch, weights, trainer.task.evaluate(open_inference(trainer.pipeline), "valid")


@functools.cache
def on_the_host(job):
    return results(trainer_for(job))


@each_case
def test_the_same_batches_weights_and_metrics(job, placement):
    trainer = placed(job, placement)
    (batch, weights, metrics), expected = results(trainer), on_the_host(job)
    torch.testing.assert_close(batch, expected[0], equal_nan=True)
    torch.testing.assert_close(weights, expected[1], atol=1e-5, rtol=0)
    assert metrics == pytest.approx(expected[2], abs=2e-3, nan_ok=True)
    tables = [
        t for own in learned_tables(trainer.pipeline.model) for t in (own.weight, own.moments)
    ]
    assert {tensor.is_cpu for tensor in tables} == {placement[1] != "cuda"}
    assert trainer.pipeline.sampler.graph.source.is_cpu == (placement[0] == "cpu")
    assert next(trainer.pipeline.model.layers.parameters()).is_cpu == (placement[2] == "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("placement", [GPU, HOST_FEATURES])
@pytest.mark.parametrize("job", PATH_JOBS)
def test_paths_give_the_same_too(job, placement):
    trainer = placed(job, placement)
    (_, weights, metrics), expected = results(trainer), on_the_host(job)
    torch.testing.assert_close(weights, expected[1], atol=1e-5, rtol=0)
    assert metrics == pytest.approx(expected[2], abs=2e-3, nan_ok=True)
    assert not trainer.pipeline.model.queries.is_cpu


def logged(function, *args):
    simulated.events.clear()
    return function(*args), simulated.events.copy()


def ways_that_ids_go(events):
    integers = [e for e in events if e.values is not None and not e.values.is_floating_point()]
    return {e.kind for e in integers if e.values.long().max() >= FIRST_ID}


def check_the_traffic(trainer, placement):
    graph, features, compute = (where == "cuda" for where in placement)
    pipeline, request = trainer.pipeline, trainer.task.request(trainer.loader.items(0), 0)
    sample, sampling = logged(pipeline.sample, request.seeds, 0, request.time, request.exclude)
    assert ways_that_ids_go(sampling) == ({"up"} if graph else set()), "only seeds, to the graph"
    _, fetching = logged(pipeline.fetch, sample, 0)
    trip = set() if graph == features else {"up" if features else "down"}
    assert ways_that_ids_go(fetching) == trip, "ids make a round trip"

    weights_after(trainer, 1)
    (step,), loading = logged(list, trainer.loader.batches([1]))
    assert all(e.side_stream for e in loading)
    assert graph or all(e.overlaps for e in loading if e.kind == "up"), "a copy blocks"
    _, stepping = logged(trainer.train_step, step)
    assert not [e for e in stepping if e.kind == "read"], "the step reads back"
    assert features != compute or not stepping, "the step copies"
    # Where tables and layers are apart, rows go one way and their gradients the other.
    assert all(e.values.is_floating_point() for e in stepping)
    # Each table is read once, and those of edges once for each layer.
    of_edges = learned_tables(pipeline.model.edges) if pipeline.model.edges else []
    reads = len(trainer.optimizer.tables) + len(of_edges) * (len(pipeline.model.layers) - 1)
    assert sum(e.kind == "down" for e in stepping) <= reads
    assert all(e.overlaps for e in stepping if e.kind == "up"), "a copy blocks"


@needs_the_log
@each_case
def test_ids_make_no_round_trip_and_the_step_reads_nothing_back(job, placement):
    check_the_traffic(placed(job, placement), placement)


@pytest.mark.slow
@needs_the_log
@pytest.mark.parametrize("job", TASKS | MODELS)
def test_the_grouped_backend_needs_no_copy_of_its_offsets(job, monkeypatch):
    class Kernels:
        """The reference on the device's own values, as a kernel would see them."""

        def __getattr__(self, name):
            def kernel(*args, **options):
                held = [a.usable() if isinstance(a, torch.Tensor) else a for a in args]
                out = getattr(heddle.ops.reference, name)(*held, **options)
                if isinstance(out, tuple):
                    return tuple(map(simulated.SimTensor, out))
                return None if out is None else simulated.SimTensor(out)

            return kernel

    for module in (heddle.ops.dispatch, heddle.ops.matmul):
        monkeypatch.setattr(module, "gpu_kernels", lambda *_: Kernels())
    check_the_traffic(placed(job, GPU, ops={"segment_matmul": "grouped"}), GPU)


@needs_the_log
@pytest.mark.parametrize("placement", [GPU, HOST_FEATURES])
def test_a_planted_round_trip_is_caught(placement, monkeypatch):
    honest = batches.fetch_bags

    def there_and_back(features, ptr, ids, *rest):
        away = ids.to(simulated.DEVICE) if ids.is_cpu else ids.cpu()
        return honest(features, ptr, away.to(ids.device), *rest)

    monkeypatch.setattr(batches, "fetch_bags", there_and_back)
    with pytest.raises(AssertionError, match="round trip"):
        check_the_traffic(placed("node_classification", placement), placement)


@needs_the_log
def test_a_planted_read_a_missed_wait_and_mixed_devices_are_caught(monkeypatch):
    trainer = placed("node_classification", GPU)
    trainer.pipeline.model.register_forward_hook(
        lambda *args: args[2] * float(args[2].detach().sum())
    )
    with pytest.raises(AssertionError, match="reads back"):
        check_the_traffic(trainer, GPU)
    monkeypatch.setattr(SideStream, "finished", lambda _, started: (step for step, _ in started))
    with pytest.raises(AssertionError, match="before it is ready"):
        weights_after(trainer)
    with pytest.raises(RuntimeError, match="both"):
        torch.ones(3, device=simulated.DEVICE) + torch.ones(3)


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["gpu", "host_features"])
@pytest.mark.parametrize(
    ("predict", "task"),
    [(SPEC["predict"], "auto"), ({"edge": "bought"}, "auto"), (SPEC["predict"], "unsupervised")],
    ids=["nodes", "links", "unsupervised"],
)
def test_a_run_resumes_reports_and_predicts_on_either_device(tmp_path, devices, predict, task):
    path = write_shop(tmp_path, spec=SPEC | {"predict": predict})
    settings = {"task": task, "tracking": "none", "sampler.fanouts": 3, "run_dir": tmp_path / "run"}
    heddle.train(path, devices="cpu", trainer={"epochs": 1}, report={"enabled": False}, **settings)
    run = heddle.train(path, devices=devices, trainer={"epochs": 2}, resume=True, **settings)
    assert "compute on cpu" not in run.summary["devices"] and (run.run_dir / "report.html").exists()
    runs = run, heddle.Run(run.run_dir, devices={"compute": "cpu"})
    torch.testing.assert_close(
        *(r.embed("maker")["embedding"].to_pylist() for r in runs), atol=1e-4, rtol=0
    )
    if task == "auto":
        pd.testing.assert_frame_equal(*(r.predict().to_pandas()[:20] for r in runs), atol=1e-4)


@needs_the_log
@pytest.mark.parametrize(
    ("free", "chosen"),
    [
        (10**9, "graph on cpu, features on sim:0, compute on sim:0; each batch's ids go once"),
        (500_000, "graph on cpu, features on cpu, compute on sim:0"),
        (100, "graph on cpu, features on cpu, compute on cpu"),
    ],
)
def test_auto_fills_the_gpu_in_order_and_says_so(free, chosen, monkeypatch, caplog):
    simulated.attach(monkeypatch, free)
    with caplog.at_level(logging.INFO):
        placed("node_classification", ["auto"] * 3)
    assert f"Devices: {chosen}" in caplog.text and "auto:" in caplog.text


@needs_the_log
def test_what_cannot_work_is_refused_at_start_up(monkeypatch):
    with pytest.raises(HeddleError, match="no working grouped kernel"):
        placed("node_classification", GPU, ops={"segment_matmul": "grouped"})
    simulated.attach(monkeypatch, 500_000)
    with pytest.raises(HeddleError, match=r"devices\.features=cuda: the GPU has .* free"):
        placed("node_classification", GPU)
    monkeypatch.undo()
    for placement in PLACEMENTS:
        if {"cuda", "pinned"} & set(placement):
            with pytest.raises(HeddleError, match="needs a GPU"):
                placed("node_classification", placement)


def test_a_gpu_that_only_emulates_bfloat16_is_known_to_lack_it(monkeypatch):
    def is_bf16_supported(including_emulation=True):
        return including_emulation

    cuda = {"is_available": True, "device_count": 1, "current_device": 0, "mem_get_info": (1, 1)}
    for name, value in (cuda | {"memory_reserved": 0, "memory_allocated": 0}).items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=value))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", is_bf16_supported)
    assert not find_gpu(ALONE).has_bf16
