"""Small specs over frames, and ways to look at what they read as."""

import pandas as pd

import heddle
from heddle.data.dataset import SPLITS
from heddle.ingest.read_options import ReadOptions


def read(spec, **options):
    return heddle.load_graph(spec).read(ReadOptions(**options))


def read_again(spec, trained, **options):
    """As a model that was trained on `trained` reads the spec."""
    return read(spec, encoders=trained.encoders, readings=trained.readings, **options)


def edge(columns, src, dst, **keys):
    """An edge table whose ends are the columns that are named as their types."""
    ends = {"src": {"type": src, "column": src}, "dst": {"type": dst, "column": dst}}
    return {"file": pd.DataFrame(columns)} | ends | keys


def node(columns, **keys):
    return {"file": pd.DataFrame(columns), "id": "id"} | keys


def named_edges(raw):
    return sorted(
        (raw.nodes[r.src].ids[s].as_py(), r.name, raw.nodes[r.dst].ids[d].as_py())
        for r, edges in raw.edges.items()
        for s, d in zip(edges.src, edges.dst, strict=True)
    )


def examples(raw):
    """{(id, time): (label, split)} for a target with a table of its own."""
    target = raw.target
    ids = raw.nodes[target.node_type].ids.take(target.nodes.numpy()).to_pylist()
    times = [None] * len(ids) if target.time is None else target.time.tolist()
    found = zip(target.labels.values.tolist(), [SPLITS[s] for s in target.split], strict=True)
    return dict(zip(zip(ids, times, strict=True), found, strict=True))
