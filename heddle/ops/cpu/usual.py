"""The kernels of default runs, with their arguments' types, in the order of their first use.

scripts/write_kernel_list.py records them in usual.json. They only tell `first_run.py` what to
compile early, so an outdated entry costs time and changes no result.
"""

import json
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from numba import types

LIST = Path(__file__).with_suffix(".json")


def describe(kind: Any) -> Any:
    """A Numba type as JSON."""
    if isinstance(kind, types.BaseNamedTuple):
        named = kind.instance_class
        return {f"{named.__module__}:{named.__name__}": [*map(describe, kind)]}
    if isinstance(kind, types.BaseTuple):
        return [*map(describe, kind)]
    if isinstance(kind, types.Array):
        return f"{kind.dtype} {kind.ndim} {kind.layout}{'' if kind.mutable else ' read-only'}"
    return str(kind)


def type_of(described: Any) -> Any:
    """The inverse of `describe`."""
    if isinstance(described, dict):
        ((name, fields),) = described.items()
        return types.BaseTuple.from_types([*map(type_of, fields)], resolve_name(name))
    if isinstance(described, list):
        return types.BaseTuple.from_types([*map(type_of, described)])
    name, *array = described.split()
    scalar = types.boolean if name == "bool" else getattr(types, name)
    return (
        types.Array(scalar, int(array[0]), array[1], readonly=len(array) > 2) if array else scalar
    )


def _resolved(entry: list[Any]) -> tuple[Any, tuple[Any, ...]]:
    return resolve_name(entry[0]).dispatcher(), tuple(map(type_of, entry[1:]))


def _is_cached(dispatcher: Any, signature: tuple[Any, ...]) -> bool:
    return bool(dispatcher._cache.read(signature, dispatcher.targetctx.codegen()))


def _compile_backwards(entries: list[Any]) -> None:
    for dispatcher, signature in map(_resolved, reversed(entries)):
        dispatcher.compile(signature)


def compile_usual(command: str) -> None:
    """Cache the kernels that all of a command's recorded runs share. Then go on with those of the
    kind of run that the command has turned out to be, since it has compiled one of them."""
    runs = json.loads(LIST.read_text())[command].values()
    shared = [entry for entry in next(iter(runs)) if all(entry in run for run in runs)]
    _compile_backwards(shared)
    for run in runs:
        own = [entry for entry in run if entry not in shared]
        if any(_is_cached(*_resolved(entry)) for entry in own):
            _compile_backwards(own)
