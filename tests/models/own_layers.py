"""Layers as a user would write them, outside the package."""

import torch
from torch import nn
from torch_geometric.nn import MessagePassing

from heddle.models import Layer, Needs, root_rows


class Averaged(Layer):
    """A mean of messages with dropout, gated by the edge's features where there are any."""

    needs = Needs(each_edge=True)

    def __init__(self, shape, dropout=0.0):
        super().__init__(shape)
        out, self.dropout = shape.out_channels, nn.Dropout(dropout)
        self.own = nn.ModuleList(nn.Linear(width, out) for width in shape.in_channels)
        self.messages = nn.ModuleList(
            nn.Linear(shape.in_channels[src], out) for src, _ in shape.relations
        )

    def forward(self, sources, block):
        by_type = zip(self.own, sources, block.bags, strict=True)
        out = [own(self.roots(rows, bags)) for own, rows, bags in by_type]
        for linear, edges in zip(self.messages, self.relation_edges(block), strict=True):
            src, dst = edges.edge_index
            rows = self.gated(linear(sources[edges.src_type].index_select(0, src)), edges.edge_attr)
            shares = self.dropout(rows) / dst.bincount()[dst, None]
            out[edges.dst_type] = out[edges.dst_type].index_add(0, dst, shares)
        return self.finish(torch.cat(out), block)

    def roots(self, rows, bags):
        return root_rows(rows, bags)

    def gated(self, rows, edge_attr):
        return rows if edge_attr is None else rows * edge_attr.sum(1, keepdim=True).sigmoid()

    def finish(self, out, block):
        return out


class Difference(MessagePassing):
    """In the style of PyG."""

    def __init__(self, in_channels, out_channels, dropout=0.0):
        super().__init__(aggr="mean")
        self.mlp = nn.Sequential(nn.Dropout(dropout), nn.Linear(in_channels, out_channels))

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return self.mlp(x_j - x_i)
