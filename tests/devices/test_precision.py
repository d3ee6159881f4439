"""Training in bfloat16 stays close to float32."""

import pytest
import torch

import heddle
from heddle.models import RGCNConv
from heddle.ops.cpu.terms import rounds_to_bfloat16
from tests.jobs import MODELS, TASKS, trainer_for, weights_after
from tests.shop import write_shop

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def distance(actual, expected):
    """In float64. An update is of that type, and rounding one side would make equal ones differ."""
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("backend", ["auto", "nested", "loop"])
@pytest.mark.parametrize("options", [{}, {"num_bases": 2}, {"num_blocks": 2}])
def test_the_layer_forward_and_backward(backend, options):
    conv = RGCNConv(32, 16, 4, **options, backend=backend).to(DEVICE)
    x = torch.randn(200, 32, device=DEVICE, requires_grad=True)
    edges = torch.randint(200, (2, 700), device=DEVICE), torch.randint(4, (700,), device=DEVICE)
    grad, results = torch.randn(200, 16, device=DEVICE), []
    for low in (True, False):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=low):
            out = conv(x, *edges)
        results.append([out, *torch.autograd.grad(out, [x, *conv.parameters()], grad)])
    distances = list(map(distance, *results))
    assert max(distances) < 0.02 and distances[0] > 1e-4


def as_on_a_gpu(device, enabled):
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("job", TASKS | MODELS)
def test_a_step_of_every_task_and_model(job, autocast, monkeypatch):
    if autocast:
        monkeypatch.setattr("heddle.training.network.bfloat16_products", as_on_a_gpu)

    def update(precision):
        trainer = trainer_for(job, trainer={"precision": precision}, devices={"compute": DEVICE})
        before = torch.cat([w.flatten() for w in weights_after(trainer, 0).values()])
        return torch.cat([w.flatten() for w in weights_after(trainer, 1).values()]) - before

    found = distance(update("bf16"), update("fp32"))
    assert found < 0.15 and (found > 0) == (autocast or DEVICE == "cuda" or rounds_to_bfloat16())


def test_a_run_learns(tmp_path):
    settings = {"tracking": "none", "report.enabled": False, "sampler.batch_size": 64}
    trainer = {"epochs": 4, "precision": "bf16"}
    run = heddle.train(write_shop(tmp_path), run_dir=tmp_path / "run", trainer=trainer, **settings)
    assert run.summary["test"]["accuracy"] > 0.9


def test_paths_stay_in_float32():
    low, full = (
        weights_after(trainer_for("link_prediction-paths", trainer={"precision": own}), 1)
        for own in ("bf16", "fp32")
    )
    torch.testing.assert_close(low, full, rtol=0, atol=0)
