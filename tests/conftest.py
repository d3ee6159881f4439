import gc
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


@pytest.fixture(autouse=True)
def working_gpu():
    """After a fault on the GPU, every later call in the process fails. xdist starts a new one."""
    yield
    if torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


class FailuresAtOnce:
    def __init__(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self.config.pluginmanager.get_plugin("terminalreporter")
            terminal.write(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)


def pytest_collection_finish():
    gc.freeze()  # The collector would go over all of torch's objects again and again.


def pytest_addoption(parser):
    parser.addoption(
        "--failures-at-once",
        action="store_true",
        help="Print each traceback as its test fails, so that a killed run still shows it.",
    )


def pytest_configure(config):
    if config.getoption("--failures-at-once") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(FailuresAtOnce(config))
