"""Short runs of one seed, by whichever Heddle is on the path. It prints their losses and metrics.

python short_runs.py FOLDER
"""

import json
import sys
from pathlib import Path
from typing import Any

import heddle

SHOP = Path(__file__).resolve().parents[3] / "tests" / "released" / "tables"
COMMON = {
    "seed": 1,
    "devices": "cpu",
    "tracking": "none",
    "report.enabled": False,
    "trainer.epochs": 100,
    "trainer.max_steps": 12,
    "trainer.log_every": 1,
}


def generated(name: str) -> dict[str, Any]:
    return {"data": "synthetic", "data.name": name, "data.scale": 0.002, "sampler.batch_size": 128}


def shop(name: str) -> dict[str, Any]:
    return {"data": "tables", "data.path": str(SHOP / f"{name}.yaml"), "sampler.batch_size": 16}


CASES = {
    "MAG, R-GCN": generated("mag") | {"model": "rgcn"},
    "MAG, GraphSAGE": generated("mag") | {"model": "graphsage"},
    "MAG with learned rows, R-GCN": generated("mag_embed"),
    "KG, R-GCN with bases": generated("kg") | {"model.num_bases": 4},
    "WordNet verbs": {"data": "wordnet"},
    "KG links": generated("kg") | {"task": "link_prediction"},
    "MAG, unsupervised": generated("mag") | {"task": "unsupervised", "model": "graphsage"},
    "timed links": shop("link_prediction_timed"),
    "timed amounts of nodes": shop("node_regression_timed"),
    "classes of edges": shop("edge_classification"),
}


def outcome(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    places = {"run_dir": str(folder), "data.cache_dir": str(folder.parent / "cache")}
    summary = heddle.train(**COMMON | settings | places).summary
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {
        "losses": [record["train/loss"] for record in records if "train/loss" in record],
        "metrics": {f"{s}/{k}": v for s in ("valid", "test") for k, v in summary[s].items()},
    }


def main() -> None:
    folder = Path(sys.argv[1])
    found = {name: outcome(case, folder / name) for name, case in CASES.items()}
    print(json.dumps({"tree": str(Path(heddle.__file__).parents[1]), "cases": found}))


if __name__ == "__main__":
    main()
