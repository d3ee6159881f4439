"""Typed access to one mapping of a spec, with errors that name the key."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from heddle.errors import HeddleError, suggest

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Section:
    """Values are text when they come from a file, and may be numbers or flags from Python."""

    def __init__(self, value: Any, origin: str, path: str, keys: Sequence[str] | None) -> None:
        self.origin, self.path = origin, path
        if not isinstance(value, Mapping):
            wanted = f"the keys {', '.join(keys)}" if keys else "names"
            found = "nothing" if value is None else f"'{str(value)[:40]}'"
            raise self.error(None, f"expected a mapping with {wanted}, but found {found}.")
        self.values = {str(key): item for key, item in value.items()}
        if keys is not None:
            self.values = {key.strip().lower(): item for key, item in self.values.items()}
            if len(self.values) < len(value):
                raise self.error(None, "a key is repeated in another letter case. Keep one.")
            for key in self.values.keys() - set(keys):
                raise self.error(key, f"there is no such key. {suggest(key, keys, limit=20)}")

    def where(self, key: str | None) -> str:
        return ".".join(filter(None, (self.path, key)))

    def error(self, key: str | None, message: str) -> HeddleError:
        return HeddleError(": ".join(filter(None, (self.origin, self.where(key), message))))

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def is_mapping(self, key: str) -> bool:
        return isinstance(self.values.get(key), Mapping)

    def section(self, key: str, keys: Sequence[str] | None) -> "Section":
        return Section(self.values.get(key), self.origin, self.where(key), keys)

    def entries(self, key: str) -> Iterator[tuple[str, "Section"]]:
        """The names under `key`, each with the section that holds them."""
        if self.has(key):
            named = self.section(key, None)
            yield from ((name, named) for name in named.values)

    def optional(self, key: str) -> str | None:
        return self._text(key, self.values[key]) if self.has(key) else None

    def text(self, key: str) -> str:
        if not self.has(key):
            raise self.error(key, "this key needs a value.")
        return self._text(key, self.values[key])

    def texts(self, key: str) -> tuple[str, ...]:
        """One value, or a list of them."""
        value = self.values.get(key)
        if isinstance(value, list | tuple) and value:
            return tuple(self._text(key, item) for item in value)
        return (self.text(key),)

    def choice(self, key: str, options: Sequence[str]) -> str | None:
        value = self.optional(key)
        if value is not None and value.strip().lower() not in options:
            raise self.error(key, f"'{value}' is not allowed. {suggest(value, options)}")
        return value and value.strip().lower()

    def flag(self, key: str) -> bool | None:
        value = self.optional(key)
        if value is not None and value.lower() not in _FLAGS:
            raise self.error(key, f"expected true or false, not '{value}'.")
        return None if value is None else _FLAGS[value.lower()]

    def count(self, key: str) -> int:
        value = self.text(key)
        if not (value.isascii() and value.isdigit() and len(value) < 10):
            raise self.error(key, f"expected a whole number from 0 up, not '{value}'.")
        return int(value)

    def _text(self, key: str, value: Any) -> str:
        if value is None or isinstance(value, Mapping | list | tuple) or str(value) == "":
            raise self.error(key, "expected one plain value here.")
        return str(value)
