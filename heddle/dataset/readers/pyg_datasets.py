"""Loading one of PyG's data sets by name."""

import functools
import inspect
import os
import pickle
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from heddle.runtime.errors import HeddleError, suggest
from heddle.runtime.files import cache_root

_FAMILIES = dict.fromkeys(("Cora", "CiteSeer", "PubMed"), "Planetoid")
_refuses_pickles = ContextVar("refuses_pickles", default=False)


def load_pyg_dataset(name: str, root: Path | None, options: dict[str, Any], trusted: bool) -> Any:
    """The graph of a class in `torch_geometric.datasets`: `DBLP`, or `Planetoid/Cora`.

    PyG unpickles the files that it finds, which can run any code. So a folder that is not `trusted`
    must have been processed already, and must hold plain tensors. Nothing is written there.
    """
    from torch_geometric import datasets

    family, _, member = (f"{_FAMILIES[name]}/{name}" if name in _FAMILIES else name).partition("/")
    if family not in datasets.__all__:
        known = [*_FAMILIES, *datasets.__all__]
        raise HeddleError(f"data.name: PyG has no data set '{family}'. {suggest(family, known)}")
    if member.startswith("/") or ".." in member:
        raise HeddleError(f"data.name: '{name}' is a path. Give the folder as data.path.")
    kind = getattr(datasets, family)
    arguments = {**options, **({"name": member} if member else {})}
    advice = (
        "Check data.name (Class or Class/name), data.options, and that data.path holds or can "
        "fetch it."
    )
    with ExitStack() as stack:
        if "root" in inspect.signature(kind).parameters:
            root = root or cache_root() / "pyg" / family
            if trusted and root.is_dir() and not _is_writable(root):
                root = _linked_copy(root, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            arguments["root"] = str(root)
        if not trusted:
            kind = type(family, (kind,), dict.fromkeys(("_download", "_process"), lambda _: None))
            _watch_pickles()
            stack.callback(_refuses_pickles.reset, _refuses_pickles.set(True))
            advice = (
                "Only the run names this data set, and PyG's files can run code. If you trust "
                "their folder, name it with data.path=FOLDER, or pass the graph in Python."
            )
        stack.enter_context(redirect_stdout(sys.stderr))
        try:
            dataset = kind(**arguments)
            count, graph = len(dataset), dataset[0]
        except Exception as error:  # Each class fails in its own way, often in a download.
            raise HeddleError(
                f"PyG could not load '{name}': {type(error).__name__}: {error}\n{advice}"
            ) from error
    if count != 1:
        raise HeddleError(f"data.name: '{name}' holds {count} graphs, not one.")
    return graph


@functools.cache
def _watch_pickles() -> None:
    """A pickle runs code only by looking up a class or function, which Python reports to hooks.
    torch's `weights_only` loader, which PyG tries first, looks up none."""

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "pickle.find_class" and _refuses_pickles.get():
            raise pickle.UnpicklingError(f"a file would call {'.'.join(arguments)}")

    sys.addaudithook(refuse)


def _is_writable(folder: Path) -> bool:
    return bool(folder.stat().st_mode & 0o222) and os.access(folder, os.W_OK)


def _linked_copy(folder: Path, copy: Path) -> Path:
    """PyG writes beside its raw files, so a read-only folder is mirrored by links."""
    for path in folder.rglob("*"):
        if path.is_file():
            link = copy / path.relative_to(folder)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.resolve())
    return copy
