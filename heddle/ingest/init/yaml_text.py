"""Writing YAML in which users' names stay text."""

import math
from typing import Any

import yaml


class _OneLineDumper(yaml.SafeDumper):
    def represent_data(self, data: Any) -> yaml.Node:
        """Only double quotes allow escapes. Other styles would spell a line break as one."""
        if isinstance(data, str) and not data.isprintable():
            return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')
        return super().represent_data(data)


def flow(value: Any) -> str:
    """A value on one line. It is written inside a list, so that it is valid there too."""
    style: Any = {"default_flow_style": True, "allow_unicode": True, "sort_keys": False}
    return escaped(yaml.dump([value], None, _OneLineDumper, width=math.inf, **style)[1:-2])


def escaped(text: str) -> str:
    """With escapes for what could end a comment, or steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def comment(text: str) -> str:
    return f"# {escaped(text)}"
