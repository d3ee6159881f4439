"""The commands that need Hydra or torch."""

import argparse
import ctypes
import json
import os
import sys
import textwrap
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from heddle.runtime.imports import keep_arrow_from_importing_pandas, uncollected

with uncollected():
    import hydra
    import psutil
    from hydra.core.hydra_config import HydraConfig
    from hydra.types import RunMode
    from omegaconf import DictConfig, OmegaConf

    from heddle import config
    from heddle.console import as_command, show_log
    from heddle.console import init as init  # An editable install's script may still name it here.
    from heddle.dataset.readers.registry import open_reader
    from heddle.engine import migrate
    from heddle.engine.out_of_memory import memory_advice
    from heddle.overrides import keys_in
    from heddle.reporting import compare as comparison
    from heddle.runtime import launcher
    from heddle.runtime.errors import HeddleError
    from heddle.runtime.terminal import printable
    from heddle.settings import Settings
    from heddle.sweep import current_sweep, with_sweep_callback


def train() -> None:
    sweep = current_sweep()

    def run(composed: DictConfig) -> dict[str, Any]:
        return _train(config.to_settings(composed, "train", config.job_overrides()))

    def job(composed: DictConfig) -> float | None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            show_log()  # A launcher may have started a new process.
            return sweep.run_job(composed, run)
        summary = run(composed)
        if launcher.leads():
            print(json.dumps({key: summary[key] for key in ("valid", "test", "run_dir")}))
        return None

    with as_command():
        sys.argv[1:] = with_sweep_callback(sys.argv[1:])
        with sweep.collecting() as statuses:
            _run_hydra("train", job)
        if statuses:
            print(comparison.compare(list(statuses), migrate.settings))
            sys.exit(next(filter(None, statuses.values()), 0))


@memory_advice("training")
def _train(settings: Settings) -> dict[str, Any]:
    from heddle.training.run import check_run_dir, run_training

    check_run_dir(settings)
    tune_process()
    reader = open_reader(settings.data)
    named = keys_in(config.job_overrides())
    return run_training(config.with_recipe(settings, reader.recipe), reader, named)


def predict() -> None:
    def job(composed: DictConfig) -> None:
        settings = config.to_settings(composed, "predict")
        from heddle.predict.command import run_prediction

        tune_process()
        print(printable(run_prediction(settings)))

    with as_command():
        _run_hydra("predict", job)


def serve() -> None:
    def job(composed: DictConfig) -> None:
        settings = config.to_settings(composed, "serve")
        if not all(map(find_spec, ("fastapi", "fastapi_offline", "prometheus_client", "uvicorn"))):
            raise HeddleError(
                "heddle-serve needs its extra. In Heddle's folder, run: pip install '.[serve]'"
            )
        from heddle.predict.serve.command import run_server

        tune_process()
        run_server(settings)

    with as_command():
        _run_hydra("serve", job)


def compare() -> None:
    parser = argparse.ArgumentParser(
        "heddle-compare", description="Mean and deviation over seeds, ranked by validation."
    )
    parser.add_argument("runs", nargs="+", type=Path, help="run folders, or folders of them")
    arguments = parser.parse_args()
    with as_command():
        print(comparison.compare(comparison.find_runs(arguments.runs), migrate.settings))


def _run_hydra(command: str, job: Callable[[DictConfig], Any]) -> None:
    multirun = not {"-m", "--multirun"}.isdisjoint(sys.argv)
    if launcher.world_size() > 1 and (multirun or command != "train"):
        what = "A sweep" if multirun else "Prediction"
        raise HeddleError(f"{what} runs in one process. Start it without torchrun.")
    sys.argv[1:] = config.prepare_overrides(sys.argv[1:], command, multirun)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, where it would exit with 1.
    OmegaConf.register_new_resolver("heddle_keys", lambda: _key_list(command), replace=True)
    # Since Python 3.14, argparse refuses a help text that is no string, as one of Hydra's is.
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    with config.explained(command):
        hydra.main(str(config.CONF), command, version_base="1.3")(job)()


def _key_list(command: str) -> str:
    return "\n".join(
        textwrap.fill(
            about, 100, initial_indent=f"  {key}={default}  ".ljust(38), subsequent_indent=" " * 38
        )
        for key, default, about in config.reference(command)
    )


def tune_process() -> None:
    """What a command may do to its own process, and an imported library may not."""
    import torch

    from heddle.runtime.threads import core_budget

    if not launcher.user_chose_threads():
        # torch's own choice is one thread for each physical core, unless torchrun has lowered it.
        cores = (psutil.cpu_count(logical=False) or 1) // launcher.variable("LOCAL_WORLD_SIZE", 1)
        torch.set_num_threads(min(max(cores, torch.get_num_threads()), core_budget()))
    _keep_freed_memory()
    keep_arrow_from_importing_pandas()


def _keep_freed_memory() -> None:
    """Tell glibc to reuse large blocks: touching fresh pages is several times slower."""
    if sys.platform == "linux" and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        mallopt(arena_max, 1)  # Another thread's own arena would map each large block afresh.
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
