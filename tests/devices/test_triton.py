"""The Triton kernels against the oracles: on a GPU if there is one, and else in the interpreter."""

import logging

import pytest
import torch

from heddle.ops import dispatch, reference, segment_matmul, segment_reduce, segment_softmax
from heddle.ops.dropout import dropout
from heddle.ops.segments import offsets
from tests.helpers import ROOT, layouts, poison_free_memory, python
from tests.ops.test_attention import attention_case, softmax_oracle
from tests.ops.test_matmul import oracle as matmul_oracle
from tests.ops.test_paths import Case, check_sums
from tests.ops.test_reduce import oracle as reduce_oracle

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
cuda = pytest.importorskip("heddle.ops.cuda", exc_type=ModuleNotFoundError)
check = pytest.importorskip("heddle.ops.cuda.check")
each_dtype = pytest.mark.parametrize("dtype", dispatch.GPU_DTYPES, ids=str)


@pytest.fixture(autouse=True)
def triton_serves_the_operators(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(dispatch, "cpu", cuda)


def assert_matches(function, oracle, args, dtype, grad=None):
    args = [arg.to(dtype) for arg in args]
    own = [arg.to(DEVICE).detach().requires_grad_() for arg in args]
    wide = [arg.double().requires_grad_() for arg in args]
    poison_free_memory(*(arg.shape for arg in args))
    out, expected = function(*own), oracle(*wide)
    grad = (torch.randn(out.shape) if grad is None else grad).to(dtype)
    found = out, *torch.autograd.grad(out, own, grad.to(DEVICE))
    wanted = expected, *torch.autograd.grad(expected, wide, grad.double(), materialize_grads=True)
    for actual, want in zip(found, wanted, strict=True):
        assert actual.dtype == dtype
        scale = float(want.detach().abs().max()) if want.numel() else 0
        tolerance = max(2e-6, 2 * torch.finfo(dtype).eps) * scale
        torch.testing.assert_close(actual.cpu().double(), want, rtol=0, atol=tolerance)
    return found


@each_dtype
@pytest.mark.parametrize(
    ("lengths", "k", "m"),
    [
        ([0, 3, 0, 64, 65, 0], 33, 70),
        ([700, 257, 1, 256, 300, 0, 520], 70, 5),  # Long segments, side by side, summed in parts.
        ([0, 0], 4, 4),
        ([9], 1, 1),
        ([2, 3], 0, 3),
    ],
)
def test_the_grouped_product_and_its_gradients(dtype, lengths, k, m):
    ptr, segments = offsets(torch.tensor(lengths)), len(lengths)
    *_, weight_grad, _ = assert_matches(
        lambda x, w, b: segment_matmul(x, ptr.to(DEVICE), w, b, backend="grouped"),
        lambda x, w, b: matmul_oracle(x, ptr, w, b),
        [torch.randn(ptr[-1], k), torch.randn(segments, k, m), torch.randn(segments, m)],
        dtype,
    )
    assert not weight_grad.cpu()[ptr.diff() == 0].any()


@pytest.mark.parametrize("layout", layouts)
def test_any_memory_layout_and_offsets_on_the_host(layout):
    ptr, make = torch.tensor([0, 4, 4, 13], dtype=torch.int32), layouts[layout]
    assert_matches(
        lambda x, w: segment_matmul(x, ptr, w, backend="grouped"),
        lambda x, w: matmul_oracle(x, ptr, w),
        [make((13, 5)), make((3, 5, 7))],
        torch.float32,
        make((13, 7)),
    )


@each_dtype
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize("width", [3, 130])
def test_segment_reduce_and_its_gradient(dtype, reduce, width):
    ptr, index = offsets(torch.tensor([0, 1, 8, 0, 19, 0])), torch.randint(11, (28,))
    weights = [torch.randn(28)] if reduce != "max" and dtype == torch.float32 else []
    assert_matches(
        lambda x, *w: segment_reduce(x, ptr.to(DEVICE), index.to(DEVICE), *w, reduce=reduce),
        lambda x, *w: reduce_oracle(x, ptr, index, *w or [None], reduce),
        [torch.randn(12, width), *weights],
        dtype,
    )


@each_dtype
def test_segment_softmax_and_its_gradient(dtype):
    ptr = offsets(torch.tensor([0, 1, 8, 0, 35]))
    assert_matches(
        lambda x: segment_softmax(x, ptr.to(DEVICE)),
        lambda x: softmax_oracle(x, ptr),
        [torch.randn(44, 5)],
        dtype,
    )


@pytest.mark.parametrize(("width", "edge_width"), [(3, 0), (127, 3)])
def test_attention_and_its_gradients(width, edge_width):
    case = attention_case([1, 11, 3], [2, 0, 1], 2, width, edge_width, DEVICE)
    assert_matches(*case, torch.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_maximum_keeps_nan():
    x, ptr = torch.tensor([[1, -5], [torch.nan, -3], [2, -4]]), torch.tensor([0, 3])
    out = segment_reduce(x.to(DEVICE), ptr.to(DEVICE), reduce="max")
    assert out[0, 0].isnan() and out[0, 1] == -3


@pytest.mark.parametrize("key", [1, 2**31 + 5, 2**63 - 1])
def test_dropout_has_the_masks_of_the_cpu(key):
    assert_matches(
        lambda x: dropout(x, 0.6, key, relu=True),
        lambda x: reference.mask(x, x, 0.6, key),
        [torch.randn(50, 33)],
        torch.float32,
    )


@pytest.mark.parametrize("ptr", [[-9, 4, 900], [7, 2, 1], [10**12, -(10**12), 5]])
def test_bad_offsets_and_indices_reach_nothing_outside_the_buffers(ptr, monkeypatch):
    """The rows lie between NaN, which a read outside them would bring into the result."""
    # Bad offsets may leave part of an output unwritten, so it must not start with old NaN.
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    padded = torch.full((30, 4), torch.nan, device=DEVICE)
    x, ptr = padded[10:20].fill_(1), torch.tensor(ptr, device=DEVICE)
    index = torch.tensor([0, -1, 10, 9, 2**31 - 1, -(2**31)], device=DEVICE)
    assert cuda.reduce_bags(x, ptr, index, None, "sum").le(2).all()
    assert cuda.outer(x, x, ptr).le(10).all()
    assert cuda.softmax(x, ptr).le(1).all()
    vectors = x.new_ones(1, 2, 8), x.new_ones(2, 1)
    assert cuda.attend(x, x[:6], ptr, index, *vectors, 1.0)[0].le(1.001).all()


def test_rows_beyond_two_to_the_31_elements():
    table = torch.empty(2**24 + 2, 128, dtype=torch.float16, device=DEVICE)  # Never touched.
    table[-1], index = 3, torch.tensor([2**24 + 1], dtype=torch.int32, device=DEVICE)
    assert segment_reduce(table, torch.tensor([0, 1], device=DEVICE), index).eq(3).all()


@pytest.mark.slow
@each_dtype
def test_the_check_at_first_use_passes(dtype, caplog):
    assert dispatch.checked_kernels(DEVICE, dtype) is cuda, caplog.text


@pytest.mark.parametrize(
    "name",
    [
        *("product", "outer", "reduce_bags", "spread", "mask"),
        *("softmax", "attend", "attend_gradients", "spread_heads"),
    ],
)
def test_a_wrong_kernel_is_found_and_set_aside(name, monkeypatch, caplog):
    def wrong(*args):
        out = right(*args)
        return (*out[:-1], out[-1] * 1.001) if isinstance(out, tuple) else out * 1.001

    right, calls = getattr(cuda, name), list(check._calls(torch.float32))
    monkeypatch.setattr(cuda, name, wrong)
    monkeypatch.setattr(check, "_calls", lambda _: [call for call in calls if call[0] == name])
    with caplog.at_level(logging.WARNING):
        assert dispatch.checked_kernels(DEVICE, torch.float32) is None
    assert f"`{name}` is off" in caplog.text and "plain torch" in caplog.text


def test_a_kernel_that_does_not_compile_is_set_aside(monkeypatch, caplog):
    monkeypatch.setattr("heddle.ops.cuda.matmul.TILE", 48)  # Not a power of two.
    assert dispatch.checked_kernels(DEVICE, torch.float32) is None
    assert "power of 2" in caplog.text


@pytest.mark.slow
def test_every_kernel_compiles_for_ampere_and_hopper(tmp_path):
    script = ROOT / "tests" / "devices" / "compile_kernels.py"
    result = python(script, TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path)
    assert result.returncode == 0, result.stderr[-3000:]
    built = {tuple(line.split()[:2]) for line in result.stdout.splitlines()}
    kernels = "product_kernel", "outer_kernel", "reduce_kernel", "mask_kernel"
    kernels += "softmax_kernel", "attend_kernel", "attend_gradients_kernel", "path_kernel"
    kernels += "draw_kernel", "bag_kernel", "edge_kernel", "key_kernel", "distinct_kernel"
    kernels += "stretch_kernel", "match_kernel"
    assert built == {(kernel, target) for kernel in kernels for target in ("sm_80", "sm_90")}


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "width"), [(0, 5), (1, 33)])
def test_path_sums_and_both_gradients(seed, width):
    check_sums(Case(seed, hub=40), width, torch.float32, DEVICE)
