"""`sum_products`: all of a layer's bags, summed, multiplied and added into their destinations.

On the CPU this is one kernel, which stores no message, and gathers rows while it multiplies.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from heddle.ops import term_steps
from heddle.ops.cpu import terms as fused
from heddle.ops.dispatch import kernels_for
from heddle.ops.matmul import is_autocast
from heddle.ops.precision import allows_low_products
from heddle.ops.tangents import refuse_tangents
from heddle.ops.term_types import Destinations, Term, Terms

_FUSED_TYPES = {torch.float32}, {torch.float64}


def sum_products(
    roots: Sequence[Term],
    messages: Sequence[Term],
    to: Destinations,
    width: int,
    bias: Tensor | None = None,
    *,
    edges: Sequence[Term] = (),
    residual: bool = False,
    by_degree: bool = False,
    backend: str = "auto",
) -> Tensor:
    """`[destinations, width]`. `Term` and `Terms` explain the arguments.

    Nothing is checked here: the indices come from the sampler.
    """
    terms = Terms(
        roots, messages, edges, bias, residual, to, by_degree, backend, allows_low_products()
    )
    tensors = [bias]
    for term in terms.each:
        tensors += term[:2]
    refuse_tangents(*tensors)
    if torch.is_grad_enabled():
        return _SumProducts.apply(terms, width, *tensors)
    return _forward(terms, width, tensors, keep=False)[0]


def _can_fuse(terms: Terms, tensors: Sequence[Any]) -> bool:
    first = tensors[1]
    if not first.is_cpu or terms.backend not in ("auto", "grouped") or is_autocast(first):
        return False
    dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
    return dtypes in _FUSED_TYPES and max([rows.shape[0] for rows in tensors[1::2]]) < 2**31


def _forward(terms: Terms, width: int, tensors: Sequence[Any], keep: bool) -> tuple[Any, ...]:
    """The output, and for the backward pass the code that ran and what it kept."""
    first, count = tensors[1], terms.to.degree.shape[0]
    if _can_fuse(terms, tensors):
        out, code = first.new_empty(count, width), fused.Table(terms, width)
        kept, backward = code.forward(out, keep), code.backward
    else:
        kind = first.device.type
        dtype = next((weight for weight in tensors[2::2] if weight is not None), first).dtype
        if is_autocast(first) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(kind)
        out = first.new_empty(count, width, dtype=dtype)
        with torch.autocast(kind, enabled=False):
            kept = term_steps.forward(terms, out, keep)
        backward = partial(term_steps.backward, terms)
    return out, backward, kept


def _residual_parts(terms: Terms, rows: Tensor) -> list[tuple[int, Tensor]]:
    """Each root term that adds a residual, by its number, and its part of the output's `rows`."""
    if not terms.residual:
        return []
    counts = [term.bags for term in terms.roots]
    if rows.shape[0] in counts:  # As in a last layer, whose destinations are of one type.
        return [(counts.index(rows.shape[0]), rows)]
    return [pair for pair in enumerate(rows.split_with_sizes(counts)) if counts[pair[0]]]


class _SumProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, terms: Terms, width: int, *tensors: Tensor | None) -> Tensor:
        out, ctx.gradients, kept = _forward(terms, width, tensors, keep=True)
        ctx.terms = terms
        ctx.save_for_backward(*tensors, *kept)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_tangents(grad)
        each, wanted = ctx.terms.each, ctx.needs_input_grad[3::2]
        of = ctx.gradients(ctx.saved_tensors[1 + 2 * len(each) :], grad.contiguous(), wanted)
        for number, part in _residual_parts(ctx.terms, grad):
            if wanted[number]:
                of.bags[number].add_(part)
        found = [None, None, of.bias]
        for pair in zip(_spread(each, of.bags), of.weights, strict=True):
            found += pair
        return tuple(found)


def _spread(terms: Sequence[Term], of_bags: Sequence[Tensor | None]) -> list[Tensor | None]:
    """From the gradients of bags to those of rows. Roots add to that of the same rows' messages."""
    of_rows, made = list(of_bags), dict[int, Tensor]()
    for number in reversed(range(len(terms))):
        (rows, _, index, bag_ptr, mean, *_), grad = terms[number], of_bags[number]
        if grad is None or index is None:
            continue
        if bag_ptr is not None and index.shape[0]:
            spread = kernels_for(grad).spread(grad, bag_ptr, index, None, mean, rows.shape[0])
            of_rows[number] = made[id(rows)] = spread
            continue
        of_rows[number] = None
        if id(rows) not in made:
            of_rows[number] = made[id(rows)] = grad.new_zeros(rows.shape)
        if index.shape[0]:
            made[id(rows)].index_add_(0, index.long() if index.is_cpu else index, grad)
    return of_rows
