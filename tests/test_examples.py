import runpy

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize("name", ["rgcn_on_hetero_data", "unsupervised_graphsage"])
def test_an_example_learns(name):
    """Chance is a quarter."""
    assert runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["accuracy"] > 0.85


@pytest.mark.slow
def test_the_loop_with_its_own_loss_learns_and_leaves_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = runpy.run_path(str(ROOT / "examples" / "own_loss.py"))
    assert found["accuracy"] > 0.75 and (found["run"].run_dir / "report.html").exists()
