"""Links with times on two ranks, from the candidates to the blend and the report."""

import json

import pytest
import yaml

import heddle
from tests.distributed.test_ranks import torchrun
from tests.helpers import ROOT
from tests.tables import table
from tests.tasks.test_timed_links import QUESTIONS, letters

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("question", ["repeats", "forecast"])
def test_two_ranks_store_the_model_that_they_measured(question, tmp_path):
    letters().to_csv(tmp_path / "letters.csv", index=False)
    edges = {"e": table({}, "n", "n", time="t", relation="kind") | {"file": "letters.csv"}}
    spec = {"edges": edges, "predict": {"edge": "e"} | QUESTIONS[question]}
    (tmp_path / "graph.yaml").write_text(yaml.safe_dump(spec))
    keys = "data=tables data.path=graph.yaml devices=cpu tracking=none trainer.epochs=2 run_dir=run"
    result = torchrun(ROOT / "train.py", *keys.split(), "task.k=3", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["ranks"] == 2 and summary["members"].keys() == {"gnn", "trees"}
    alone = heddle.Run(tmp_path / "run").evaluate()["test"]
    assert alone == pytest.approx(summary["test"], abs=1e-3)
