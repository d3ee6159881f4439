"""A GPU waits for the host at each launch, so a step may have only so many."""

import pytest
import torch

from tests.devices import simulated
from tests.devices.launches import count_parts, mag_trainer

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="only the simulated device counts")
@pytest.mark.parametrize("model", ["rgcn", "graphsage"])
def test_a_mag_step_with_its_features_takes_few_launches(model, monkeypatch):
    simulated.attach(monkeypatch)
    simulated.use_triton(monkeypatch, floats=False)
    counts = count_parts(mag_trainer(model))
    assert 30 < len(counts["fetch"].launches) + len(counts["step"].launches) <= 80
    assert counts["fetch"].read_backs == counts["step"].read_backs == 0
