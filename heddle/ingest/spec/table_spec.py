"""The keys that say where an entry's table is, and how its cells are written."""

import codecs
import os
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Annotated, Any
from zoneinfo import available_timezones

from pydantic import BeforeValidator, Field, field_validator

from heddle.data.split_names import TEST, TRAIN, VALID
from heddle.ingest.cells.date_order import PATTERNS
from heddle.ingest.cells.origin import TIME_UNITS, Source
from heddle.ingest.cells.zones import is_zone
from heddle.ingest.databases.address import refuse_password
from heddle.ingest.spec.fields import (
    Count,
    Flag,
    Section,
    SpecError,
    Text,
    choose,
    listed,
    one_of,
    text,
)
from heddle.runtime.errors import suggest

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("valid", "val", "validation", "dev"), VALID),
    **dict.fromkeys(("test", "testing"), TEST),
}
_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}


def _spellings(value: Any) -> list[Any]:
    """In a list of spellings, YAML's `null` can only mean that word."""
    return [] if value == [] else ["null" if v is None else v for v in listed(value) if v != ""]


class TableSpec(Section):
    # A path or a frame; or pairs of a path and its split, for `Source.parts`.
    file: Any = None
    database: Text | None = Field(default=None, repr=False)
    table: Text | None = None
    query: Text | None = None
    header: Flag | None = None
    delimiter: Text | None = None
    encoding: Text | None = None
    quoted: Flag = True
    comment: Text | None = None
    short_rows: Annotated[str, one_of("error", "pad")] = "error"
    sheet: Text | None = None
    missing: Annotated[tuple[Text, ...], BeforeValidator(_spellings)] = ()
    decimal: Annotated[str | None, one_of(".", ",")] = None
    date_order: Annotated[str | None, one_of(*PATTERNS)] = None
    date_format: Text | None = None
    time_unit: Annotated[str | None, one_of(*TIME_UNITS)] = None
    time_zone: Text | None = None
    literal_ids: Flag = False
    list_from: Annotated[Count, Field(lt=1000)] | None = None

    @field_validator("file")
    @classmethod
    def _file(cls, value: Any) -> Any:
        if isinstance(value, Mapping) and value:
            parts = [(path, split) for split, paths in value.items() for path in listed(paths)]
            return tuple((_path(path), choose(split, SPLIT_NAMES)) for path, split in parts)
        if isinstance(value, list | tuple | Mapping):
            paths = [_path(path) for path in listed(value)]
            names = [PurePath(path).name.lower().partition(".")[0] for path in paths]
            named = len(paths) > 1 and set(names) <= SPLIT_NAMES.keys()
            return tuple(zip(paths, names if named else [""] * len(paths), strict=True))
        return _path(value) if isinstance(value, str | int | os.PathLike) else value

    @field_validator("delimiter")
    @classmethod
    def _delimiter(cls, value: str) -> str:
        value = _DELIMITERS.get(value.lower(), value)
        if len(value) > 8 or not value.isascii() or set(value) & set('"\r\n\0'):
            raise ValueError("expected up to 8 ASCII characters, `tab` or `space`.")
        return value

    @field_validator("encoding")
    @classmethod
    def _encoding(cls, value: str) -> str:
        try:
            "".encode(value)
            return codecs.lookup(value).name
        except (LookupError, ValueError):
            raise ValueError("unknown. Try utf-8, utf-16 or windows-1252.") from None

    @field_validator("time_zone")
    @classmethod
    def _time_zone(cls, value: str) -> str:
        if is_zone(value):
            return value
        names = {name.lower(): name for name in sorted(available_timezones())}
        if not is_zone(name := names.get(value.strip().lower().replace(" ", "_"), "")):
            close = [zone for folded, zone in names.items() if value.lower() in folded][:3]
            hint = suggest(value, close) if close else "Give a name such as Europe/London."
            raise ValueError(f"'{value:.40}' is not a time zone. {hint}")
        return name

    def locate(self, key: str, folder: Path, database: str | None) -> Source:
        """The table of the entry at `key`. `database` is the spec's own."""
        given = [name for name in ("file", "table", "query") if getattr(self, name) is not None]
        if not given:
            hint = "Or name a `table` or `query` of the database." if database else ""
            raise SpecError(f"{key}.file", f"this key needs a value. {hint}".strip())
        if len(given) > 1:
            raise SpecError(key, f"give only one of `{given[0]}` and `{given[1]}`.")
        keys = {name: getattr(self, name) for name in TableSpec.model_fields}
        if self.file is None:
            keys["database"] = self.database or database
            keys["file"] = self.table or f"the query of {key}"
            if not keys["database"]:
                raise SpecError(f"{key}.{given[0]}", "name the `database`, here or at the top.")
            refuse_password(keys["database"])
        elif self.database:
            raise SpecError(f"{key}.database", "this key goes with `table` or `query`, not `file`.")
        elif isinstance(self.file, tuple):
            keys |= {"file": ", ".join(path for path, _ in self.file), "parts": self.file}
        elif not isinstance(self.file, str):
            keys |= {"file": f"the frame of {key}", "frame": _snapshot(self.file)}
        return Source(folder, **keys)


def _snapshot(frame: Any) -> Any:
    """So that later edits to a frame of pandas or Polars change no graph. Arrow's allow none."""
    if hasattr(frame, "iloc"):
        return frame.copy()
    return frame.clone() if hasattr(frame, "get_columns") else frame


def _path(value: Any) -> str:
    if not isinstance(value, str | int | os.PathLike) or "\0" in text(value):
        raise ValueError("expected the path of a file here.")
    if "://" in str(value):
        raise ValueError("expected a path, not a URL. A database goes under `database`.")
    return str(value)
