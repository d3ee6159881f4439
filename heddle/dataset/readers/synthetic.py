"""Seeded random graphs with heavy-tailed degrees, for benchmarks. Their labels are noise."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from heddle.data.dataset import Labels, NodeTarget, RawGraph, RawNodes
from heddle.data.graph import Edges, Relation
from heddle.data.mapped import RowWriter
from heddle.dataset.readers.base import NamedReaderSettings, Reader
from heddle.ingest.read_options import ReadOptions
from heddle.questions.splits import random_split
from heddle.runtime.errors import HeddleError, suggest
from heddle.runtime.options import setting

WIDTH = 128


@dataclass(frozen=True)
class _Shape:
    nodes: dict[str, int]  # The first type has the labels.
    # Each relation's edge count, and the exponent `a` of each end: ids are floor(n * u**a).
    edges: dict[Relation, tuple[int, float, float]]
    classes: int
    featureless: tuple[str, ...] = ()


def _mag(featureless: tuple[str, ...] = ()) -> _Shape:
    """The node and edge counts of ogbn-mag."""
    return _Shape(
        {"paper": 736_389, "author": 1_134_649, "institution": 8_740, "field_of_study": 59_965},
        {
            Relation("author", "writes", "paper"): (7_145_660, 2, 1),
            Relation("paper", "cites", "paper"): (5_416_271, 1, 3),
            Relation("paper", "has_topic", "field_of_study"): (7_505_078, 1, 5),
            Relation("author", "affiliated_with", "institution"): (1_043_998, 1, 4),
        },
        349,
        featureless,
    )


def _kg(relations: int = 128, hub: bool = False) -> _Shape:
    """A knowledge graph whose relation sizes follow Zipf's law."""
    shares = np.cumsum(1 / np.arange(1, relations + 1))
    sizes = np.diff(np.round(5_000_000 * shares / shares[-1]), prepend=0)
    edges = {
        Relation("entity", f"r{number:04}", "entity"): (int(size), 2.0, 3.0)
        for number, size in enumerate(sizes)
    }
    if hub:  # So steep an exponent sends every edge to the first node.
        edges[Relation("entity", "to_hub", "entity")] = 1_000_000, 1.0, 1e9
    return _Shape({"entity": 500_000}, edges, 16)


SHAPES = {
    "mag": _mag(),
    "mag_embed": _mag(("author", "institution", "field_of_study")),
    "kg": _kg(),
    "kg_2000": _kg(2000),
    "kg_hub": _kg(hub=True),
}


@dataclass
class SyntheticSettings(NamedReaderSettings):
    scale: float = setting(
        1.0, "Synthetic: multiplies the node and edge counts.", above=0, most=1000
    )

    def open(self) -> Reader:
        return SyntheticReader(str(self.name), self.scale)


class SyntheticReader(Reader):
    """`scale` multiplies the node and edge counts alike, so mean degrees stay as they are."""

    def __init__(self, name: str, scale: float = 1.0) -> None:
        if name not in SHAPES:
            raise HeddleError(f"data.name: there is no synthetic '{name}'. {suggest(name, SHAPES)}")
        self.name, self.scale = name, scale

    def inputs(self) -> tuple[Any, list[Path]]:
        return [self.name, self.scale], []

    def read(self, options: ReadOptions) -> RawGraph:
        shape, random = SHAPES[self.name], np.random.default_rng(0)
        counts = {name: max(1, round(count * self.scale)) for name, count in shape.nodes.items()}
        orders = {name: random.permutation(n).astype(np.int32) for name, n in counts.items()}

        def endpoints(node_type: str, size: int, exponent: float) -> np.ndarray:
            ranks = counts[node_type] * random.random(round(size * self.scale)) ** exponent
            return orders[node_type][ranks.astype(np.int64)]

        edges = {
            r: Edges(endpoints(r.src, size, a_src), endpoints(r.dst, size, a_dst))
            for r, (size, a_src, a_dst) in shape.edges.items()
        }
        name = next(iter(counts))
        classes = random.integers(shape.classes, size=counts[name])
        names = tuple(map(str, range(shape.classes)))
        split = torch.from_numpy(random_split(np.zeros_like(classes), options.split_seed))
        target = NodeTarget(name, Labels("multiclass", names, torch.from_numpy(classes)), split)
        nodes = {
            name: RawNodes(count, embedding_min_degree=0)
            if name in shape.featureless
            else RawNodes(count, dense=_noise(random, count))
            for name, count in counts.items()
        }
        return RawGraph(nodes, edges, target)


def _noise(random: np.random.Generator, count: int) -> torch.Tensor:
    writer = RowWriter(count)
    for start in range(0, count, 65_536):
        shape = min(65_536, count - start), WIDTH
        writer.append(torch.from_numpy(random.standard_normal(shape, np.float32)))
    return writer.finish()
