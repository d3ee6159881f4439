"""Graphs from data frames, and short runs on them."""

import numpy as np
import pandas as pd

import heddle
from heddle.dataset.load import load_dataset
from heddle.dataset.readers.registry import DataSettings
from heddle.ingest.read_options import ReadOptions


def table(frame, src="user", dst="item", **keys):
    ends = {"src": {"type": src, "column": "s"}, "dst": {"type": dst, "column": "d"}}
    return {"file": pd.DataFrame(frame)} | ends | keys


def graph_of(edges, predict, nodes=None):
    return heddle.load_graph({"nodes": nodes, "edges": edges, "predict": predict})


def dataset_of(graph, task="auto"):
    return load_dataset(graph, DataSettings(), ReadOptions(task=task))


def train(graph, folder, epochs=5, **settings):
    return heddle.train(
        graph,
        run_dir=folder,
        tracking="none",
        **{"trainer.epochs": epochs, "report.enabled": False} | settings,
    )


def noise(size=3000, nodes=150, seed=0):
    random = np.random.default_rng(seed)
    columns = {key: random.integers(nodes, size=size) for key in "sd"}
    return pd.DataFrame(columns | {"t": random.permutation(size), "y": random.integers(1, 6, size)})
