"""Writing YAML in which users' names stay text."""

import re
from typing import Any

_PLAIN = re.compile(r"(\.\./)*[A-Za-z_][\w./-]*|0|[1-9]\d*[hdw]?", re.ASCII)
_KEYWORDS = ("null", "true", "false", "yes", "no", "on", "off", "y", "n")


def flow(value: Any) -> str:
    """A value on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(flow, value))}]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    if _PLAIN.fullmatch(value) and value.lower() not in _KEYWORDS:
        return value
    if value.isprintable() and "\\" in value and "'" not in value:
        return f"'{value}'"
    return '"' + printable(value.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def printable(text: str) -> str:
    """With escapes for what could end a comment, or steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def comment(text: str) -> str:
    return f"# {printable(text)}"
