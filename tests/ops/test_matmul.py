import pytest
import torch

from heddle.ops import grouped_matmul, segment_matmul
from heddle.ops.segments import offsets
from tests.helpers import assert_same_with_gradients, layouts, poison_free_memory, threads

BACKENDS = ["grouped", "nested", "loop", "auto"]


def oracle(inputs, ptr, other, bias=None):
    member = torch.zeros(len(inputs), len(other), dtype=torch.float64)
    for segment in range(len(other)):
        member[ptr[segment] : ptr[segment + 1], segment] = 1
    out = torch.einsum("nb,bnm->nm", member, inputs @ other)
    return out if bias is None else out + member @ bias


def random_case(seed):
    torch.manual_seed(seed)
    segments, k, m = (int(torch.randint(1, top, ())) for top in (7, 70, 140))
    lengths = (torch.rand(segments) ** 2 * 250).long() * (torch.rand(segments) < 0.75)
    ptr = offsets(lengths)
    return torch.randn(ptr[-1], k), ptr, torch.randn(segments, k, m), torch.randn(segments, m)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(15))
def test_matches_oracle(backend, dtype, seed):
    inputs, ptr, other, bias = random_case(seed)
    ptr = ptr.int() if seed % 2 else ptr
    assert_same_with_gradients(
        lambda x, w, *b: segment_matmul(x, ptr, w, *b, backend=backend),
        lambda x, w, *b: oracle(x, ptr, w, *b),
        [t.to(dtype) for t in (inputs, other, bias)[: 2 + (seed % 3 > 0)]],
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", layouts)
@pytest.mark.parametrize("which", ["inputs", "other", "grad"])
def test_any_memory_layout(backend, layout, which):
    ptr = torch.tensor([0, 4, 4, 13])
    shapes = {"inputs": (13, 5), "other": (3, 5, 7), "grad": (13, 7)}
    made = {k: layouts[layout](s) if k == which else torch.randn(s) for k, s in shapes.items()}
    assert_same_with_gradients(
        lambda x, w: segment_matmul(x, ptr, w, backend=backend),
        lambda x, w: oracle(x, ptr, w),
        [made["inputs"], made["other"]],
        made["grad"],
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ptr", [[0, 0, 9, 9, 20, 20], [0, 0, 0, 0, 0, 0]])
def test_empty_segments_have_exactly_zero_gradient(backend, ptr):
    ptr = torch.tensor(ptr)
    inputs, other = torch.randn(ptr[-1], 33), torch.randn(5, 33, 17, requires_grad=True)
    poison_free_memory(other.shape, (len(inputs), 17))
    segment_matmul(inputs, ptr, other, backend=backend).sum().backward()
    assert other.grad.isfinite().all()
    assert other.grad.flatten(1).any(1).tolist() == (ptr.diff() > 0).tolist()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("k", "m"), [(0, 3), (3, 0)])
def test_zero_width(backend, k, m):
    ptr = torch.tensor([0, 2, 5])
    assert_same_with_gradients(
        lambda x, w: segment_matmul(x, ptr, w, backend=backend),
        lambda x, w: oracle(x, ptr, w),
        [torch.randn(5, k), torch.randn(2, k, m)],
    )


def test_weights_with_a_unit_axis():
    inputs, ptr, other, _ = random_case(1)
    assert torch.equal(
        segment_matmul(inputs, ptr, other[:, None]), segment_matmul(inputs, ptr, other)
    )


def test_half_precision_sums_in_float32():
    ones = torch.ones(1, 1000, 1, dtype=torch.bfloat16)
    out = segment_matmul(ones[0].T, torch.tensor([0, 1]), ones, backend="grouped")
    assert out.dtype == torch.bfloat16 and out.item() == 1000


def test_nested_without_the_private_view(monkeypatch):
    monkeypatch.delattr(torch, "_nested_view_from_buffer")
    inputs, ptr, other, _ = random_case(2)
    assert_same_with_gradients(
        lambda x, w: segment_matmul(x, ptr, w, backend="nested"),
        lambda x, w: oracle(x, ptr, w),
        [inputs, other],
    )


def test_thread_count_changes_no_bit():
    ptr = torch.tensor([0, 3, 3, 2500, 3000])
    args = torch.randn(3000, 50, requires_grad=True), torch.randn(4, 50, 70, requires_grad=True)
    results = []
    for count in (1, 2, 7):
        with threads(count):
            out = segment_matmul(args[0], ptr, args[1], backend="grouped")
            results.append([out, *torch.autograd.grad(out, args, out)])
    for result in results[1:]:
        assert all(map(torch.equal, result, results[0]))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("ptr", "message"),
    [
        ([1, 3, 6], "start at 0"),
        ([0, 7, 6], "not decrease"),
        ([0, -1, 6], "not decrease"),
        ([0, 3, 7], "end at 6"),
        ([0, 3, 5], "end at 6"),
        ([0, 6], r"ptr \[B \+ 1\]"),
        ([0.0, 3.0, 6.0], "int32 or int64"),
    ],
)
def test_bad_ptr_is_refused(backend, ptr, message):
    with pytest.raises(ValueError, match=message):
        segment_matmul(torch.ones(6, 2), torch.tensor(ptr), torch.ones(2, 2, 3), backend=backend)


def test_mismatched_arguments_are_refused():
    inputs, ptr, other = torch.ones(6, 2), torch.tensor([0, 3, 6]), torch.ones(2, 2, 3)
    with pytest.raises(ValueError, match="expected inputs"):
        segment_matmul(inputs, ptr, torch.ones(2, 4, 3))
    with pytest.raises(ValueError, match="other is torch"):
        segment_matmul(inputs, ptr, other.double())
    with pytest.raises(ValueError, match="bias"):
        segment_matmul(inputs, ptr, other, torch.ones(3))
    with pytest.raises(ValueError, match="backend"):
        segment_matmul(inputs, ptr, other, backend="fast")


@pytest.mark.parametrize("with_biases", [False, True])
def test_grouped_matmul_matches_a_loop(with_biases):
    shapes = [(5, 16, 32), (3, 32, 7), (0, 16, 32), (9, 16, 32), (1, 1, 1), (4, 32, 7), (2, 0, 3)]
    inputs = [torch.randn(n, k) for n, k, _ in shapes]
    others = [torch.randn(m, k).T for _, k, m in shapes]
    biases = [torch.randn(m) for _, _, m in shapes] * with_biases

    def loop(inputs, others, biases=None):
        triples = zip(inputs, others, biases or [0] * len(inputs), strict=True)
        return [x @ weight + bias for x, weight, bias in triples]

    def flat(function):
        def call(*tensors):
            lists = (tensors[at : at + len(shapes)] for at in range(0, len(tensors), len(shapes)))
            outs = function(*lists)
            assert [out.shape for out in outs] == [(n, m) for n, _, m in shapes]
            return torch.cat([out.tanh_().flatten() for out in outs])

        return call

    assert_same_with_gradients(flat(grouped_matmul), flat(loop), inputs + others + biases)
    assert grouped_matmul([], []) == []


@pytest.mark.parametrize(
    ("others", "biases", "message"),
    [
        ([], None, "one matrix for each"),
        ([torch.ones(4, 5)], None, r"others\[0\] \[K, M\], not \[2, 3\] and \[4, 5\]"),
        ([torch.ones(3, 5)], [], "one for each"),
        ([torch.ones(3, 5)], [torch.ones(4)], r"biases\[0\] must have the shape \[5\]"),
    ],
)
def test_grouped_matmul_refuses_lists_that_do_not_fit(others, biases, message):
    with pytest.raises(ValueError, match=message):
        grouped_matmul([torch.ones(2, 3)], others, biases)
