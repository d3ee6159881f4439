"""Write a synthetic graph as plain arrays for the peers, with weights and outputs to check by.

python export.py FOLDER NAME TASK SCALE
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from heddle_side import trainer_for
from torch import Tensor

from heddle.data.dataset import TRAIN
from heddle.engine.layerwise import Inference
from heddle.training.trainer import Trainer

LINK_ITEMS = 100_000  # More than the timed steps take.


def items(trainer: Trainer) -> Tensor:
    """Rows of nodes and classes, or of sources, relations, destinations and both edge ids."""
    examples, graph = trainer.task.examples, trainer.pipeline.dataset.graph
    if not examples.relations:
        request = trainer.task.request(torch.arange(trainer.task.num_items), 0)
        return torch.stack([request.seeds, *request.targets])
    edges = examples.edges[:, examples.split == TRAIN]
    edges = edges[:, torch.randperm(edges.shape[1])[:LINK_ITEMS]]

    def keys(of: Tensor) -> Tensor:  # They ascend along the CSC.
        return (of[2] * len(graph.relations) + of[1]) * graph.num_nodes + of[0]

    both = keys(graph.with_reverses(edges))
    return torch.cat([edges, torch.searchsorted(keys(graph.edge_list()), both).view(2, -1)])


def tied_weights(layer: Any, kind: str) -> dict[str, Tensor]:
    """The peers share among node types the weights that Heddle keeps for each: tie them here."""
    layer.root.bias[:] = torch.randn(layer.root.bias.shape[1])
    for tied in [layer.root.weight] + [layer.weights.by_type] * (kind == "graphsage"):
        for weight in tied:
            weight.copy_(tied[0])
    root, bias = layer.root.weight[0], layer.root.bias[0]
    arrays = {"weight": torch.cat(list(layer.weights.by_type))}
    if kind != "rgat":
        return arrays | {"root": root, "bias": bias}
    for name in ("of_destination", "of_message", "of_relation"):
        arrays[name] = torch.cat([own.normal_(std=0.3) for own in getattr(layer, name)])
    return arrays | {"root.weight": root.T, "root.bias": bias} | layer.out.state_dict(prefix="out.")


def hgt_weights(layer: Any) -> dict[str, Tensor]:
    for weight in layer.parameters():  # Some start as zeros, ones or the identity.
        weight.add_(torch.randn_like(weight), alpha=0.05)

    def kqv(name: str) -> Tensor:
        by_type = zip(layer.keys, getattr(layer.query, name), layer.values, strict=True)
        return torch.stack(
            [torch.cat([getattr(k, name), q, getattr(v, name)], dim=-1) for k, q, v in by_type]
        )

    return {
        "kqv": kqv("weight"),
        "kqv_bias": kqv("bias"),
        "k_rel": torch.cat([own.relation for own in layer.keys], dim=1),
        "v_rel": torch.cat([own.relation for own in layer.values], dim=1),
        "priors": torch.cat(list(layer.priors), dim=1),
        "out": torch.stack(list(layer.out.weight)),
        "out_bias": layer.out.bias,
        "skip": torch.stack(list(layer.skips)),
    }


@torch.no_grad()
def reference(trainer: Trainer, kind: str, with_outputs: bool) -> dict[str, Tensor]:
    model: Any = trainer.pipeline.model
    arrays: dict[str, Tensor] = {}
    for number, layer in enumerate(model.layers):
        weights = hgt_weights(layer) if kind == "hgt" else tied_weights(layer, kind)
        arrays |= {f"{kind}.{number}.{name}": weight for name, weight in weights.items()}
    if not with_outputs:
        return arrays
    if tables := [e.embedding.weight.normal_() for e in model.encoders if e.embedding]:
        arrays[f"{kind}.embedding"] = torch.cat(tables)
    nodes = torch.arange(*trainer.pipeline.dataset.graph.type_starts[-2:])
    return arrays | {f"{kind}.expected": Inference(trainer.pipeline)(nodes)}


def main() -> None:
    folder, name, task, scale = Path(sys.argv[1]), sys.argv[2], sys.argv[3], float(sys.argv[4])
    meta: dict[str, Any] = {"name": name, "task": task, "scale": scale}
    trainer = trainer_for(folder, meta, "rgcn")
    dataset = trainer.pipeline.dataset
    graph = dataset.graph
    arrays = {
        "ptr": graph.edge_ptr[graph.run_ptr],
        "source": graph.source,
        "relation": graph.run_relation.byte().repeat_interleave(graph.edge_ptr.diff()),
        "x": torch.cat([f.dense for f in dataset.features if isinstance(f.dense, Tensor)]),
        "items": items(trainer),
    }
    arrays |= reference(trainer, "rgcn", scale < 1)
    for kind in ("graphsage", *(("rgat", "hgt") if name == "mag" else ())) if scale < 1 else ():
        arrays |= reference(trainer_for(folder, meta, kind), kind, True)
    for key, array in arrays.items():
        np.save(folder / f"{key}.npy", array.detach().numpy())
    meta |= {
        "nodes": graph.num_nodes,
        "edges": len(graph.source),
        "relations": len(graph.relations),
        "outputs": trainer.task.head.in_channels,
        "links": bool(trainer.task.examples.relations),
        "type_starts": graph.type_starts,
        "ends": [[graph.node_types.index(end) for end in (r.src, r.dst)] for r in graph.relations],
        "first_with_features": graph.num_nodes - len(arrays["x"]),  # The others sort first.
    }
    (folder / "meta.json").write_text(json.dumps(meta))


main()
