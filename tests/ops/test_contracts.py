"""The operators under torch's own machinery, in half precision, and at 64-bit sizes."""

from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad

from heddle.models import RGCNConv
from heddle.ops import (
    cpu,
    deduplicate,
    grouped_matmul,
    padded_indices,
    reference,
    segment_matmul,
    segment_reduce,
    segment_softmax,
)
from heddle.ops.dropout import dropout
from heddle.ops.sum_products import sum_products
from heddle.ops.term_types import Term
from tests.helpers import assert_close

OPS = torch.ops.heddle
PTR, INDEX = torch.tensor([0, 4, 4, 9]), torch.tensor([3, 1, 1, 8, 0, 2, 5, 5, 7])


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "grouped", "nested", "loop"])
def test_opcheck_of_segment_matmul(backend):
    arguments = leaf(9, 5), PTR, leaf(3, 5, 2), leaf(3, 2), backend
    assert set(torch.library.opcheck(OPS.segment_matmul, arguments).values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        (
            "_segment_matmul_backward",
            lambda: (
                torch.randn(9, 2),
                torch.randn(9, 5),
                PTR,
                torch.randn(3, 5, 2),
                "auto",
                [False, True],
            ),
        ),
        ("segment_reduce", lambda: (leaf(9, 5), PTR, INDEX, leaf(9), "mean")),
        ("segment_reduce", lambda: (leaf(9, 5), PTR, INDEX.int(), None, "max")),
        ("_segment_spread", lambda: (torch.randn(3, 5), PTR, INDEX, None, True, 9)),
        ("segment_softmax", lambda: (leaf(9, 5), PTR)),
        ("_mask", lambda: (leaf(9, 5), torch.randn(9, 5), 0.5, 7)),
        ("deduplicate", lambda: (INDEX,)),
        ("padded_indices", lambda: (PTR,)),
    ],
)
def test_opcheck_of_the_others(name, arguments):
    assert set(torch.library.opcheck(getattr(OPS, name), arguments()).values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_operators_compile_as_one_graph(dynamic):
    def layer(x, weight, bias, ptr, index):
        rows = dropout(segment_matmul(x, ptr, weight, bias), 0.25, 7, relu=True)
        distinct = deduplicate(index)
        rows = torch.cat(grouped_matmul([x[:4], x[4:]], [weight[0], weight[1]])) + rows
        out = segment_reduce(segment_softmax(rows, ptr), ptr, distinct.inverse, reduce="mean")
        return (
            out + segment_reduce(rows, ptr, reduce="max"),
            distinct.unique_nids,
            padded_indices(ptr),
        )

    leaves, results = (leaf(9, 5), leaf(3, 5, 2), leaf(3, 2)), []
    for function in (
        layer,
        torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager"),
    ):
        outputs = function(*leaves, PTR, INDEX)
        results.append([*outputs, *torch.autograd.grad(outputs[0].square().sum(), leaves)])
    torch.testing.assert_close(*results)


CONV, EDGES = RGCNConv(5, 2, 3), (torch.stack([INDEX, INDEX.flip(0)]), INDEX % 3)
OF_ROWS = {
    "inputs": lambda x: segment_matmul(x, PTR, torch.ones(3, 5, 2)),
    "other": lambda x: segment_matmul(torch.ones(9, 3), PTR, x.view(3, 3, 5)),
    "bias": lambda x: segment_matmul(torch.ones(9, 2), PTR, torch.ones(3, 2, 5), x[:3]),
    "grouped": lambda x: grouped_matmul([x], [torch.ones(5, 2)])[0],
    "reduce": lambda x: segment_reduce(x, PTR, reduce="max"),
    "weights": lambda x: segment_reduce(torch.ones(9, 2), PTR, INDEX, x[:, 0]),
    "softmax": lambda x: segment_softmax(x, PTR),
    "dropout": lambda x: dropout(x, 0.5, 7),
    "conv": lambda x: CONV(x, *EDGES),
}


@pytest.mark.parametrize("name", OF_ROWS)
def test_forward_mode_is_refused_and_never_gives_zeros(name):
    function, x, one = OF_ROWS[name], leaf(9, 5), torch.ones(())

    def of_outer_level(x):
        return torch.func.jvp(lambda scale: scale * function(x), (one,), (one,))[1]

    def dual(function, x):
        with forward_ad.dual_level():
            function(forward_ad.make_dual(x, torch.ones_like(x)))

    out = function(x)
    for attempt in (
        lambda: torch.func.jvp(function, (x,), (x,)),
        lambda: torch.func.jacfwd(function)(x),
        lambda: torch.func.jvp(of_outer_level, (x,), (x,)),
        lambda: dual(function, x),
        lambda: dual(lambda grad: torch.autograd.grad(out, x, grad), torch.ones_like(out)),
    ):
        with pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
            attempt()


def test_forward_mode_may_use_an_operator_as_a_constant():
    x, one = torch.randn(9, 5), torch.ones(())
    _, derivative = torch.func.jvp(lambda scale: scale * segment_reduce(x, PTR), (one,), (one,))
    assert_close(derivative, segment_reduce(x, PTR))


@pytest.mark.slow
def test_rgcn_conv_compiles():
    x = leaf(9, 5)
    assert_close(torch.compile(CONV, backend="aot_eager")(x, *EDGES), CONV(x, *EDGES))


@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.parametrize("width", [1, 37])
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_is_read_exactly(reduce, width, half):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(half)
    table = values[:, None].repeat(1, width)
    ptr = torch.arange(len(table) + 1)
    out = cpu.reduce_into(torch.empty(table.shape), table, ptr, ptr[:-1], None, reduce)
    torch.testing.assert_close(out, table.float(), rtol=0, atol=0, equal_nan=True)


def test_sparse_adam_matches_its_reference():
    state, rows, grad = torch.rand(3, 20, 37), torch.tensor([1, 4, 19]), torch.randn(3, 37)
    options = {"step_size": 0.1, "betas": (0.9, 0.99), "eps": 1e-3, "weight_decay": 0.2}
    ours, plain = state.clone(), state.double()
    cpu.adam_rows(*ours, rows, grad, **options)
    reference.adam_rows(*plain, rows, grad.double(), **options)
    assert_close(ours, plain)


def test_rows_times_width_above_two_to_the_31(tmp_path):
    """On a sparse file, of which only the last rows ever take memory."""
    count, width = 2**24 + 3, 128
    with (tmp_path / "table").open("wb") as file:
        file.truncate(4 * count * width)
    table = torch.from_file(str(tmp_path / "table"), shared=True, size=count * width).view(
        count, width
    )
    rows, ptr = torch.tensor([count - 2, count - 1], dtype=torch.int32), torch.tensor([0, 2])
    table[-2:], weight = torch.randn(2, width), torch.randn(width, 5, requires_grad=True)
    out = sum_products([Term(table, weight, rows)], [], SimpleNamespace(degree=ptr), 5)
    assert_close(out, table[-2:] @ weight)
    out.sum().backward()
    assert_close(weight.grad[:, 0], table[-2:].sum(0))
    for reduce, plain in (("sum", torch.sum), ("max", torch.amax)):
        assert_close(segment_reduce(table, ptr, rows, reduce=reduce)[0], plain(table[-2:], 0))
    options = {"step_size": 0.1, "betas": (0.9, 0.99), "eps": 1.0, "weight_decay": 0.0}
    table[-2:] = 1
    cpu.adam_rows(table, table, table, rows.long(), torch.ones(2, width), **options)
    assert_close(table[-2:], torch.full((2, width), 0.95))
