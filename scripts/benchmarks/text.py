"""Accuracy on the bundled graph with its definitions as words, as a model's vectors, and as both.

python scripts/benchmarks/text.py --seeds 3
"""

import argparse
import statistics
import tempfile
from typing import Any

import numpy as np
import pandas as pd
import yaml

import heddle
from heddle.dataset.readers.tables import WORDNET


def graph(features: dict[str, Any], share: float) -> Any:
    """A tenth of the verbs validate, a tenth test, and `share` of them train."""
    spec = yaml.safe_load(WORDNET.read_text())
    for entry in (*spec["nodes"].values(), *spec["edges"].values()):
        entry["file"] = str(WORDNET.parent / entry["file"])
    verbs = pd.read_csv(spec["nodes"]["verb"]["file"], dtype=str)
    draw = np.random.default_rng(0).random(len(verbs))
    split = np.select([draw < share, draw > 0.9, draw > 0.8], ["train", "test", "valid"], "")
    spec["nodes"]["verb"].update(
        file=verbs.assign(copy=verbs.definition, split=split), features=features
    )
    spec["predict"]["split"] = "split"
    return heddle.load_graph(spec)


def main() -> None:
    parser = argparse.ArgumentParser(description="Mean accuracy over seeds 0, 1, ...")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    arguments = parser.parse_args()
    words: dict[str, Any] = {"copy": "text"}
    vectors: dict[str, Any] = {"definition": {"type": "text", "model": arguments.model}}
    for share in (0.8, 0.05):
        for name, features in {"words": words, "model": vectors, "both": words | vectors}.items():
            data, results = graph(features, share), []
            for seed in range(arguments.seeds):
                with tempfile.TemporaryDirectory() as folder:
                    run = heddle.train(
                        data, seed=seed, run_dir=folder, tracking="none", report={"enabled": False}
                    )
                    results.append(run.summary)
            valid, test = (
                statistics.mean(result[split]["accuracy"] for result in results)
                for split in ("valid", "test")
            )
            print(f"{share:.0%} train, {name}: valid {valid:.3f}, test {test:.3f}", flush=True)


if __name__ == "__main__":
    main()
