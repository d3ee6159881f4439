import pytest
import torch

from heddle.engine.checkpoint import BEST, load_checkpoint
from tests.distributed import own_loop
from tests.distributed.test_ranks import torchrun
from tests.shop import write_shop


@pytest.mark.slow
def test_a_loop_of_ones_own_gives_on_two_ranks_what_it_gives_on_one(tmp_path):
    graph = write_shop(tmp_path / "shop")
    result = torchrun(own_loop.__file__, graph, tmp_path, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in range(2))
    assert first == second
    for name, (loss, folder) in own_loop.outcomes(graph, tmp_path).items():
        for found in first:
            assert found[name][0] == pytest.approx(loss, abs=1e-6)
            weights = (load_checkpoint(own / BEST)[1] for own in (found[name][1], folder))
            torch.testing.assert_close(*weights, atol=1e-6, rtol=0)
