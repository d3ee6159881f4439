"""The head for links: a decoder that scores pairs, and the loss against negatives."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from heddle.data.transfer import send
from heddle.models.messages import linear
from heddle.tasks.base import Head


class LinkHead(Head):
    """`score(s, r, d) = query(h_s, r) . h_d`, and likewise from the destination.

    - `dot`: `h_s . h_d`.
    - `distmult` (Yang et al. 2015): `sum(h_s * w_r * h_d)`.
    - `complex` (Trouillon et al. 2016): `Re sum(h_s * w_r * conj(h_d))`, where the two halves of
      a vector are its real and imaginary parts.

    With `reciprocal`, the query from the destination has a vector of its own for each relation.
    `penalty` weighs the N3 regulariser (Lacroix et al. 2018) on the three vectors of each edge.
    """

    def __init__(
        self,
        decoder: str,
        channels: int,
        relations: int,
        reciprocal: bool,
        loss_name: str,
        penalty: float = 0.0,
    ) -> None:
        super().__init__()
        self.decoder, self.in_channels, self.relations = decoder, channels, relations
        self.reciprocal, self.loss_name, self.penalty = reciprocal, loss_name, penalty
        rows = 0 if decoder == "dot" else relations * (1 + reciprocal)
        self.relation = nn.Parameter(torch.randn(rows, channels) * 0.05)

    def describe(self) -> dict[str, Any]:
        keys = "decoder", "relations", "reciprocal", "loss_name", "penalty"
        return {key: getattr(self, key) for key in keys} | {"channels": self.in_channels}

    def query(self, anchors: Tensor, role: Tensor) -> Tensor:
        """`[queries, channels]`, for the roles of `ranking.Queries`, on the head's device."""
        anchors, role = send(anchors, self.device), send(role, self.device)
        if self.decoder == "dot":
            return anchors
        vectors = self._vectors(role)
        if self.decoder == "distmult":
            return anchors * vectors
        (a, b), (c, d) = anchors.chunk(2, dim=1), vectors.chunk(2, dim=1)
        d = d * (1 - 2 * (role % 2))[:, None]  # Towards the source, the relation is conjugated.
        return torch.cat([a * c - b * d, a * d + b * c], dim=1)

    def against(self, anchors: Tensor, role: Tensor, columns: Tensor) -> Tensor:
        """`[queries, candidates]`, where each candidate's embedding is one of the `columns`."""
        return linear(self.query(anchors, role), columns, None, "auto")

    def of_pairs(self, src: Tensor, dst: Tensor, relation: Tensor) -> Tensor:
        return (self.query(src, 2 * relation).to(dst.device) * dst).sum(1)

    def _vectors(self, role: Tensor) -> Tensor:
        return self.relation.index_select(0, role if self.reciprocal else role // 2)

    def _cubes(self, vectors: Tensor) -> Tensor:
        if self.decoder != "complex":
            return vectors.abs().pow(3).sum()
        real, imaginary = vectors.chunk(2, dim=1)
        return (real**2 + imaginary**2).pow(1.5).sum()

    def loss(self, outputs: Tensor, *targets: Tensor) -> Tensor:
        """
        Args:
            outputs: Rows for the edges' sources, their destinations, and then the candidates.
            targets: The queries' roles as `[directions, edges]`, and flags for the candidates that
                are no negatives of a query: `[queries, candidates]` where all share them, and
                `[queries, 1, negatives]` where each query has its own.
        """
        roles, not_negative = targets
        role, edges = roles.flatten(), roles.shape[1]
        src, dst, candidates = outputs.split([edges, edges, len(outputs) - 2 * edges])
        both = len(role) > edges
        queries = self.query(torch.cat([src, dst]) if both else src, role)
        positive = (queries * (torch.cat([dst, src]) if both else dst)).sum(1)
        if not_negative.dim() == 3:
            not_negative = not_negative[:, 0]
            rows = candidates.view(len(role), -1, outputs.shape[1])
            negative = (rows * queries[:, None]).sum(2)
        else:
            negative = linear(queries, candidates.T, None, "auto")
        total = self._loss(positive, negative, not_negative).sum() / len(roles)
        if self.penalty:
            relations = 0 if self.decoder == "dot" else self._cubes(self._vectors(role))
            total = total + self.penalty * (
                self._cubes(outputs[: 2 * edges]) + relations / len(roles)
            )
        return total

    def _loss(self, positive: Tensor, negative: Tensor, not_negative: Tensor) -> Tensor:
        if self.loss_name == "softmax":
            return _SoftmaxLoss.apply(positive, negative, not_negative)
        negative = negative.masked_fill(not_negative, -torch.inf)
        count = (not_negative.shape[1] - not_negative.sum(1)).clamp(min=1)
        if self.loss_name == "bpr":
            return functional.softplus(negative - positive[:, None]).sum(1) / count
        return functional.softplus(-positive) + functional.softplus(negative).sum(1) / count


class _SoftmaxLoss(torch.autograd.Function):
    """`-log softmax` of the positive among its negatives. The score matrix dominates a step, and
    this passes over it a third as often as autograd would."""

    @staticmethod
    def forward(ctx: Any, positive: Tensor, negative: Tensor, not_negative: Tensor) -> Tensor:
        weights = negative.masked_fill(not_negative, -torch.inf)
        top = torch.maximum(weights.amax(1), positive)
        weights.sub_(top[:, None]).clamp_(min=-60).exp_()  # The floor avoids slow denormals.
        of_positive = (positive - top).exp()
        total = weights.sum(1) + of_positive
        ctx.save_for_backward(weights, of_positive, total)
        return total.log() + top - positive

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        weights, of_positive, total = ctx.saved_tensors
        return grad * (of_positive / total - 1), weights * (grad / total)[:, None], None
