import runpy

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize("name", ["rgcn_on_hetero_data", "unsupervised_graphsage"])
def test_an_example_learns(name):
    """Chance is a quarter."""
    assert runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["accuracy"] > 0.85
