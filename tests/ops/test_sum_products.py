from functools import partial
from types import SimpleNamespace

import pytest
import torch

from heddle.ops import segment_matmul, segment_reduce
from heddle.ops.cpu.terms import _is_sparse, rounds_to_bfloat16
from heddle.ops.precision import bfloat16_products
from heddle.ops.segments import offsets, segment_ids
from heddle.ops.sum_products import sum_products
from heddle.ops.term_types import Term
from tests.helpers import assert_close, assert_same_with_gradients, poison_free_memory, threads


class Case:
    """Three source types: one gathered, one reduced already, and one of ready messages."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.m, *widths = torch.randint(1, (150, 20)[seed % 2], (3,)).tolist()
        self.counts = (torch.rand(2) * 900 * (torch.rand(2) < 0.8)).long().tolist()
        self.mean, self.by_degree, self.has_roots = seed % 2 == 0, seed % 3 == 0, seed % 5 != 4
        count = sum(self.counts)
        self.layouts = []
        for _ in range(3):
            lengths = (torch.rand(3) ** 2 * count).long() * (torch.rand(3) < 0.8)
            dst = torch.cat([torch.randperm(count)[:n].sort().values for n in lengths]).int()
            self.layouts.append((offsets(lengths), dst))
        bags = [len(dst) for _, dst in self.layouts]
        sizes = torch.randint((3, 12)[seed % 4 > 1], (bags[0],))
        sizes[:1] = 3000 * (seed % 4 == 3)  # A hub, which is longer than a block.
        self.bag_ptr, self.index = offsets(sizes), torch.randint(1000, (int(sizes.sum()),))
        self.roots = torch.randperm(1000)[: self.counts[0]]
        dst = torch.cat([dst for _, dst in self.layouts])
        self.to = SimpleNamespace(
            dst_ptr=offsets(dst.bincount(minlength=count)),
            dst_bags=dst.argsort(stable=True),
            degree=torch.randint(1, 9, (count,)),
        )
        shapes = [(1000, widths[0]), (bags[1], widths[1]), (bags[2], self.m)]
        shapes += [(3, k, self.m) for k in widths] + [(self.counts[1], widths[1])]
        shapes += [(k, self.m) for k in widths] + [(2, self.m)]
        self.args = [torch.randn(shape) for shape in shapes]

    def __call__(self, x, reduced, ready, w0, w1, own, r0, r1, bias, backend="auto"):
        (ptr0, dst0), (ptr1, dst1), (ptr2, dst2) = self.layouts
        messages = [
            Term(x, w0, self.index, self.bag_ptr, self.mean, ptr0, dst0),
            Term(reduced, w1, ptr=ptr1, dst=dst1),
            Term(ready, None, ptr=ptr2, dst=dst2),
        ]
        roots = [Term(x, r0, self.roots), Term(own, r1)] if self.has_roots else []
        options = {"by_degree": self.by_degree, "backend": backend}
        out = sum_products(roots, messages, self.to, self.m, bias if roots else None, **options)
        return out if roots else out + 0 * sum(t.sum() for t in (own, r0, r1, bias))

    def plain(self, x, reduced, ready, w0, w1, own, r0, r1, bias, rounded=lambda t: t):
        def product(rows, weight):
            return rounded(rows) @ rounded(weight)

        sums = segment_reduce(x, self.bag_ptr, self.index, reduce="mean" if self.mean else "sum")
        out = x.new_zeros(sum(self.counts), self.m)
        for (ptr, dst), rows, w in zip(self.layouts, (sums, reduced, ready), (w0, w1, None)):  # noqa: B905
            rows = rows / self.to.degree[dst, None] if self.by_degree else rows
            if w is not None:
                rows = product(rows, w)[segment_ids(ptr, len(dst)), torch.arange(len(dst))]
            out = out.index_add(0, dst, rows)
        roots = torch.cat([product(x[self.roots], r0) + bias[0], product(own, r1) + bias[1]])
        return out + roots * self.has_roots


@pytest.mark.parametrize("backend", ["auto", "loop"])
@pytest.mark.parametrize("seed", range(20))
def test_matches_the_plain_steps(seed, backend):
    case = Case(seed)
    args = [t.double() for t in case.args] if seed % 3 == 1 else case.args
    poison_free_memory(*(t.shape for t in args))
    assert_same_with_gradients(lambda *a: case(*a, backend=backend), case.plain, args)


@pytest.mark.parametrize("backend", ["auto", "loop"])
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 6])
def test_terms_of_edges_and_a_residual_are_added_in_the_same_call(seed, backend):
    case = Case(seed)
    m, layouts, to = case.m, case.layouts, case.to
    shapes = [(1000, m), (case.counts[1], m), (2, m, m)]
    shapes += [shape for k in (3, 5) for _, dst in layouts for shape in ((len(dst), k), (3, k, m))]

    def run(together, x, own, weights, *rest):
        pairs = zip(rest[::2], rest[1::2], layouts * 2, strict=True)
        terms = [Term(rows, weight, ptr=ptr, dst=dst) for rows, weight, (ptr, dst) in pairs]
        roots = [Term(x, weights[0], case.roots), Term(own, weights[1])]
        add = partial(sum_products, to=to, width=m, by_degree=case.by_degree, backend=backend)
        if together:
            return add(roots, terms[:3], edges=terms[3:], residual=True)
        return add(roots, terms[:3]) + add([], terms[3:]) + torch.cat([x[case.roots], own])

    args = list(map(torch.randn, shapes))
    assert_same_with_gradients(partial(run, True), partial(run, False), args)


def results(function, args):
    args = [t.clone().requires_grad_() for t in args]
    out = function(*args)
    return out.detach(), *torch.autograd.grad(out, args, out.detach().sin())


@pytest.mark.parametrize("low", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_the_number_of_threads_changes_no_bit(seed, low):
    case = Case(seed)
    with bfloat16_products(torch.device("cpu"), low):
        with threads(1):
            alone = results(case, case.args)
        with threads(5):
            assert all(map(torch.equal, results(case, case.args), alone))
            with torch.no_grad():
                assert torch.equal(case(*case.args), alone[0])


@pytest.mark.parametrize("seed", range(12))
def test_bfloat16_rounds_only_the_factors(seed):
    case = Case(seed)
    grad, args = torch.randn(sum(case.counts), case.m), [t.requires_grad_() for t in case.args]
    with bfloat16_products(torch.device("cpu")):
        out = case(*args)
    rounded = (lambda t: t.bfloat16().float()) if rounds_to_bfloat16() else (lambda t: t)
    expected = case.plain(*args, rounded=rounded)
    assert (out - expected).norm() <= 2e-4 * expected.norm()
    pairs = (torch.autograd.grad(result, args, grad) for result in (out, case.plain(*args)))
    for found, exact in zip(*pairs, strict=True):
        assert (found - exact).norm() <= 0.01 * exact.norm()


@pytest.mark.parametrize("seed", [0, 2, 3, 6, 7])
def test_bags_give_the_same_bits_whoever_sums_them(seed):
    case = Case(seed)
    (x, _, _, weight, *_), (ptr, dst) = case.args, case.layouts[0]
    sums = segment_reduce(x, case.bag_ptr, case.index, reduce="mean" if case.mean else "sum")
    here = Term(x, weight, case.index, case.bag_ptr, case.mean, ptr, dst)
    terms = here, Term(sums, weight, ptr=ptr, dst=dst)
    found = (sum_products([], [own], case.to, case.m, by_degree=case.by_degree) for own in terms)
    assert torch.equal(*found)


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 6, 7])
def test_bags_without_a_weight_are_added_as_they_are(seed):
    case = Case(seed)
    x, (ptr, dst) = case.args[0], case.layouts[0]
    width, roots = x.shape[1], torch.randint(1000, (sum(case.counts),))

    def rows_times(weight, segments):
        own, bags = Term(x, weight, roots), (case.index, case.bag_ptr, case.mean, ptr, dst)
        messages = [Term(x, segments, *bags)]
        return sum_products([own], messages, case.to, width, by_degree=case.by_degree)

    same = torch.eye(width)
    assert_close(rows_times(None, None), rows_times(same, same.expand(3, -1, -1)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("k", "m"), [(64, 64), (128, 7), (211, 45)])
def test_skipping_the_zeros_of_a_gradient_changes_no_result(k, m, dtype):
    torch.manual_seed(k)
    count, lengths = 700, torch.tensor([700, 0, 5, 33, 401])
    dst = torch.cat([torch.randperm(count)[:n].sort().values for n in lengths]).int()
    to, ptr = SimpleNamespace(degree=torch.ones(count, dtype=torch.int64)), offsets(lengths)
    grad = torch.randn(count, m, dtype=dtype) * (torch.rand(count, m) < 0.25)
    grad[:, 0], grad[:, 1] = 0, 1
    assert _is_sparse(grad.numpy())
    shapes = (len(dst), k), (5, k, m)
    rows, weight = args = [torch.randn(s, dtype=dtype, requires_grad=True) for s in shapes]
    found = []
    for number in (1, 5):
        poison_free_memory(*shapes)
        with threads(number):
            out = sum_products([], [Term(rows, weight, ptr=ptr, dst=dst)], to, m)
            found.append(torch.autograd.grad(out, args, grad))
    plain = torch.zeros_like(out).index_add(
        0, dst, segment_matmul(rows, ptr, weight, backend="loop")
    )
    for alone, shared, expected in zip(*found, torch.autograd.grad(plain, args, grad), strict=True):
        assert torch.equal(alone, shared)
        assert_close(alone, expected)
