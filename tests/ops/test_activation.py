from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from heddle.ops import reference
from heddle.ops.activation import activate
from heddle.ops.cpu.scaling import scale_columns
from tests.helpers import assert_same_with_gradients, poison_free_memory, threads

KEY = 2**62 + 12345


def ours(counts, p, x, *norm):
    norm = SimpleNamespace(weight=norm[0], bias=norm[1], eps=1e-5) if norm else None
    parts = activate(x, norm, p, KEY, counts)
    assert [len(part) for part in parts] == (counts or [len(x)])
    return torch.cat([part * (number + 1) for number, part in enumerate(parts)])


def plain(counts, p, x, *norm):
    out = functional.layer_norm(x, x.shape[1:], *norm) if norm else x
    parts = reference.mask(out.relu(), None, p, KEY).split(counts or [len(x)])
    return torch.cat([part * (number + 1) for number, part in enumerate(parts)])


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("counts", "shape", "p", "dtype"),
    [
        ([], (37, 128), 0.2, torch.float32),
        ([0, 500, 0, 301, 0], (801, 67), 0.5, torch.float32),
        ([3, 2], (5, 6), 0.0, torch.float32),
        ([0, 0], (0, 4), 0.3, torch.float32),
        ([20, 1], (21, 19), 0.3, torch.float64),
    ],
)
def test_it_matches_the_plain_steps(counts, shape, p, dtype, normed):
    torch.manual_seed(0)
    args = [torch.randn(size, dtype=dtype) for size in [shape, *[shape[1:]] * 2 * normed]]
    poison_free_memory(shape)
    assert_same_with_gradients(
        lambda *a: ours(counts, p, *a), lambda *a: plain(counts, p, *a), args
    )
    with torch.no_grad():
        torch.testing.assert_close(ours(counts, p, *args), plain(counts, p, *args))


def test_an_unused_part_has_no_gradient_and_a_nan_is_not_hidden():
    x = torch.rand(4, 3).index_fill_(0, torch.tensor(3), torch.nan).requires_grad_()
    first, second = activate(x, torch.nn.LayerNorm(3), 0.0, KEY, [2, 2])
    assert second[1].isnan().all()
    assert not torch.autograd.grad(first.sum(), x)[0][2].any()


def test_the_number_of_threads_changes_no_bit():
    def results(count):
        torch.manual_seed(0)
        args = [torch.randn(size, requires_grad=True) for size in [(3001, 70), (70,), (70,)]]
        with threads(count):
            out = ours([1000, 2001], 0.2, *args)
            return out, *torch.autograd.grad(out, args, out.detach().sin())

    assert all(map(torch.equal, results(1), results(5)))


def test_scaled_columns_match_their_reference():
    torch.manual_seed(0)
    rows = torch.randn(600, 37) * 10 ** (torch.rand(600, 37) * 60 - 30)
    rows[:4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0])[:, None]
    numbers = torch.rand(4, 37) + 0.1
    numbers[3] *= torch.arange(37) / 37 / 10
    found, expected = scale_columns(rows, numbers, 5), reference.scale_columns(rows, numbers, 5)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-7)
