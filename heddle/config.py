"""From Hydra's configs and overrides to checked settings."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, replace
from functools import reduce
from operator import attrgetter, getitem
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from heddle.dataset.readers.registry import DataSettings
from heddle.ingest.databases.address import refuse_password
from heddle.overrides import CONF, keys_in, literal, quoted
from heddle.predict.serve.settings import ServeSettings
from heddle.runtime.errors import HeddleError, suggest
from heddle.runtime.options import default_of, walk
from heddle.settings import PredictSettings, Settings

GROUPS = ("model", "data", "task", "devices", "tracking", "experiment", "recipe")
SCHEMAS: dict[str, Any] = {"train": Settings, "predict": PredictSettings, "serve": ServeSettings}
_ITEM = re.compile(r"""\s*('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")\s*(?=,|$)|([^,]+)""")
_DATABASE_URL = re.compile(r"""(?is)postgres[\w+]*:[/\\].*|(?<=^output=)['"]?[\w+]+://.*""")
# These hold paths, ids and users' names, in which `${...}` is text. Other keys may interpolate.
_AS_TYPED = {
    key
    for schema in SCHEMAS.values()
    for key, entry in walk(schema)
    if entry.type in (str | None, list[str], list[str] | None) or key.endswith("options")
    if not key.startswith("tracking.")
}

for _name, _schema in SCHEMAS.items():
    ConfigStore.instance().store(name=f"{_name}_schema", node=_schema)


def _sweep_dir(run_dir: str | None, now: str) -> str:
    return str(Path(run_dir or f"runs/{now}_sweep").expanduser())


OmegaConf.register_new_resolver("heddle_sweep_dir", _sweep_dir, replace=True)
# For a recipe's value that must give way when the user sets a key that excludes it.
OmegaConf.register_new_resolver(
    "heddle_unless", lambda key, value: None if key else value, replace=True
)


def group_options(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def reference(command: str) -> Iterator[tuple[str, str, str]]:
    """Each key of a command, with its default as an override spells it, and its description."""
    for key, entry in walk(SCHEMAS[command]):
        about, choices = entry.metadata["about"], entry.metadata["choices"]
        if about.startswith("Set by"):
            continue
        listed = f" One of: {', '.join(choices)}." if choices else ""
        listed += f" At most {most:,}." if (most := entry.metadata["limits"].get("le")) else ""
        yield key, json.dumps(default_of(entry), separators=(",", ":")).strip('"'), about + listed


def prepare_overrides(arguments: list[str], command: str, multirun: bool = False) -> list[str]:
    """Quote text values, as Hydra's grammar rejects ordinary paths and reads others as numbers."""
    kinds = {key: entry.type for key, entry in walk(SCHEMAS[command])}
    prepared = []
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if url := _DATABASE_URL.search(argument):  # Hydra prints its overrides with any error.
            refuse_password(url[0].strip("'\""))
        kind = kinds.get(name.lstrip("+"))
        if kind and value == "None":  # As a wandb sweep passes null.
            value = "null"
        if equals and kind in (list[str], list[str] | None) and value != "null":
            lists = re.split(r"(?<=\]),(?=\[)", value) if multirun else [value]
            value = ",".join(map(_text_list, lists))
        elif equals and value[:1] not in ("'", '"') and value != "null":
            if kind == str | None:
                value = ",".join(map(quoted, value.split(",") if multirun else [value]))
            elif name in ("task.class_weights", "task.threshold.cost"):
                name = "++" + name
        prepared.append(name + equals + _as_typed(name, value))
    return prepared


def _text_list(typed: str) -> str:
    """Its brackets are optional, and so are the quotes around an item without a comma."""
    items = _ITEM.findall(typed.removeprefix("[").removesuffix("]"))
    words = [given or quoted(bare.strip()) for given, bare in items if given or bare.strip()]
    return f"[{','.join(words)}]"


def _as_typed(key: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _as_typed(f"{key}.{name}", item) for name, item in value.items()}
    return literal(value) if ".".join(key.lstrip("+").split(".")[:2]) in _AS_TYPED else value


def to_settings(config: DictConfig, command: str, typed: Iterable[str] = ()) -> Any:
    """Merging into a fresh schema catches the unknown keys that `+key=...` lets through.

    `typed` are the user's overrides, or their keys.
    """
    with explained(command):
        values = OmegaConf.to_container(config)
        merged: Any = OmegaConf.merge(OmegaConf.structured(SCHEMAS[command]), values)
        if merged.get("init_from"):
            _inherit(merged, keys_in(typed))
        return OmegaConf.to_object(merged)


def _inherit(config: DictConfig, typed: set[str]) -> None:
    """The old run's settings take the place of the defaults."""
    from heddle.training.warm_start.old_run import inherited_settings

    values: Any = OmegaConf.to_container(config, resolve=True)
    given, defaults = {}, Settings()
    for key, _ in walk(Settings):
        value = reduce(getitem, key.split("."), values)
        if value != attrgetter(key)(defaults) or {key, key.removesuffix(".kind")} & typed:
            given[key] = value
    for key, value in inherited_settings(given).items():
        OmegaConf.update(config, key, _as_typed(key, value), merge=False)


def job_overrides() -> list[str]:
    """Inside a Hydra job: its overrides, as they were given."""
    return cast(list[str], OmegaConf.to_container(HydraConfig.get().overrides.task))


def with_recipe(settings: Settings, recipe: str | None) -> Settings:
    """Inside a Hydra job: its overrides again, on top of the defaults of the data's recipe."""
    job = HydraConfig.get()
    if not recipe or settings.init_from or job.runtime.choices.get("recipe", "absent"):
        return settings  # The old run chose, or the user's configs did.
    with explained("train"):
        config = hydra.compose(job.job.config_name, [*job_overrides(), f"recipe={recipe}"])
        config.run_dir = literal(settings.run_dir)  # A sweep sets this and the tracking group.
    return replace(to_settings(config, "train"), tracking=settings.tracking)


def compose(values: Mapping[str, Any], data_kind: str | None = None) -> Settings:
    """Training settings from Python values: a name for a group, or values for keys."""
    chosen = {k: v for k, v in values.items() if k in GROUPS and isinstance(v, str | list)}
    model = values.get("model")
    kind = model.get("kind") if isinstance(model, Mapping) else values.get("model.kind")
    if kind in group_options("model"):  # However a model is chosen, it brings its defaults.
        chosen.setdefault("model", kind)
    with explained("train"), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        config = hydra.compose("train", [f"{group}={name}" for group, name in chosen.items()])
        if data_kind:
            config.data = DataSettings(symmetric=list(config.data.symmetric))
            config.data.kind = data_kind
        for key, value in values.items():
            if chosen.get(key, MISSING) is not value:
                plain = str(value) if isinstance(value, Path) else value
                OmegaConf.update(config, key, _as_typed(key, plain), force_add=True)
    groups = {name: keys for name, keys in values.items() if isinstance(keys, Mapping)}
    nested = (f"{name}.{key}" for name, keys in groups.items() for key in keys)
    named = values.keys() - groups.keys()
    return to_settings(config, "train", [*named, *nested])


@contextmanager
def explained(command: str) -> Iterator[None]:
    """Turn Hydra's and OmegaConf's errors into short messages."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise HeddleError(_explain(error, command)) from error


def _explain(error: Exception, command: str) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={name}: there is no such {group}. {suggest(name, error.options)}"
    if isinstance(error, OverrideParseException):
        return f"{error.override}: expected key=value. Put quotes around an unusual value."
    cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__
    named = re.search(r"Could not (?:override|append to config[^']*) '([^']+)'", str(error))
    key = named[1] if named else getattr(cause, "full_key", None)
    if not key:
        return str(error).split("\nConfig search path")[0].strip()
    keys = [name for name, _ in walk(SCHEMAS[command])]
    keys += GROUPS if command == "train" else ()
    if any(
        key == name or key.startswith((f"{name}[", "data.options.", "model.layer_options."))
        for name in keys
    ):
        return f"{key}: {str(cause or error).splitlines()[0]}"
    siblings = [name for name in keys if name.rpartition(".")[0] == key.rpartition(".")[0]]
    elsewhere = [name for name in keys if name.rpartition(".")[2] == key.rpartition(".")[2]]
    return f"{key}: there is no such setting. {suggest(key, elsewhere or siblings or keys)}"
