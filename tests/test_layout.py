"""Imports point one way."""

import ast

import pytest

from tests.helpers import ROOT

# Each part may import those after it. `reporting` is apart: it takes plain records.
ORDER = [
    *(
        "__main__",
        "__init__",
        "main",
        "testing",
        "api",
        "prepared",
        "cli",
        "sweep",
        "config",
        "first_run",
        "console",
        "predict",
        "training",
    ),
    *("engine", "overrides", "settings", "tasks", "models", "dataset", "features", "questions"),
    *("ingest", "loader", "data", "ops", "runtime"),
]
APART = {("predict", "training")} | {("models", p) for p in ("dataset", "questions", "ingest")}
FILE_FORMATS = ("csv", "yaml", "duckdb", "pyarrow.csv", "pyarrow.parquet", "python_calamine")


def imports_of(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{name.name}" for name in node.names)


def is_allowed(part, name):
    library, _, rest = name.partition(".")
    if library in ("hydra", "omegaconf"):
        return part in ("cli", "sweep", "config")
    if library != "heddle":
        is_format = any(f"{name}.".startswith(f"{own}.") for own in FILE_FORMATS)
        return bool(library) and not (is_format and part in ("tasks", "models", "data", "ops"))
    other = rest.partition(".")[0]
    if part == "reporting" or other == "reporting":
        above = part == "reporting" or ORDER.index(part) <= ORDER.index("training")
        return above and other in ("reporting", "runtime")
    return other in ORDER[ORDER.index(part) :] and (part, other) not in APART


def test_every_import_points_down():
    wrong = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in (ROOT / "heddle").rglob("*.py")
        for name in imports_of(path.read_text())
        if not is_allowed(path.relative_to(ROOT / "heddle").parts[0].removesuffix(".py"), name)
    ]
    assert not wrong


@pytest.mark.parametrize(
    ("part", "source"),
    [
        ("ingest", "from heddle.tasks.base import Task"),
        ("data", "def late():\n    from heddle import ingest"),
        ("data", "from pyarrow import parquet"),
        ("training", "import hydra"),
        ("predict", "from heddle.training import folder"),
        ("engine", "from heddle.predict.run import Run"),
        ("questions", "import heddle.features.provider"),
        ("reporting", "import heddle.data.graph"),
        ("tasks", "from heddle.reporting import plots"),
        ("ops", "from ..data import graph"),
    ],
)
def test_a_wrong_import_is_caught(part, source):
    assert not all(is_allowed(part, name) for name in imports_of(source))
