"""RelBench's own GNN on an F1 task, from the raw tables to predictions.

python relbench_side.py F1_FOLDER TASK SEED [EPOCHS]

The model and its settings are those of RelBench's examples/gnn_entity.py, with two changes. The
database is not cut at the test date, so each example sees the rows up to its own time. Words get
fixed random vectors in place of GloVe's, so that nothing is downloaded. It prints one line of JSON,
and writes relbench-TASK-SEED.csv in the working folder.
"""

import copy
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch
from common import report
from relbench import metrics
from relbench.datasets.f1 import F1Dataset
from relbench.modeling.graph import AttachTargetTransform, make_pkey_fkey_graph
from relbench.modeling.nn import HeteroEncoder, HeteroGraphSAGE, HeteroTemporalEncoder
from relbench.modeling.utils import get_stype_proposal, to_unix_time
from torch import Tensor, nn
from torch.nn import functional
from torch_frame.config import TextEmbedderConfig
from torch_geometric import seed_everything
from torch_geometric.loader import NeighborLoader

EPOCHS, BATCH_SIZE, LR, CHANNELS, FANOUTS = 10, 512, 0.005, 128, [128, 64]
GLOVE_WIDTH, GLOVE_SCALE = 300, 0.4
CLAMP_PERCENTILES = [2, 98]  # Predicted amounts are kept within these of the training labels.
ENTITY = "drivers"


def embed_texts(texts: list[str]) -> Tensor:
    """The mean of a vector for each word. F1's texts are names, which mostly serve as ids."""

    def vector(word: str) -> np.ndarray:
        return np.random.default_rng(zlib.crc32(word.encode())).normal(0, GLOVE_SCALE, GLOVE_WIDTH)

    means = [np.mean([vector(word) for word in text.lower().split() or [""]], 0) for text in texts]
    return torch.from_numpy(np.stack(means)).float()


def read_graph(folder: Path) -> tuple[Any, Any]:
    """By RelBench's own code, which is handed the folder in place of its download."""
    with tempfile.TemporaryDirectory() as unpacked:
        Path(unpacked, "raw").symlink_to(folder.resolve())
        with mock.patch("pooch.retrieve", return_value=unpacked):
            database = F1Dataset().get_db(upto_test_timestamp=False)
    # Newer files have empty positions, with which RelBench would take this column for text.
    standings = database.table_dict["standings"].df
    standings["position"] = pd.to_numeric(standings["position"], errors="coerce")
    texts = TextEmbedderConfig(embed_texts, batch_size=256)
    return make_pkey_fkey_graph(database, get_stype_proposal(database), texts)


def read_examples(folder: Path, task: str) -> pd.DataFrame:
    """RelBench numbers the drivers by their rows."""
    examples = pd.read_csv(folder / "labels" / f"{task}.csv", parse_dates=["date"])
    drivers = pd.read_csv(folder / "drivers.csv", index_col="driverId")
    nodes = [drivers.index.get_loc(driver) for driver in examples["driverId"]]
    return examples.assign(node=nodes).rename(columns={task: "label"})


def batches(graph: Any, examples: pd.DataFrame, shuffle: bool) -> NeighborLoader:
    return NeighborLoader(
        graph,
        FANOUTS,
        input_nodes=(ENTITY, torch.tensor(examples["node"].to_numpy())),
        input_time=torch.tensor(to_unix_time(examples["date"])),
        time_attr="time",
        temporal_strategy="uniform",
        transform=AttachTargetTransform(ENTITY, torch.tensor(examples["label"].to_numpy()).float()),
        batch_size=BATCH_SIZE,
        shuffle=shuffle,
    )


class Model(nn.Module):
    def __init__(self, graph: Any, column_statistics: Any) -> None:
        super().__init__()
        columns = {table: rows.col_names_dict for table, rows in graph.tf_dict.items()}
        self.rows = HeteroEncoder(CHANNELS, columns, column_statistics)
        self.ages = HeteroTemporalEncoder(list(graph.time_dict), CHANNELS)
        self.gnn = HeteroGraphSAGE(
            graph.node_types, graph.edge_types, CHANNELS, "sum", len(FANOUTS)
        )
        self.head = nn.Linear(CHANNELS, 1)

    def forward(self, batch: Any) -> Tensor:
        now = batch[ENTITY].seed_time
        x, ages = self.rows(batch.tf_dict), self.ages(now, batch.time_dict, batch.batch_dict)
        x |= {table: x[table] + age for table, age in ages.items()}
        return self.head(self.gnn(x, batch.edge_index_dict)[ENTITY][: len(now)]).squeeze(1)


def main() -> None:
    folder, task, seed = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    epochs = int(sys.argv[4]) if sys.argv[4:] else EPOCHS
    seed_everything(seed)
    graph, column_statistics = read_graph(folder)
    splits = dict(list(read_examples(folder, task).groupby("split")))
    loaders = {name: batches(graph, rows, name == "train") for name, rows in splits.items()}
    model = Model(graph, column_statistics)
    optimizer = torch.optim.Adam(model.parameters(), LR)
    is_amount = task == "position"
    loss = functional.l1_loss if is_amount else functional.binary_cross_entropy_with_logits
    metric, sign = (metrics.mae, -1) if is_amount else (metrics.roc_auc, 1)
    low, high = np.percentile(splits["train"]["label"], CLAMP_PERCENTILES)

    @torch.no_grad()
    def predicted(split: str) -> pd.DataFrame:
        model.eval()
        out = torch.cat([model(batch) for batch in loaders[split]])
        out = out.clamp(low, high) if is_amount else out.sigmoid()
        return splits[split].drop(columns="node").assign(prediction=out.numpy())

    def score(rows: pd.DataFrame) -> float:
        return float(metric(rows["label"].to_numpy(), rows["prediction"].to_numpy()))

    best = -np.inf
    for epoch in range(1, epochs + 1):
        model.train()
        for batch in loaders["train"]:
            optimizer.zero_grad()
            loss(model(batch), batch[ENTITY].y).backward()
            optimizer.step()
        valid = predicted("valid")
        if (found := sign * score(valid)) >= best:
            best, kept = found, (epoch, valid, copy.deepcopy(model.state_dict()))
    epoch, valid, weights = kept
    model.load_state_dict(weights)
    test = predicted("test")
    pd.concat([valid, test]).to_csv(f"relbench-{task}-{seed}.csv", index=False)
    name = metric.__name__
    report(valid={name: score(valid)}, test={name: score(test)}, best_epoch=epoch)


if __name__ == "__main__":
    main()
