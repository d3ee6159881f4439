"""Will a customer buy in the next 30 days? With pandas and PyG, from the table to predictions.

python retail_pyg_job.py SALES OUTPUT VALID_DATE TEST_DATE EPOCHS WORKERS
"""

import copy
import sys
from typing import Any

import numpy as np
import pandas as pd
import retail_model
import torch
from common import report
from retail_model import UNIT, Model, Training, loader
from sklearn.metrics import roc_auc_score
from torch import Tensor

EVALUATION_BATCH = 2048


def read_sales(path: str) -> tuple[dict[str, Any], Any]:
    """The sales' arrays, and the customers' ids."""
    columns = ["CustomerID", "StockCode", "InvoiceDate", "Quantity", "UnitPrice"]
    sales = pd.read_csv(path, usecols=columns, dtype={"StockCode": str}, parse_dates=columns[2:3])
    sales = sales[(sales.Quantity > 0) & sales.CustomerID.notna()].sort_values(columns[:3:2])
    customer, ids = pd.factorize(sales.CustomerID.astype(int))
    time = sales.InvoiceDate.to_numpy("datetime64[s]").astype(float)
    ends = {"customer": customer, "product": pd.factorize(sales.StockCode)[0]}
    return ends | {"time": time, "history_columns": sales[columns[3:]].to_numpy()}, ids


def examples(sales: dict[str, Any], anchor: float) -> dict[str, Any]:
    """Every 30 days, each customer who has bought by then."""
    customer, time, found = sales["customer"], sales["time"], []
    for now in np.arange(time.min() + (anchor - time.min()) % UNIT, time.max() - UNIT, UNIT):
        seeds = np.unique(customer[time <= now])
        labels = np.isin(seeds, customer[(time > now) & (time <= now + UNIT)])
        found.append((seeds, np.full(len(seeds), now), labels))
    columns = map(np.concatenate, zip(*found, strict=True))
    return dict(zip(("seeds", "seed_time", "labels"), columns, strict=True))


def scaled(values: np.ndarray, fitted_on: np.ndarray) -> np.ndarray:
    values = np.arcsinh(values)
    return (values - values[fitted_on].mean(0)) / values[fitted_on].std(0)


def main(path: str, output: str, valid: str, test: str, epochs: str, workers: str) -> None:
    torch.manual_seed(0)
    starts = [pd.Timestamp(date).timestamp() for date in (valid, test)]
    arrays, ids = read_sales(path)
    arrays |= examples(arrays, starts[0])
    arrays["features"] = scaled(arrays["history_columns"], arrays["time"] <= starts[0])
    split, labels = np.searchsorted(starts, arrays["seed_time"], "right"), arrays["labels"]
    history = torch.from_numpy(scaled(retail_model.history(arrays).numpy(), split == 0))
    data = retail_model.graph(arrays)
    model = Model(data.edge_attr.shape[1], history.shape[1])
    training = Training(model, history[split == 0], torch.from_numpy(labels[split == 0]))
    options = {"num_workers": int(workers), "persistent_workers": workers != "0"}
    batches = loader(data, arrays, split == 0, shuffle=True, **options)
    held_out = list(loader(data, arrays, split == 1, batch_size=EVALUATION_BATCH))

    @torch.no_grad()
    def scores(model: Model, batches: Any, history: Tensor) -> np.ndarray:
        return (
            torch.cat([model.eval()(batch, history) for batch in batches]).sigmoid()[:, 0].numpy()
        )

    best_auc, best = 0.0, model
    for _ in range(int(epochs)):
        for batch in batches:
            training.step(batch)
        averaged = copy.deepcopy(model)
        averaged.load_state_dict(dict(zip(model.state_dict(), training.averages, strict=True)))
        auc = roc_auc_score(labels[split == 1], scores(averaged, held_out, history[split == 1]))
        if auc > best_auc:
            best_auc, best = auc, averaged
    found = scores(best, loader(data, arrays, slice(None), batch_size=EVALUATION_BATCH), history)
    dates = pd.to_datetime(arrays["seed_time"], unit="s")
    pd.DataFrame({"id": ids[arrays["seeds"]], "time": dates, "p": found}).to_parquet(output)
    test_auc = roc_auc_score(labels[split == 2], found[split == 2])
    report(valid={"roc_auc": best_auc}, test={"roc_auc": test_auc})


if __name__ == "__main__":
    main(*sys.argv[1:])
