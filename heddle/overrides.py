"""Settings spelt as command-line overrides."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import reduce
from operator import attrgetter, getitem
from pathlib import Path
from typing import Any

import yaml

from heddle.runtime.options import from_dict, walk
from heddle.settings import Settings

# A wheel carries a copy of conf/ inside the package.
_PACKAGE = Path(__file__).resolve().parent
CONF = next(p for p in (_PACKAGE / "conf", _PACKAGE.parent / "conf") if p.is_dir())


def quoted(text: str) -> str:
    """As Hydra's grammar quotes text. It doubles backslashes only before a quote."""
    escaped = re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text)
    return f"'{escaped}'"


def literal(value: Any) -> Any:
    """With each `${` in its texts escaped, so that OmegaConf gives them back as they are."""
    if isinstance(value, list | tuple):
        return list(map(literal, value))
    if isinstance(value, str | os.PathLike):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", os.fspath(value))
    return value


def as_command(settings: Settings, recipe: str | None = None) -> str:
    """The shell command that gives these settings, apart from where the run is kept and tracked.

    `recipe` names the defaults that the data brings with it.
    """
    words = _differences(settings, recipe)
    if recipe:
        words = min(words, ["recipe=none", *_differences(settings, None)], key=len)
    return shlex.join(["heddle-train", f"model={settings.model.kind}", *words])


def flattened(settings: Settings) -> dict[str, Any]:
    return {key: attrgetter(key)(settings) for key, _ in walk(Settings)}


def with_values(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """`values` are by key, as `flattened` gives them."""
    tree = asdict(settings)
    for key, value in values.items():
        *groups, name = key.split(".")
        reduce(getitem, groups, tree)[name] = value
    return from_dict(Settings, tree)


def defaults_for(model: str, recipe: str | None) -> dict[str, Any]:
    """Every key's value where the user sets none. A model's own file goes on top of the recipe."""
    recipes = recipe_values(recipe) if recipe else {}
    return flattened(Settings()) | recipes | _file_values("model", model)


def recipe_values(recipe: str) -> dict[str, Any]:
    """What a recipe sets, by key."""
    return _file_values("recipe", recipe)


def _file_values(group: str, option: str) -> dict[str, Any]:
    text = (CONF / group / f"{option}.yaml").read_text("utf-8")
    values = yaml.safe_load(text) or {}
    groups = values if text.startswith("# @package _global_") else {group: values}
    return {f"{name}.{key}": value for name in groups for key, value in groups[name].items()}


def _differences(settings: Settings, recipe: str | None) -> list[str]:
    defaults = defaults_for(settings.model.kind, recipe)
    incidental = "model.kind", "run_dir", "resume", "tracking."
    changed = {key: value for key, value in flattened(settings).items() if value != defaults[key]}
    return as_words(
        {key: value for key, value in changed.items() if not key.startswith(incidental)}
    )


def as_words(values: Mapping[str, Any]) -> list[str]:
    """An override for each key."""
    words = []
    for key, value in values.items():
        name = "data" if key == "data.kind" else f"++{key}" if key.endswith("options") else key
        plain = isinstance(value, str) and re.fullmatch(r"[\w./-]+", value) and value != "null"
        words.append(f"{name}={value if plain else _override_value(value)}")
    return words


def keys_in(words: Iterable[str]) -> set[str]:
    """The keys that some overrides set."""
    return {word.partition("=")[0].lstrip("+") for word in words}


def _override_value(value: Any) -> str:
    if isinstance(value, dict):
        keys = [re.sub(r"([\\()\[\]{}:=, \t])", r"\\\1", str(key)) for key in value]
        items = zip(keys, map(_override_value, value.values()), strict=True)
        return f"{{{','.join(map(':'.join, items))}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_override_value, value))}]"
    return quoted(value) if isinstance(value, str) else json.dumps(value)
