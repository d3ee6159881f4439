import pytest
import torch

from heddle.ops import reference, segment_reduce
from heddle.ops.cpu import reduce as kernels
from heddle.ops.segments import offsets
from tests.helpers import (
    assert_close,
    assert_same_with_gradients,
    layouts,
    poison_free_memory,
    threads,
)


def oracle(inputs, ptr, index, weights, reduce):
    rows = inputs[index.long()] if weights is None else inputs[index.long()] * weights[:, None]
    how = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[reduce]
    bags = rows.split(ptr.diff().tolist())
    return torch.stack([how(bag, 0) if len(bag) else bag.sum(0) for bag in bags])


def random_case(seed, rows=12, bags=20):
    torch.manual_seed(seed)
    ptr = offsets(torch.randint(0, 6, (bags,)))
    index = torch.randint(0, rows, (ptr[-1],))
    return torch.randn(rows, int(torch.randint(1, 80, ()))), ptr, index, torch.randn(len(index))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("reduce", "weighted"), [("sum", 0), ("sum", 1), ("mean", 0), ("mean", 1), ("max", 0)]
)
@pytest.mark.parametrize("seed", range(6))
def test_matches_oracle(dtype, reduce, weighted, seed):
    inputs, ptr, index, weights = random_case(seed)
    if seed % 2:  # Rounding makes ties for the maximum.
        inputs, ptr, index = inputs.round(), ptr.int(), index.int()
    assert_same_with_gradients(
        lambda x, w=None: segment_reduce(x, ptr, index, w, reduce=reduce),
        lambda x, w=None: oracle(x, ptr, index, w, reduce),
        [t.to(dtype) for t in (inputs, weights)[: 1 + weighted]],
    )


@pytest.mark.parametrize("seed", range(4))
def test_kernels_match_the_plain_reference(seed):
    inputs, ptr, index, weights = random_case(seed)
    best = reference.reduce_bags(inputs, ptr, index, None, "max")
    grad = torch.randn_like(best)
    for name, args in [
        ("reduce_bags", (inputs, ptr, index, weights, "mean")),
        ("reduce_bags", (inputs, ptr, index, None, "sum")),
        ("reduce_bags", (inputs, ptr, index, None, "max")),
        ("spread", (grad, ptr, index, weights, True, len(inputs))),
        ("spread_max", (grad, inputs, ptr, index, best)),
    ]:
        assert_close(getattr(kernels, name)(*args), getattr(reference, name)(*args))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("reduce", ["mean", "max"])
@pytest.mark.parametrize("rows", [12, 5000])
def test_a_half_table_is_summed_in_float32_but_never_widened_whole(half, reduce, rows):
    inputs, ptr, index, weights = random_case(1, rows)
    index[::3], found = index[0].clone(), []
    for dtype in (torch.float32, half):
        x = inputs.to(half).to(dtype).requires_grad_()
        scales = None if reduce == "max" else weights.to(half).to(dtype)
        with torch.profiler.profile(profile_memory=True) as profile:
            out = segment_reduce(x, ptr, index, scales, reduce=reduce)
            found.append([out, *torch.autograd.grad(out, x, out.to(half).to(dtype))])
    assert all(torch.equal(wide.to(half), own) for wide, own in zip(*found, strict=True))
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert rows < 100 or largest == x.nbytes  # The gradient.


@pytest.mark.parametrize("layout", layouts)
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_any_memory_layout(layout, reduce):
    ptr = torch.tensor([0, 2, 2, 6])
    assert_same_with_gradients(
        lambda x: segment_reduce(x, ptr, reduce=reduce),
        lambda x: oracle(x, ptr, torch.arange(6), None, reduce),
        [layouts[layout]((6, 5))],
        layouts[layout]((3, 5)),
    )


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_empty_bags_and_unused_rows_are_zero(reduce):
    inputs = torch.full((4, 40), -2.0, requires_grad=True)
    poison_free_memory((3, 40), (4, 40))
    out = segment_reduce(inputs, torch.tensor([0, 0, 1, 1]), torch.tensor([2]), reduce=reduce)
    out.sum().backward()
    assert out.sum(1).tolist() == [0, -80, 0]
    assert inputs.grad.sum(1).tolist() == [0, 0, 40, 0]


def test_maximum_keeps_nan():
    inputs = torch.tensor([[torch.nan, 1], [2, torch.nan]])
    assert segment_reduce(inputs, torch.tensor([0, 2]), reduce="max").isnan().all()


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_thread_count_changes_no_bit(reduce):
    _, ptr, index, _ = random_case(0, rows=500, bags=3000)
    inputs = torch.randn(500, 40, requires_grad=True)
    results = []
    for count in (1, 7):
        with threads(count):
            out = segment_reduce(inputs, ptr, index, reduce=reduce)
            results.append([out, *torch.autograd.grad(out, inputs, out)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("bad", [-1, 4, 2**32])
def test_index_out_of_range_is_refused(bad):
    with pytest.raises(IndexError, match=f"holds {bad}"):
        segment_reduce(torch.ones(4, 2), torch.tensor([0, 2]), torch.tensor([0, bad]))


def test_bad_arguments_are_refused():
    inputs, ptr = torch.ones(4, 2), torch.tensor([0, 4])
    with pytest.raises(ValueError, match="end at 4"):
        segment_reduce(inputs, torch.tensor([0, 5]))
    with pytest.raises(ValueError, match="one value for each"):
        segment_reduce(inputs, ptr, weights=torch.ones(3))
    with pytest.raises(ValueError, match="not with max"):
        segment_reduce(inputs, ptr, weights=torch.ones(4), reduce="max")
    with pytest.raises(ValueError, match="sum, mean or max"):
        segment_reduce(inputs, ptr, reduce="median")
