"""From a file, gzipped or not, to its text."""

import codecs
import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from heddle.errors import HeddleError
from heddle.host import memory_limit, size

BLOCK_BYTES = 1 << 20
MAX_ROW_BYTES = 8 << 20
MAX_LINE_BYTES = 256 << 20  # In any text. It stops an endless row before a parser sees it.


def read_text(path: Path, encoding: str | None = None, limit: int | None = None) -> str:
    """The whole text, which may take up to `limit` bytes once it is unpacked."""
    return "".join(text_blocks(path, encoding or detect_encoding(path, limit), limit))


def byte_blocks(path: Path, limit: int | None = None) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            gzipped = file.peek(2).startswith(b"\x1f\x8b")
            stream = gzip.GzipFile(fileobj=file) if gzipped else file
            memory, packed, line = memory_limit() if gzipped else 0, path.stat().st_size, 0
            while block := stream.read(BLOCK_BYTES):
                line = 0 if b"\n" in block or b"\r" in block else line + len(block)
                if line > MAX_LINE_BYTES:
                    raise HeddleError(
                        f"{path} has a line of more than 256 MiB, and a table's row has a limit of "
                        "8 MiB. Check that this is the right file."
                    )
                if limit and stream.tell() > limit:
                    raise HeddleError(f"{path} is larger than the limit of {limit / 2**20:g} MiB.")
                # An eighth of the memory is enough to tell how far the whole file will unpack.
                if gzipped and stream.tell() > memory * max(1 / 8, file.tell() / packed):
                    raise HeddleError(
                        f"{path} unpacks to more than the {size(memory)} of memory that there is. "
                        "Unpack it first: of a plain file, only the columns in use are held."
                    )
                yield block
    except (OSError, EOFError, zlib.error) as error:
        raise HeddleError(f"{path} cannot be read: {error}") from error


def detect_encoding(path: Path, limit: int | None = None) -> str:
    """A form of Unicode, or Windows-1252 where no byte beyond ASCII is valid UTF-8.

    Statistical detectors expect prose, and misread short tables. A file that mixes valid and
    invalid UTF-8 is damaged, and reading it as UTF-8 names the line.
    """
    if (encoding := json.detect_encoding(next(byte_blocks(path), b""))) != "utf-8":
        return encoding
    texts = codecs.iterdecode(byte_blocks(path, limit), encoding, "surrogateescape")
    invalid = {text.encode(errors="ignore").isascii() for text in texts if not text.isascii()}
    return "cp1252" if invalid == {True} else encoding


def text_blocks(
    path: Path, encoding: str, limit: int | None = None, skip: int = 0
) -> Iterator[str]:
    """The file's text in pieces, without a byte-order mark and its first `skip` characters."""
    line = 1
    try:
        for text in codecs.iterdecode(byte_blocks(path, limit), encoding):
            text = text.lstrip("\ufeff") if line == 1 else text
            yield text[skip:]
            line, skip = line + text.count("\n"), max(skip - len(text), 0)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].count(b"\n")
        raise HeddleError(
            f"{path}, line {line}: this is not valid {encoding} text. "
            "Save the file as UTF-8, or name its encoding with the key `encoding`."
        ) from error


def whole_lines(path: Path, blocks: Iterator[str], quoted: bool = False) -> Iterator[str]:
    """The same text in pieces that end with a line, and outside quotes where those are paired."""
    held, line = "", 1
    for block in blocks:
        held += block
        # A last \r may be the first half of a line end.
        end = max(held.rfind("\n"), held.rfind("\r", 0, -1)) + 1
        if quoted and '"' in held and held.count('"', 0, end) % 2 and len(held) <= MAX_ROW_BYTES:
            continue
        if end:
            yield held[:end]
            held, line = held[end:], line + held.count("\n")
        if len(held) > MAX_ROW_BYTES:
            raise HeddleError(f"{path}, row {line}: larger than the limit of 8 MiB for a row.")
    yield held
