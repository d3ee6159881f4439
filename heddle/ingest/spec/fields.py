"""The kinds of value in a spec, and the one place where its mistakes become messages.

Values are text when they come from a file, and may be numbers or flags from Python.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, Self

import pydantic
from pydantic import BeforeValidator, ValidationError

from heddle.runtime.errors import HeddleError, suggest

_MESSAGES = {
    "missing": "this key needs a value.",
    "dict_type": "expected a mapping with names, but found '{input:.40}'.",
    "bool_parsing": "expected true or false, not '{input}'.",
    **dict.fromkeys(
        ("int_parsing", "int_parsing_size", "greater_than_equal", "less_than"),
        "expected a whole number from 0 up, not '{input:.40}'.",
    ),
    **dict.fromkeys(("float_parsing", "finite_number"), "expected a number, not '{input:.40}'."),
}


class SpecError(ValueError):
    """A mistake at `key`, which is relative to the mapping that is being checked."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def explain(origin: str, error: ValidationError | SpecError) -> HeddleError:
    """The first mistake, with its file and key."""
    cause: Any = error
    keys: list[Any] = []
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        keys = [key for key in first["loc"] if isinstance(key, str) and key != "[key]"]
        cause = first.get("ctx", {}).get("error", first["msg"])
        if first["type"] in _MESSAGES:
            cause = _MESSAGES[first["type"]].format(input=str(first["input"]))
    key = ".".join(filter(None, [*keys, getattr(cause, "key", "")]))
    return HeddleError(without_urls(": ".join(filter(None, (origin, key, str(cause))))))


def without_urls(message: str) -> str:
    """A database's URL may hold a password."""
    return re.sub(r"://\S*", "://...", message)


class Section(pydantic.BaseModel, arbitrary_types_allowed=True, defer_build=True):
    """A mapping whose keys match in any letter case. A key without a value counts as absent.

    A field with `exclude=True` is no key: the parser fills it in.
    """

    @classmethod
    def spelt_out(cls, value: Any) -> Any:
        """The mapping that a short form stands for."""
        return value

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        keys = sorted(f.alias or name for name, f in cls.model_fields.items() if not f.exclude)
        if not isinstance(value := cls.spelt_out(value), Mapping):
            found = "nothing" if value is None else f"'{str(value)[:40]}'"
            raise ValueError(
                f"expected a mapping with the keys {', '.join(keys)}, but found {found}."
            )
        given = {str(key).strip().lower(): item for key, item in value.items()}
        if len(given) < len(value):
            raise ValueError("a key is repeated in another letter case. Keep one.")
        for key in sorted(given.keys() - set(keys)):
            raise SpecError(key, f"there is no such key. {suggest(key, keys, limit=40)}")
        if given.get("comment", "") is None:
            raise SpecError("comment", 'YAML skips what follows a #. Write "#" in quotes.')
        return {key: item for key, item in given.items() if item is not None}


def text(value: Any) -> str:
    if value is None or isinstance(value, Mapping | list | tuple) or str(value) == "":
        raise ValueError("expected one plain value here.")
    return str(value)


def listed(value: Any) -> list[Any]:
    """One value, or a list of them."""
    return list(value) if isinstance(value, list | tuple) and value else [value]


def choose(value: Any, options: Collection[str]) -> str:
    if (choice := text(value).strip().lower()) not in options:
        raise ValueError(f"'{value}' is not allowed. {suggest(value, options)}")
    return choice


def one_of(*options: str) -> BeforeValidator:
    return BeforeValidator(lambda value: choose(value, options))


class Key(str):
    """The name, such as `store|number`, of a column that is made of several of a table's own."""

    parts: tuple[str, ...]

    @classmethod
    def of(cls, parts: Iterable[str]) -> Self:
        key = cls("|".join(parts := tuple(parts)))
        key.parts = parts
        return key

    def __repr__(self) -> str:
        return repr(vars(self))


class Masks(Key):
    """A column of splits. Each of its parts is true in the rows of one of the `splits`."""

    splits: tuple[str, ...]


def parts_of(column: str) -> tuple[str, ...]:
    return column.parts if isinstance(column, Key) else (column,)


def _id(value: Any) -> str:
    """One column, or a list of those that make one id together."""
    parts = [text(part) for part in listed(value)]
    if len(set(parts)) < len(parts):
        raise ValueError("a column is named twice.")
    return Key.of(parts) if len(parts) > 1 else parts[0]


Name = Annotated[str, BeforeValidator(str)]
Text = Annotated[str, BeforeValidator(text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(listed)]
Id = Annotated[str, pydantic.PlainValidator(_id)]
Flag = Annotated[bool, BeforeValidator(text)]
Count = Annotated[int, pydantic.Field(ge=0, lt=10**9), BeforeValidator(text)]
Number = Annotated[pydantic.FiniteFloat, BeforeValidator(text)]
