"""A command imports nothing large that it does not use."""

import pytest

from tests.commands import command, quick
from tests.helpers import python

UNUSED = {
    *("torch._dynamo", "torch.distributed.checkpoint", "sympy", "triton", "pandas", "sklearn"),
    *("torch_geometric", "matplotlib", "wandb", "fastapi", "transformers", "pyoxigraph"),
    *("bs4", "diskcache"),
}
PROGRAM = "import sys; from heddle import cli; cli.predict(); print(*sys.modules)"
FORECAST = """
edges:
  bought: {file: sales.csv, src: {type: user, column: u}, dst: {type: item, column: i}, time: t}
predict: {node: user, forecast: {of: bought, aggregate: count}, horizon: 10}
"""


@pytest.mark.slow
@pytest.mark.parametrize("graph", ["bundled", "forecast"])
def test_prediction_imports_nothing_large_that_it_does_not_use(graph, tmp_path):
    (tmp_path / "graph.yaml").write_text(FORECAST)
    sales = (f"{t * t % 11},{t % 7},{t}" for t in range(200))
    (tmp_path / "sales.csv").write_text("\n".join(["u,i,t", *sales]))
    keys = quick(tmp_path / "graph.yaml")[2 * (graph == "bundled") :]
    command("train", *keys, "trainer.evaluate=false", "run_dir=run", cwd=tmp_path)
    result = python("-c", PROGRAM, "run_dir=run", "output=scores.csv", cwd=tmp_path)
    assert (tmp_path / "scores.csv").exists(), result.stderr
    imported = set(result.stdout.split())
    assert "heddle.predict.command" in imported and not imported & UNUSED


def test_init_does_not_wait_for_torch(tmp_path):
    (tmp_path / "users.csv").write_text("user_id,age\n1,30\n2,41\n3,52\n")
    (tmp_path / "visits.csv").write_text("user_id,shop_id\n1,7\n1,8\n2,7\n3,8\n")
    program = "import sys; from heddle import console; console.init(); print(*sys.modules)"
    result = python("-c", program, tmp_path)
    assert (tmp_path / "graph.yaml").exists(), result.stderr
    assert not {"torch", "numba", "hydra"} & set(result.stdout.split())
