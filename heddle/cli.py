"""The commands. A user's mistake ends with a short message and exit status 2."""

import argparse
import ctypes
import json
import logging
import os
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf

from heddle import config
from heddle.errors import HeddleError

log = logging.getLogger("heddle")


def train() -> None:
    def job(settings: Any) -> None:
        from heddle.training.run import run_training

        summary = run_training(settings).summary
        print(json.dumps({key: summary[key] for key in ("valid", "test", "run_dir")}))

    _hydra_command("train", job)


def predict() -> None:
    def job(settings: Any) -> None:
        from heddle.training.predict import run_prediction

        print(run_prediction(settings))

    _hydra_command("predict", job)


def init() -> None:
    parser = argparse.ArgumentParser(
        "heddle-init", description="Propose a graph.yaml for a folder of tables."
    )
    parser.add_argument("folder", type=Path, help="holds CSV, TSV, Parquet or JSON Lines files")
    parser.add_argument("-o", "--output", type=Path, help="default: FOLDER/graph.yaml")
    arguments = parser.parse_args()
    with _command():
        from heddle.data.tables.propose import write_proposal

        print(write_proposal(arguments.folder, arguments.output))


@contextmanager
def _command() -> Iterator[None]:
    log.addHandler(logging.StreamHandler(sys.stderr))
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    except (HeddleError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def _hydra_command(command: str, job: Callable[[Any], Any]) -> None:
    def run(composed: DictConfig) -> Any:
        settings = config.to_settings(composed, command)
        tune_process()
        return job(settings)

    multirun = not {"-m", "--multirun"}.isdisjoint(sys.argv)
    sys.argv[1:] = config.prepare_overrides(sys.argv[1:], command, multirun)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, where it would exit with 1.
    OmegaConf.register_new_resolver("heddle_keys", lambda: _key_list(command), replace=True)
    with _command(), config.explained(command):
        hydra.main(str(config.CONF), command, version_base="1.3")(run)()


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

    from heddle.ops.cpu.runtime import core_budget

    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), core_budget()))
    _keep_freed_memory()


def _keep_freed_memory() -> None:
    """Tell glibc to reuse large blocks: touching fresh pages is several times slower."""
    if sys.platform == "linux" and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
        trim_threshold, mmap_max = -1, -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
