"""A stored model on a graph, old or new."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from heddle.data.assemble import find_relations, with_feature_dtype
from heddle.data.dataset import UNUSED, Dataset, RawGraph
from heddle.data.graph import Relation
from heddle.data.pairs import read_pairs
from heddle.data.readers.base import Reader, ReadOptions
from heddle.data.schema import align
from heddle.data.tables.values import codes
from heddle.errors import HeddleError, suggest
from heddle.models.build import ModelShape, build_model
from heddle.ranks import ALONE
from heddle.settings import DeviceSettings
from heddle.tasks.decoders import LinkHead
from heddle.tasks.edge_values import EdgeHead, pair_values
from heddle.tasks.edges import type_range
from heddle.tasks.labels import LabelHead
from heddle.tasks.link import pair_scores, top_targets
from heddle.tasks.node import node_embeddings, node_predictions
from heddle.tasks.ranking import Queries
from heddle.training.checkpoint import Description
from heddle.training.devices import choose_matmul, choose_placement
from heddle.training.inference import Inference
from heddle.training.memory import estimate_memory
from heddle.training.pipeline import Pipeline

log = logging.getLogger(__name__)

DEFAULT_TOP_K = 10
_HEADS = {"node": LabelHead, "edge": EdgeHead, "link": LinkHead, "unsupervised": LinkHead}


class Scorer:
    """All of the graph's edges carry messages here, those that training held out too."""

    def __init__(
        self,
        description: Description,
        weights: dict[str, Tensor],
        reader: Reader,
        drop: list[str],
        devices: DeviceSettings,
    ) -> None:
        self.devices = devices
        self.description, self.weights, self.drop = description, weights, drop
        self.kind = description.task.partition("_")[0]
        self.head: Any = _HEADS[self.kind](**description.head)
        self.raw = reader.read(
            ReadOptions(0, description.task, description.schema.encoders, {}, False)
        )

    def _load(self, raw: RawGraph) -> tuple[Dataset, Inference]:
        settings, schema = self.description.settings, self.description.schema
        dataset = with_feature_dtype(align(raw, schema, self.drop), settings.data.feature_dtype)
        for note in dataset.notes:
            log.warning("Note: %s", note)
        inputs = tuple(schema.types[name].inputs for name in dataset.graph.node_types)
        shape = ModelShape(inputs, dataset.graph.relation_counts, self.head.in_channels)
        with torch.device("meta"):
            outline = build_model(settings.model, shape)
        estimate = estimate_memory(settings, dataset, outline, settings.sampler.batch_size)
        placement = choose_placement(self.devices, estimate.for_prediction(), "fp32", ALONE)
        backend = choose_matmul("auto", placement, "fp32")
        with torch.device("meta"):
            model = build_model(settings.model, shape, backend)
        try:
            module = nn.ModuleDict({"model": model, "head": self.head})
            module.load_state_dict(self.weights, assign=True)
        except RuntimeError as error:
            raise HeddleError(f"The checkpoint's weights do not fit its model: {error}") from error
        self.head.to(placement.compute)
        return dataset, Inference(Pipeline.of(settings, dataset, model, placement))

    def embeddings(self, node_type: str) -> Iterator[pa.Table]:
        types = self.description.schema.types
        if node_type not in types:
            raise HeddleError(
                f"embeddings={node_type}: there is no such node type. {suggest(node_type, types)}"
            )
        dataset, embed = self._load(self.raw)
        return node_embeddings(dataset, node_type, embed, hidden=self.kind == "node")

    def predictions(
        self, pairs: Any, top_k: int | None, relation: str | None
    ) -> Iterator[pa.Table]:
        task = self.description.task
        if self.kind == "unsupervised":
            raise HeddleError("An unsupervised run has only embeddings. Add embeddings=NODE_TYPE")
        if (top_k or relation) and (self.kind != "link" or pairs is not None):
            raise HeddleError("top_k and relation go with link_prediction, and without pairs.")
        if self.kind == "node":
            if pairs is not None:
                raise HeddleError(f"pairs: a run of {task} scores nodes, not pairs.")
            return self._nodes()
        relations = tuple(Relation(*parts) for parts in self.description.target["relations"])
        if pairs is not None:
            return self._pairs(pairs, relations)
        if self.kind == "edge":
            raise HeddleError(f"A run of {task} scores the pairs of a table. Add pairs=FILE")
        return self._top_targets(relations, top_k or DEFAULT_TOP_K, relation)

    def _nodes(self) -> Iterator[pa.Table]:
        dataset, embed = self._load(self.raw)
        node_type = self.description.target["node_type"]
        known = codes(dataset.ids_of(node_type), self.description.split_ids)
        split = torch.from_numpy(np.append(self.description.split.numpy(), np.int8(UNUSED))[known])
        return node_predictions(dataset, node_type, split, self.head, embed)

    def _pairs(self, file: Any, relations: tuple[Relation, ...]) -> Iterator[pa.Table]:
        columns, links = self.description.target["columns"], self.kind == "link"
        pairs = read_pairs(file, self.raw, relations, columns, by_relation=links)
        # A pair must not see itself. With times, it sees only what came before it.
        timed = pairs.time is not None and columns[3] is not None
        dataset, embed = self._load(self.raw if timed else pairs.removed_from(self.raw))
        score: Any = pair_scores if links else pair_values
        return score(dataset, pairs.edges(dataset.graph), self.head, embed, pairs.time)

    def _top_targets(
        self, relations: tuple[Relation, ...], k: int, name: str | None
    ) -> Iterator[pa.Table]:
        dataset, embed = self._load(self.raw)
        graph = dataset.graph
        chosen = sorted(find_relations(relations, [name], "relation")) if name else relations
        anchors = [type_range(graph, relation.src) for relation in chosen]
        if len(chosen) > 1:  # Each source is asked only about the relations that it has.
            sources: list[Any] = [
                self.raw.edges[r].src if r in self.raw.edges else [] for r in chosen
            ]
            anchors = [
                nodes[np.unique(own).astype(int)]
                for nodes, own in zip(anchors, sources, strict=True)
            ]
        roles = torch.tensor([2 * graph.relations.index(relation) for relation in chosen])
        anchor = torch.cat(anchors)
        if len(anchor) == 0:
            raise HeddleError("This graph has no source node to find targets for.")
        role = roles.repeat_interleave(torch.tensor([len(nodes) for nodes in anchors]))
        return top_targets(dataset, Queries(anchor, role, anchor), k, self.head, embed)
