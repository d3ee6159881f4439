"""`sum_products` one step at a time, on any device and backend, in few launches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from heddle.ops.dispatch import kernels_for
from heddle.ops.matmul import backend_module
from heddle.ops.segments import concatenate
from heddle.ops.term_types import Gradients, Optionals, Term, Terms


def _sums(term: Term) -> Tensor:
    if term.index is None:
        return term.rows
    if term.bag_ptr is None:
        return term.rows.index_select(0, term.index)
    reduce = "mean" if term.mean else "sum"
    return kernels_for(term.rows).reduce_bags(term.rows, term.bag_ptr, term.index, None, reduce)


def _product(terms: Terms, term: Term, rows: Tensor, transposed: bool = False) -> Tensor:
    if term.weight is None:
        return rows
    weight = (term.weight.mT if transposed else term.weight).to(rows.dtype)
    if term.ptr is None:
        return rows @ weight
    module, ptr = backend_module(terms.backend, rows, term.ptr)
    return module.product(rows, ptr, weight, None)


def _outer(terms: Terms, term: Term, sums: Tensor, grad: Tensor) -> Tensor:
    if term.ptr is None:
        return sums.T @ grad
    module, ptr = backend_module(terms.backend, grad, term.ptr)
    return module.outer(sums, grad, ptr)


def forward(terms: Terms, out: Tensor, keep: bool) -> Optionals:
    """Fill `out`, in whose dtype the products are taken. Returns what `backward` needs."""
    kept = [_sums(term).to(out.dtype) for term in terms.each]
    parts = out.split([term.bags for term in terms.roots]) if terms.roots else ()
    for number, (term, rows, part) in enumerate(zip(terms.roots, kept, parts, strict=False)):
        assert term.weight is not None
        if term.bags and terms.bias is None:
            torch.mm(rows, term.weight.to(out.dtype), out=part)
        elif term.bags and terms.bias is not None:
            torch.addmm(terms.bias[number].to(out.dtype), rows, term.weight.to(out.dtype), out=part)
        if term.bags and terms.residual:
            part += rows
    if not terms.roots:
        out.zero_()
    by_term = zip(terms.each[len(terms.roots) :], kept[len(terms.roots) :], strict=True)
    messages = [_product(terms, term, rows) for term, rows in by_term if term.bags]
    if messages and terms.edges:
        half = len(messages) // 2
        messages = list(torch._foreach_add(messages[:half], messages[half:]))
    if messages:
        bags = concatenate(messages, dim=0), terms.to.dst_ptr, terms.to.dst_bags
        total = kernels_for(out).reduce_bags(*bags, None, "sum")
        if terms.by_degree:
            out.addcdiv_(total, terms.to.degree.clamp(min=1)[:, None])
        else:
            out += total
    return kept


def backward(terms: Terms, kept: Optionals, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
    """`wanted` says which terms' bags need a gradient. That of a mean is still to be divided."""
    by_term = list(grad.split([term.bags for term in terms.roots])) if terms.roots else []
    of_bias = None if terms.bias is None else grad.new_empty(terms.bias.shape)
    unused = []  # Gradients that nothing writes. One launch zeroes them all.
    for number, rows in enumerate(by_term):
        if of_bias is not None and len(rows):
            torch.sum(rows, 0, out=of_bias[number])
        elif of_bias is not None:
            unused.append(of_bias[number])
    if terms.messages:
        # A row of degree zero is no bag's destination.
        shares = grad / terms.to.degree[:, None] if terms.by_degree else grad
        dst = concatenate([term.dst for term in terms.messages if term.dst is not None], dim=0)
        of_messages = shares.index_select(0, dst).split([term.bags for term in terms.messages])
        by_term += of_messages * (2 if terms.edges else 1)
    of_weights: list[Tensor | None] = []
    of_bags: list[Tensor | None] = []
    for term, sums, rows, on in zip(terms.each, kept, by_term, wanted, strict=True):
        assert sums is not None
        if term.weight is None:
            of_weights.append(None)
        elif term.bags:
            of_weights.append(_outer(terms, term, sums, rows))
        else:
            unused.append(grad.new_empty(term.weight.shape))
            of_weights.append(unused[-1])
        if on and term.bags:
            of_bags.append(_product(terms, term, rows, transposed=True))
        else:
            of_bags.append(torch.empty_like(sums) if on else None)
    if unused:
        torch._foreach_zero_(unused)
    return Gradients(of_weights, of_bags, of_bias)
