import os

import pytest
import torch

from heddle.runtime.files import cache_root

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported, which torch may do first.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def private_graph_cache(tmp_path_factory):
    """Graphs go to a temporary cache. Kernels stay in the user's, to be compiled only once."""
    cache, kernels = tmp_path_factory.mktemp("cache"), cache_root() / "kernels"
    kernels.mkdir(exist_ok=True)
    (cache / "kernels").symlink_to(kernels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEDDLE_CACHE_DIR", str(cache))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        yield
