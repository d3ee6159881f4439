"""Loading a `graph.yaml` with every scalar as text, so that `no` and `007` stay what they are."""

from pathlib import Path
from typing import Any

import yaml

from heddle.ingest.files.encoding import read_text
from heddle.ingest.spec.fields import without_urls
from heddle.runtime.errors import HeddleError

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 100_000  # With every alias expanded.


def load_yaml(path: Path) -> Any:
    text = read_text(path, limit=MAX_BYTES).replace("\u00a0", " ").rstrip("\x1a")
    try:
        _check_depth(text, path)
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a URL.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        tabs = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise HeddleError(f"{path}, line {line}: not valid YAML: {error.problem}.{tabs}") from None
    except yaml.YAMLError as error:
        raise HeddleError(f"{path}: not valid YAML: {error}") from None
    return None if root is None else _Converter(path).convert(root, 0)


def _check_depth(text: str, path: Path) -> None:
    """The parser keeps no stack of calls, so it can measure what would overflow the composer."""
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise HeddleError(f"{path} nests deeper than the limit of {MAX_DEPTH} levels.")


class _Converter:
    def __init__(self, path: Path) -> None:
        self.path, self.values = path, 0

    def convert(self, node: yaml.Node, depth: int) -> Any:
        self.values += 1
        if depth > MAX_DEPTH or self.values > MAX_VALUES:
            raise HeddleError(
                f"{self.path} expands past the limits of {MAX_DEPTH} levels "
                f"and {MAX_VALUES:,} values."
            )
        if isinstance(node, yaml.ScalarNode):
            empty = node.style is None and node.value in ("", "~", "null")
            return None if empty else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, depth + 1) for item in node.value]
        merged: dict[str, Any] = {}
        written: dict[str, Any] = {}
        for key, item in node.value:
            where = f"{self.path}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise HeddleError(f"{where}: a key must be plain text.")
            if key.value in written:
                raise HeddleError(
                    f"{where}: the key '{without_urls(key.value)}' is repeated. Keep one."
                )
            value = self.convert(item, depth + 1)
            if key.value == "<<" and isinstance(value, dict):
                merged.update(value)
            else:
                written[key.value] = value
        return merged | written
