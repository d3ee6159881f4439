"""How many test labels the interval from the 0.1 to the 0.9 quantile holds, on online-retail.

python scripts/benchmarks/quantiles.py DATA

The label is a customer's revenue in the next 30 days.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
import yaml
from forecasts import FORECASTS, HERE

import heddle


def main(data: Path) -> None:
    spec = yaml.safe_load((HERE / "graphs" / "online-retail.yaml").read_text())
    spec["edges"]["bought"] |= {
        "file": str(data.absolute() / "online-retail" / "sales.csv.gz"),
        "compute": {"revenue": "Quantity * UnitPrice"},
    }
    forecast = {"of": "bought", "aggregate": "sum", "column": "revenue"}
    predict = FORECASTS["buys_again"].predict | {"forecast": forecast, "quantiles": [0.1, 0.9]}
    with tempfile.TemporaryDirectory() as folder:
        graph = heddle.load_graph(spec | {"predict": predict})
        run = heddle.train(graph, run_dir=folder, tracking="none", report={"enabled": False})
        rows = pd.read_parquet(run.run_dir / "predictions.parquet")
    for split in ("valid", "test"):
        part = rows[rows.split == split]
        below, above = (part.label < part["q0.1"]).mean(), (part.label > part["q0.9"]).mean()
        print(
            f"{split}: {1 - below - above:.1%} of {len(part):,} labels are inside, {below:.1%} "
            f"below and {above:.1%} above; {(part.label == 0).mean():.1%} are 0"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    main(parser.parse_args().data)
