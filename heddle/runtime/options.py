"""Groups of settings: plain dataclasses that refuse an impossible value when made.

`--help` and docs/configuration.md are generated from their descriptions.
"""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass, make_dataclass
from typing import Any, ClassVar, TypeVar

from pydantic_core import SchemaValidator, ValidationError

from heddle.runtime.errors import HeddleError, suggest


def setting(
    default: Any,
    about: str,
    *,
    choices: Sequence[str] | None = None,
    least: int | None = None,
    above: int | None = None,
    below: int | None = None,
    most: int | None = None,
) -> Any:
    """A dataclass field with its description and its limits."""
    limits = {"ge": least, "gt": above, "lt": below, "le": most, "allow_inf_nan": False}
    limits = {name: limit for name, limit in limits.items() if limit is not None}
    rules = {"about": about, "choices": choices, "limits": limits}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: deepcopy(default), metadata=rules)
    return field(default=default, metadata=rules)


class Group:
    """Checks each value against the rules of its `setting`, and then calls `check`."""

    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for entry in fields(self):  # type: ignore[arg-type]
            value, rules = getattr(self, entry.name), entry.metadata
            if value is None or not rules:
                continue
            if rules["choices"] and value not in rules["choices"]:
                raise self.error(entry.name, f"not allowed. {suggest(value, rules['choices'])}")
            if isinstance(value, int | float):
                kind = "int" if isinstance(value, int) else "float"
                try:
                    SchemaValidator({"type": kind, **rules["limits"]}).validate_python(value)
                except ValidationError as error:
                    problem = error.errors()[0]["msg"].replace("Input should", "must")
                    raise self.error(entry.name, f"{problem}.") from None
        self.check()

    def check(self) -> None:
        """Refuse combinations that cannot work."""

    def error(self, key: str, message: str) -> HeddleError:
        return HeddleError(f"{self.prefix}{key}={getattr(self, key)}: {message}")


@dataclass
class Choice(Group):
    """The settings of one kind of model or reader. A subclass adds the keys of its kind."""

    kind: str = ""


C = TypeVar("C", bound=Choice)


def all_kinds(
    path: str, base: type[Choice], kinds: Mapping[str, type[Choice]], default: str
) -> Any:
    """One group with the keys of every kind. Those of other kinds must keep their defaults.

    `path` is the module and name that it is given, by which other processes find it.
    A `default` that is not among the `kinds` leaves the choice, and so the checks, for later.
    """
    group = base.prefix.rstrip(".")
    keys = {kind: {entry.name for entry in fields(cls)} for kind, cls in kinds.items()}

    def check(self: Choice) -> None:
        if self.kind not in kinds:
            return
        for entry in fields(self):
            if entry.name not in keys[self.kind] and getattr(self, entry.name) != default_of(entry):
                users = " or ".join(f"{group}={k}" for k in kinds if entry.name in keys[k])
                raise self.error(entry.name, f"{group}={self.kind} does not use this. Add {users}.")
        own_kind(self, kinds)

    classes = list(dict.fromkeys(kinds.values()))
    leaves = [c for c in classes if not any(o is not c and issubclass(o, c) for o in classes)]
    kind = setting(default, f"Set by `{group}=`.", choices=tuple({default: None, **kinds}))
    module, _, name = path.rpartition(".")
    made = make_dataclass(
        name, [("kind", str, kind)], bases=tuple(leaves[::-1]), namespace={"check": check}
    )
    made.__module__ = module
    return made


def own_kind(settings: Choice, kinds: Mapping[str, type[C]]) -> C:
    """The settings of the chosen kind alone, with that kind's methods."""
    chosen = kinds[settings.kind]
    return chosen(**{entry.name: getattr(settings, entry.name) for entry in fields(chosen)})


def default_of(entry: Field[Any]) -> Any:
    return entry.default if entry.default_factory is MISSING else entry.default_factory()


def walk(schema: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key of a settings class, with its dataclass field."""
    for entry in fields(schema):
        if is_dataclass(entry.type):
            yield from walk(entry.type, f"{prefix}{entry.name}.")
        else:
            yield prefix + entry.name, entry


def from_dict(schema: Any, values: dict[str, Any]) -> Any:
    """Settings from `dataclasses.asdict`. Stored ones go through `migrate.settings` first."""
    given = {
        entry.name: from_dict(entry.type, values[entry.name])
        if is_dataclass(entry.type)
        else values[entry.name]
        for entry in fields(schema)
        if entry.name in values
    }
    return schema(**given)
