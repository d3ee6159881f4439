"""The kernels of a default run, with their arguments' types, in the order of their first use.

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


def compile_usual(command: str) -> None:
    """Put a command's kernels in the cache, from the last to the first."""
    for name, *arguments in reversed(json.loads(LIST.read_text())[command]):
        resolve_name(name).dispatcher().compile(tuple(map(type_of, arguments)))
