"""How a delimited file separates its cells, and its text in the plain form that Arrow reads."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from heddle.data.tables.layout import commonest_width, find_header, header_names, is_filled
from heddle.data.tables.origin import Source

DELIMITERS = "\t,;|"  # In order of preference. A space or `::` is one only where these are not.
_COMMENTS = ("# ", "## ", "###", "#\r", "#\n", "% ", "%%", "%\r", "%\n")
_STAND_IN = "\x1f"  # For a delimiter of several bytes.
_QUOTED = r'"(?:[^"]++|"")*+"'


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool
    comments: tuple[str, ...]  # How a comment line starts.
    runs: bool = False  # Whether a run of spaces and tabs is one delimiter.

    @property
    def character(self) -> str:
        return self.delimiter if len(self.delimiter.encode()) == 1 else _STAND_IN

    def plain(self, text: str) -> str:
        """Whole lines with comments emptied, one character between cells, and quotes unpadded."""
        pieces = [text]
        if (self.quoted and '"' in text) or any(start[0] in text for start in self.comments):
            line = r"(?<![^\r\n])"
            comment = "|".join(map(re.escape, self.comments)) or "(?!)"
            between = r"(?<![ \t])[ \t]++" if self.runs else re.escape(self.delimiter)
            padding, cell = " *+" * (self.delimiter != " "), _QUOTED if self.quoted else "(?!)"
            pattern = rf"{line} *+(?={comment})[^\r\n]*|({line}|{between}){padding}({cell})"
            pieces = re.split(pattern, text)
        # Every third piece is a quoted cell, or None where a comment stood.
        text = "".join(p if i % 3 == 2 else self._spaced(p) for i, p in enumerate(pieces) if p)
        return text.replace("\n ", "\n").replace("\r ", "\r").strip(" ") if self.runs else text

    def _spaced(self, text: str) -> str:
        if self.runs:
            text = re.sub("  +", " ", text.replace("\t", " "))
            return text.replace(" \r", "\r").replace(" \n", "\n")
        return text.replace(self.delimiter, self.character)

    def split(self, text: str) -> dict[int, list[str]]:
        """The rows, each under the number of its last line."""
        lines = io.StringIO(self.plain(text), newline="")
        quote = '"' if self.quoted else None
        reader, rows = csv.reader(lines, delimiter=self.character, quotechar=quote), {}
        with suppress(csv.Error):  # A very long cell. The rows before it are enough.
            for cells in reader:
                rows[reader.line_num] = cells
        return rows


def choose_dialect(
    sample: str, source: Source, wanted: Sequence[str] | None
) -> tuple[Dialect, dict[int, list[str]]]:
    """The dialect and the sample's rows."""
    names = header_names(source, wanted)
    comments = (source.comment,) if source.comment else _opening_comments(sample.lstrip())
    delimiter = source.delimiter or _sniff(sample, source.quoted, comments)
    declared = source.delimiter or ".dat" in source.file or len(wanted or ()) > 1
    if delimiter == "::" and not declared and not re.search(r"::[^\r\n]*::", sample):
        delimiter = "\t"  # A list of ids, such as Gene::7.
    # Two spaces hold an empty cell only if that makes the rows more even.
    runs = bool(re.search(r"  |\t|(?<![^\r\n]) ", sample))
    kinds = (runs, not runs) if delimiter == " " else (False,)
    choices = [Dialect(delimiter, source.quoted, comments, kind) for kind in kinds]
    choices = [max(choices, key=lambda d: commonest_width(d.split(sample).values())[1])]
    if names and not source.delimiter:
        choices += [Dialect(d, source.quoted, comments) for d in DELIMITERS if d != delimiter]

    def fit(dialect: Dialect) -> tuple[int, bool]:
        found = find_header(dialect.split(sample).values(), names or ())[0]
        return found, found > 0 and dialect.delimiter != " "

    dialect = max(choices, key=fit)
    rows, bare = dialect.split(sample), replace(dialect, comments=())
    if comments and names is not None:  # The header itself may look like a comment.
        every = bare.split(sample)
        first = next(filter(is_filled, every.values()), [])
        full = len(first) == commonest_width(every.values())[0] > 1 and dialect.delimiter != " "
        if fit(bare) > fit(dialect) or (full and not names and not source.comment):
            return bare if full and not source.comment else dialect, every
    return dialect, rows


def _opening_comments(sample: str) -> tuple[str, ...]:
    """A file that opens with a comment may hold others. If every line looks like one, none is."""
    starts = tuple(start for start in _COMMENTS if start[0] == sample[:1])
    lines = [line.startswith(starts) for line in io.StringIO(sample, None) if line.strip()]
    return starts if lines and lines[0] and not all(lines) else ()


def _sniff(sample: str, quoted: bool, comments: tuple[str, ...]) -> str:
    # Quoted cells and comments mislead the sniffer, so it is not shown them.
    text = re.sub(rf"(?<![^\s,;|]){_QUOTED}", "x", sample) if quoted else sample
    lines = io.StringIO(re.sub("[\"']", "x", text), None)
    sniffer = csv.Sniffer()
    sniffer.preferred = [*DELIMITERS]
    with suppress(csv.Error):
        text = "".join(line for line in lines if not line.startswith(comments))
        return sniffer.sniff(text, DELIMITERS).delimiter

    def evenness(delimiter: str) -> tuple[bool, bool, int]:
        width, count = commonest_width(Dialect(delimiter, quoted, comments).split(sample).values())
        return width > 1, delimiter in DELIMITERS, count

    # The sniffer gives up on uneven rows, as under a title. It cannot judge spaces or `::`.
    best = max(*DELIMITERS, " ", key=evenness)
    return max(best, "::", key=lambda delimiter: evenness(delimiter)[::2])
