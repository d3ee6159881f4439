"""What several test modules share."""

import dataclasses
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import hydra
import pytest
import torch

from heddle import config

ROOT = Path(__file__).parents[1]

layouts = {
    "offset": lambda shape: torch.randn(shape[0] + 3, *shape[1:])[3:],
    "strided": lambda shape: torch.randn(*shape[:-1], shape[-1] * 2)[..., ::2],
    "transposed": lambda shape: torch.randn(*shape[:-2], shape[-1], shape[-2]).mT,
    "expanded": lambda shape: torch.randn(1, *shape[1:]).expand(shape),
}


def unavailable(reason):
    """Skip a test that lacks a model, a server or a browser. In CI, which has them all, fail."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def assert_close(actual, expected):
    """Equal up to the rounding of `actual`'s dtype, relative to the largest value."""
    scale = max(1.0, float(expected.detach().abs().max())) if expected.numel() else 1.0
    tolerance = 50 * torch.finfo(actual.dtype).eps * scale
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance)


def assert_same_with_gradients(function, oracle, args, grad=None):
    """Compare the output and every gradient with those of the oracle in float64."""
    args = [arg.detach().requires_grad_() for arg in args]
    wide = [arg.detach().double().requires_grad_() for arg in args]
    out, expected = function(*args), oracle(*wide)
    assert_close(out, expected)
    grad = torch.randn_like(out) if grad is None else grad
    grads = torch.autograd.grad(out, args, grad)
    wanted = torch.autograd.grad(expected, wide, grad.double(), materialize_grads=True)
    for actual, want in zip(grads, wanted, strict=True):
        assert_close(actual, want)


def poison_free_memory(*shapes):
    """Leave NaN in the blocks that the allocator hands out next."""
    blocks = [torch.full(tuple(shape), torch.nan) for shape in shapes for _ in range(8)]
    del blocks


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def python(*args, cwd=None, **env):
    """Run a fresh interpreter that imports this checkout."""
    return subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **{k: str(v) for k, v in env.items()}},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


def tensors_in(value):
    """Every tensor inside nested dataclasses and sequences."""
    if isinstance(value, torch.Tensor):
        yield value
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, f.name) for f in dataclasses.fields(value)])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def settings_from(*overrides):
    with (
        config.explained("train"),
        hydra.initialize_config_dir(str(config.CONF), version_base="1.3"),
    ):
        composed = hydra.compose("train", config.prepare_overrides(list(overrides), "train"))
    return config.to_settings(composed, "train")


def assert_same_batch(found, expected):
    """To the bit, in all that a model reads."""
    ours, theirs = (
        list(tensors_in(dataclasses.replace(b, sample=None))) for b in (found, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert found.sample.num_edges == expected.sample.num_edges
    assert torch.equal(found.unique_nids, expected.unique_nids)
