"""What `rgat` and `hgt` share: one softmax over all of a node's in-edges, and their settings."""

import math
from dataclasses import dataclass

from torch import Tensor

from heddle.data.batch import Needs
from heddle.data.blocks import Block
from heddle.models.base import LayerSettings
from heddle.models.layer import Layer, LayerShape
from heddle.models.messages import segment_ptr
from heddle.ops.attend import attend
from heddle.ops.term_types import Attending
from heddle.runtime.options import setting

HEADS = 4


class AttentionLayer(Layer):
    """A subclass gives the weights with which each source type attends, in `projections`.

    The heads share `channels` evenly, which is rounded up for that.
    """

    needs = Needs(each_edge=True, gathers=True)

    def __init__(self, shape: LayerShape, heads: int, channels: int) -> None:
        super().__init__(shape)
        self.heads, self.head_channels = heads, math.ceil(channels / heads)
        self.channels = heads * self.head_channels

    def projections(self, src_type: int) -> tuple[Tensor | None, ...]:
        """The fields of `Attending` from `key` to `shift`."""
        raise NotImplementedError

    def attended(
        self, sources: list[Tensor], block: Block, queries: Tensor, slope: float = 1.0
    ) -> Tensor:
        """`[destinations, channels]`, as `queries` are."""
        backend, by_type = self.shape.backend, []
        for number, (rows, bags) in enumerate(zip(sources, block.bags, strict=True)):
            layout = bags.index, bags.bag_ptr, segment_ptr(bags, backend), bags.dst
            by_type.append(
                Attending._make((rows, bags.edge_attr, *self.projections(number), *layout))
            )
        return attend(
            by_type, queries.unflatten(1, (self.heads, -1)), block, slope, backend
        ).flatten(1)


@dataclass
class HeadSettings(LayerSettings):
    heads: int | None = setting(
        None,
        f"Attention heads. In rgat and hgt they share the hidden width, and null is {HEADS}. Those "
        "of PyG's layers are averaged, and null is 1.",
        least=1,
        most=1024,
    )

    def __post_init__(self) -> None:
        # Where 1 is the default, it may be spelt out.
        if self.heads == 1 and self.kind not in ("", "rgat", "hgt"):
            self.heads = None
        super().__post_init__()
