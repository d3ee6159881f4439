"""The contract that a layer must keep, as checks that anyone can run on their own.

`check_layer(MyLayer)`, or `python -m heddle.testing my.module.MyLayer`. The checks compare a model
with itself on a small graph, so they need to know nothing of its weights.
"""

import argparse
import io
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
import yaml
from torch import Tensor, nn

from heddle.data.batch import Reduced
from heddle.data.blocks import Bags, Block
from heddle.data.dataset import RawEdgeTable, RawGraph, RawNodes
from heddle.data.edge_inputs import EdgeLayout
from heddle.data.graph import Edges, Relation
from heddle.data.sampler import SamplerSettings
from heddle.dataset.assemble import assemble
from heddle.engine.layerwise import Inference
from heddle.engine.pipeline import Pipeline
from heddle.models.base import LayerSettings, ModelShape
from heddle.models.custom import CustomSettings, layer_name
from heddle.models.pyg import PygSettings
from heddle.ops.segments import segment_ids
from heddle.runtime.errors import HeddleError, exit_status
from heddle.runtime.terminal import printable
from heddle.settings import Settings

__all__ = ["check_layer", "check_model"]

# Widths that all differ, so that a mix-up shows, and that 2, 4 or 8 heads divide.
HIDDEN, OUT = 16, 8
COUNTS = {"item": 8, "shop": 3, "tag": 4, "user": 6}
NODES = torch.arange(sum(COUNTS.values()))
ISOLATED_ITEM, A_SHOP = 7, 8
BUYS, VIEWS = Relation("user", "buys", "item"), Relation("user", "views", "item")
SELLS = Relation("shop", "sells", "item")
SIZES = {BUYS: 14, VIEWS: 9, SELLS: 5, Relation("item", "like", "item"): 10}
SIZES |= {Relation("tag", "marks", "item"): 6, Relation("user", "empty", "tag"): 0}


def check_layer(layer: type[nn.Module] | str, /, **options: Any) -> None:
    """Raise an `AssertionError` that lists each way in which a layer breaks the contract.

    Args:
        layer: A class that `model=custom` takes, its name as `my.module.Layer`, or the name of one
            of PyG's layers.
        options: For its constructor, as in `model.layer_options`.
    """

    class Given(CustomSettings):
        def layer_class(self) -> Any:
            return layer if isinstance(layer, type) else super().layer_class()

    name = layer_name(layer)
    kind = Given if "." in name or ":" in name else PygSettings
    check_model(kind(layer=name, layer_options=options))


def check_model(settings: LayerSettings) -> None:
    """As `check_layer`, for the settings of a whole model, such as `RgcnSettings(aggr="max")`."""
    layers = max(2, settings.num_layers)
    settings = replace(settings, hidden_channels=HIDDEN, num_layers=layers, dropout=0.0)
    name = getattr(settings, "layer", None) or type(settings).__name__
    for edge_features in (False, True):
        with torch.random.fork_rng([]), torch.enable_grad():
            faults = dict(_faults(_Subject.of(settings, edge_features)))
        if faults:
            where = " on a graph with edge features" if edge_features else ""
            lines = [f"- {about}: {_described(error)}" for about, error in faults.items()]
            message = "\n".join([f"{name} breaks the contract{where}.", *lines])
            raise AssertionError(message) from next(iter(faults.values()))


def _faults(subject: "_Subject") -> Iterator[tuple[str, Exception]]:
    for about, check in CHECKS.items():
        subject.model.eval().zero_grad()
        try:
            check(subject)
        except Exception as error:  # Whatever the layer raises is a finding.
            yield about, error
            if check is _shapes:  # Every other check would only repeat it.
                return


class _Broken(Exception):
    """A check's own finding, as opposed to an error that the layer raised."""


def _described(error: Exception) -> str:
    is_finding = isinstance(error, _Broken | HeddleError)
    return str(error) if is_finding else f"it raised {type(error).__name__}: {error}"


def example_graph(edge_features: bool) -> RawGraph:
    """Types of different widths, two relations between the same types, a relation within a type,
    an empty one, repeated edges, an isolated node of each type, and a type that no edge reaches."""
    random = np.random.default_rng(0)

    def rows(count: int, width: int) -> Tensor:
        return torch.from_numpy(random.normal(size=(count, width))).float()

    widths = {"item": 4, "shop": 4, "user": 12}
    nodes = {
        name: RawNodes(COUNTS[name], dense=rows(COUNTS[name], widths[name])) for name in widths
    }
    nodes["tag"] = RawNodes(COUNTS["tag"], embedding_min_degree=0)
    edges = {
        r: Edges(*(random.integers(COUNTS[end] - 1, size=size) for end in (r.src, r.dst)))
        for r, size in SIZES.items()
    }
    tables = {}
    for r, width in ((BUYS, 3), (VIEWS, 2)) if edge_features else ():
        edges[r] = replace(edges[r], row=np.arange(SIZES[r]))
        tables[r.name] = RawEdgeTable((r,), SIZES[r], rows(SIZES[r], width))
    return RawGraph(nodes, edges, None, mirrored=frozenset([SELLS]), edge_tables=tables)


@dataclass(frozen=True)
class _Subject:
    """A model in evaluation mode, on the example graph with every neighbour."""

    settings: LayerSettings
    pipeline: Pipeline

    @staticmethod
    def of(settings: LayerSettings, edge_features: bool, seed: int = 0) -> "_Subject":
        torch.default_generator.manual_seed(seed)
        dataset = settings.model_inputs(assemble(example_graph(edge_features)))
        shape = ModelShape.of(dataset, OUT, EdgeLayout.of(dataset, None))
        model = settings.build(shape, "auto").eval()
        with torch.no_grad():  # A weight that starts at zero would hide its term.
            for weight in filter(Tensor.is_floating_point, model.parameters()):
                weight.add_(torch.randn_like(weight), alpha=0.2)
        job = Settings(model=settings, sampler=SamplerSettings(fanouts=-1))  # type: ignore[arg-type]
        return _Subject(settings, Pipeline.of(job, dataset, shape, model))

    @property
    def model(self) -> Any:
        return self.pipeline.model

    def __call__(self, seeds: Tensor | Sequence[int] = NODES) -> Tensor:
        return self.model(self.pipeline.batch(torch.as_tensor(seeds, dtype=torch.int64), 0))

    @contextmanager
    def with_bags(self, change: Callable[[Bags], Bags]) -> Iterator[None]:
        """Within this, the layers get changed blocks."""

        def hook(_: nn.Module, given: tuple[Any, Block]) -> tuple[Any, Block]:
            sources, block = given
            pairs = zip(sources, block.bags, strict=True)
            bags = (b if isinstance(rows, Reduced) else change(b) for rows, b in pairs)
            return sources, replace(block, bags=tuple(bags))

        with ExitStack() as stack:
            for layer in self.model.layers:
                stack.enter_context(layer.register_forward_pre_hook(hook))
            yield


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise _Broken(otherwise)


def _gap(a: Tensor, b: Tensor) -> float:
    """The largest difference, or zero if rounding explains it."""
    gap = float((a - b).detach().abs().max())
    return 0.0 if gap <= 1e-4 * max(1.0, float(b.detach().abs().max())) else gap


def _require_same(a: Tensor, b: Tensor, otherwise: str) -> None:
    gap = _gap(a, b)
    _require(not gap, f"the output changes by {gap:.2g} {otherwise}")


def _shapes(subject: _Subject) -> None:
    _require(subject().isfinite().all(), "the output holds NaN or infinity. Is a degree zero?")


def _empty_parts(subject: _Subject) -> None:
    for seeds in ([ISOLATED_ITEM], [A_SHOP], [0], []):
        out = subject(seeds)
        _require(out.isfinite().all(), "the output holds NaN or infinity where edges are lacking.")
        if seeds:
            _require_finite_gradients(subject, out)


def _require_finite_gradients(subject: _Subject, out: Tensor) -> None:
    out.backward(torch.randn_like(out))
    for name, weight in subject.model.named_parameters():
        finite = weight.grad is None or weight.grad.isfinite().all()
        _require(finite, f"the gradient of {name} holds NaN or infinity.")


def _gradients(subject: _Subject) -> None:
    outputs: list[Tensor] = []
    first = subject.model.train().layers[0]
    with first.register_forward_hook(lambda _, __, out: outputs.append(out)):
        out = subject()
    _require(outputs[0].requires_grad, "the output has no gradient. Is it detached?")
    outputs[0].retain_grad()
    _require_finite_gradients(subject, out)
    reached = outputs[0].grad is not None and outputs[0].grad.any()
    _require(reached, "no gradient reaches `sources`, so earlier layers cannot learn.")


def _randomness(subject: _Subject) -> None:
    _require_same(subject(), subject(), "between two calls in eval(). Is dropout left on?")
    subject.model.train()
    with torch.random.fork_rng([]):
        first = subject()
    advice = "with the same torch seed, so a run cannot resume exactly. Draw only from torch."
    _require_same(first, subject(), advice)


def _inputs_kept(subject: _Subject) -> None:
    def keep(_: nn.Module, given: tuple[Any, Block]) -> None:
        kept[:] = [(rows, rows.clone()) for rows in given[0] if isinstance(rows, Tensor)]

    kept: list[tuple[Tensor, Tensor]] = []
    with subject.model.layers[-1].register_forward_pre_hook(keep), torch.no_grad():
        subject()
    same = all(torch.equal(*pair) for pair in kept)
    _require(same, "the layer changes `sources` in place, and the residual reads them later.")


def _other_seeds(subject: _Subject) -> None:
    apart = torch.cat([subject(part) for part in NODES.split(2)])
    advice = "with the other seeds of its batch. Find a destination's own row by `Bags.roots`."
    _require_same(apart, subject(), advice)


def _edge_order(subject: _Subject) -> None:
    def backwards(bags: Bags) -> Bags:
        bag = segment_ids(bags.bag_ptr, len(bags.index))
        order = bags.bag_ptr[bag] + bags.bag_ptr[bag + 1] - 1 - torch.arange(len(bag))
        edge_attr = None if bags.edge_attr is None else bags.edge_attr[order]
        return replace(bags, index=bags.index[order], edge_attr=edge_attr)

    if not subject.model.needs.ordered:
        before = subject()
        advice = "with the order of a bag. If it should, say Needs(ordered=True)."
        with subject.with_bags(backwards):
            _require_same(subject(), before, advice)


def _inference(subject: _Subject) -> None:
    found = Inference(subject.pipeline, chunk_edges=64)(NODES)
    _require_same(found, subject(), "between a sampled batch and inference layer by layer.")


def _reduced(subject: _Subject) -> None:
    needs = subject.model.needs
    if needs.reduce and not needs.one_hot_rows:
        reduced = subject()
        with mock.patch.object(subject.model, "needs", replace(needs, reduce=None)):
            plain = subject()
        advice = f"between `Reduced` bags and rows. The layer must start with their {needs.reduce}."
        _require_same(plain, reduced, advice)


def _state_dict(subject: _Subject) -> None:
    subject.model.train()
    subject()  # This moves any running statistics.
    stored = io.BytesIO()
    torch.save(subject.model.eval().state_dict(), stored)
    stored.seek(0)
    other = _Subject.of(subject.settings, subject.pipeline.shape.edges is not None, seed=1)
    other.model.load_state_dict(torch.load(stored, weights_only=True))
    advice = (
        "after loading. Keep each tensor in a Parameter or buffer, and modules in a ModuleList."
    )
    _require_same(other(), subject(), advice)


def _outline(subject: _Subject) -> None:
    """Heddle plans a job's memory on a model without storage."""
    with torch.device("meta"):
        subject.settings.build(subject.pipeline.shape, "auto")


def _edge_inputs(subject: _Subject) -> None:
    def changed(bags: Bags) -> Bags:
        return bags if bags.edge_attr is None else replace(bags, edge_attr=1 - 2 * bags.edge_attr)

    if subject.model.needs.each_edge and subject.pipeline.shape.edges:
        before, advice = subject(), "the layer says Needs(each_edge=True), and ignores `edge_attr`."
        with subject.with_bags(changed):
            _require(_gap(subject(), before), advice)


CHECKS: dict[str, Callable[[_Subject], None]] = {
    "a row for each destination": _shapes,
    "empty bags, types and blocks": _empty_parts,
    "gradients": _gradients,
    "randomness": _randomness,
    "inputs left as they were": _inputs_kept,
    "independence of the other seeds": _other_seeds,
    "independence of the edges' order": _edge_order,
    "layer-wise inference": _inference,
    "reduced bags": _reduced,
    "state_dict": _state_dict,
    "construction on the meta device": _outline,
    "edge inputs": _edge_inputs,
}


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    try:
        if equals:
            return key, yaml.safe_load(value)
    except yaml.YAMLError:
        pass
    raise argparse.ArgumentTypeError(f"expected key=value, not {text!r}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m heddle.testing", description="Check a layer.")
    parser.add_argument("layer", help="my.module.Layer, or the name of one of PyG's layers")
    parser.add_argument("options", nargs="*", type=_option, help="key=value, for its constructor")
    given = parser.parse_args(arguments)
    try:
        check_layer(given.layer, **dict(given.options))
    except (HeddleError, AssertionError) as error:
        if error.__cause__ and not isinstance(error.__cause__, _Broken | HeddleError | ImportError):
            traceback.print_exception(error.__cause__)
        print(printable(f"Error: {error}"), file=sys.stderr)
        return exit_status(error)
    print(printable(f"{given.layer} passes all {len(CHECKS)} checks."))
    return 0


if __name__ == "__main__":
    sys.exit(main())
