"""How every command logs and ends, and `heddle-init`, which needs neither Hydra nor torch.

A user's mistake ends with a short message and exit status 2.
"""

import argparse
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from heddle.engine.out_of_memory import memory_advice
from heddle.runtime import launcher
from heddle.runtime.errors import HeddleError, exit_status
from heddle.runtime.imports import keep_arrow_from_importing_pandas
from heddle.runtime.terminal import printable

log = logging.getLogger("heddle")


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(printable(self.format(record)), file=sys.stderr)  # With any traceback.


def show_log() -> None:
    if not any(isinstance(handler, _AboveTheBar) for handler in log.handlers):
        log.addHandler(_AboveTheBar())
    log.setLevel(logging.INFO if launcher.leads() else logging.WARNING)
    log.propagate = False


@contextmanager
def as_command() -> Iterator[None]:
    show_log()
    try:
        with memory_advice("reading"):
            yield
    except (HeddleError, OSError) as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(exit_status(error))
    except KeyboardInterrupt as stop:
        print(printable(stop) or "Interrupted.", file=sys.stderr)
        sys.exit(exit_status(stop))


def init() -> None:
    parser = argparse.ArgumentParser(
        "heddle-init", description="Propose a graph.yaml for a folder of tables or a database."
    )
    parser.add_argument("source", help="a folder, a SQLite or DuckDB file, or a PostgreSQL URL")
    parser.add_argument("-o", "--output", type=Path, help="default: graph.yaml beside the tables")
    arguments = parser.parse_args()
    with as_command():
        from heddle.ingest.init.proposal import write_proposal

        keep_arrow_from_importing_pandas()
        print(printable(write_proposal(arguments.source, arguments.output)))
