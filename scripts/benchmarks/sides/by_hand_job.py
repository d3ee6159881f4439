"""Will a customer buy in the next 30 days? With pandas and LightGBM, on hand-made aggregates.

python by_hand_job.py SALES OUTPUT VALID_DATE TEST_DATE
"""

import sys

import lightgbm
import pandas as pd
from sklearn.metrics import roc_auc_score

MONTH = pd.Timedelta(days=30)


def examples(sales: pd.DataFrame, now: pd.Timestamp) -> pd.DataFrame:
    past = sales[sales.InvoiceDate <= now]
    past = past.assign(age=(now - past.InvoiceDate) / MONTH, spent=past.Quantity * past.UnitPrice)
    rows = past.groupby("CustomerID").age.agg(["min", "max", "size"])
    for months in (0.25, 1, 3, 12):
        recent = past[past.age <= months].groupby("CustomerID").spent.agg(["size", "sum", "mean"])
        rows = rows.join(recent.add_suffix(f"_{months}"))
    buyers = sales.CustomerID[sales.InvoiceDate.between(now, now + MONTH, "right")]
    return rows.assign(time=now, label=rows.index.isin(buyers))


def main(path: str, output: str, valid: pd.Timestamp, test: pd.Timestamp) -> None:
    sales = pd.read_csv(path, parse_dates=["InvoiceDate"])
    dates = [test - n * MONTH for n in range((test - sales.InvoiceDate.min()) // MONTH + 1)]
    rows = pd.concat(examples(sales, now) for now in dates)
    x, y, time = rows.drop(columns=["time", "label"]), rows.label, rows.time
    held_out = (time >= valid) & (time < test)
    trees = lightgbm.train(
        {"objective": "binary", "learning_rate": 0.05, "verbose": -1, "early_stopping_round": 30},
        lightgbm.Dataset(x[time < valid], y[time < valid]),
        1000,
        [lightgbm.Dataset(x[held_out], y[held_out])],
    )
    rows["p"] = trees.predict(x)
    rows[["time", "p"]].to_parquet(output)
    print("Test ROC AUC:", roc_auc_score(y[time >= test], rows.p[time >= test]))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], pd.Timestamp(sys.argv[3]), pd.Timestamp(sys.argv[4]))
