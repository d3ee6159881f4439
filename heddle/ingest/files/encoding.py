"""From a file, gzipped or not, to its text."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from heddle.runtime.errors import HeddleError
from heddle.runtime.host import memory_limit, size

BLOCK_BYTES = 1 << 20
MAX_ROW_BYTES = 8 << 20
MAX_LINE_BYTES = 256 << 20  # In any text. It stops an endless row before a parser sees it.


def read_text(path: Path, encoding: str | None = None, limit: int | None = None) -> str:
    """The whole text, which may take up to `limit` bytes once it is unpacked."""
    return "".join(TextFile(path, encoding, limit).blocks())


def byte_blocks(path: Path, limit: int | None = None, held: bool = True) -> Iterator[bytes]:
    """`held` says that the caller keeps all of the bytes, so that they must fit in memory."""
    try:
        with path.open("rb") as file:
            gzipped = file.peek(2).startswith(b"\x1f\x8b")
            stream = gzip.GzipFile(fileobj=file) if gzipped else file
            memory = memory_limit() if gzipped and held else 0
            packed, line = path.stat().st_size, 0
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
                if memory and stream.tell() > memory * max(1 / 8, file.tell() / packed):
                    raise HeddleError(
                        f"{path} unpacks to more than the {size(memory)} of memory that there is. "
                        "Use a smaller file, or more memory."
                    )
                yield block
    except (OSError, EOFError, zlib.error) as error:
        raise HeddleError(f"{path} cannot be read: {error}") from error


@dataclass
class TextFile:
    path: Path
    encoding: str | None = None  # If not given, it is set at the first block beyond ASCII.
    limit: int | None = None
    held: bool = True

    def blocks(self, skip: int = 0) -> Iterator[str]:
        """The text in pieces, without a byte-order mark and its first `skip` characters."""
        line = 1
        try:
            for text in self._decoded():
                text = text.lstrip("\ufeff") if line == 1 else text
                yield text[skip:]
                line, skip = line + text.count("\n"), max(skip - len(text), 0)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].count(b"\n")
            raise HeddleError(
                f"{self.path}, line {line}: this is not valid {self.encoding} text. "
                "Save the file as UTF-8, or name its encoding with the key `encoding`."
            ) from error

    def _decoded(self) -> Iterator[str]:
        blocks = byte_blocks(self.path, self.limit, self.held)
        for block in blocks:
            if self.encoding or not block.isascii():
                following = next(blocks, b"")
                rest_of_letter = re.split(rb"[^\x80-\xbf]", following, maxsplit=1)[0]
                self.encoding = self.encoding or self._checked(_encoding_of(block + rest_of_letter))
                yield from codecs.iterdecode(chain([block, following], blocks), self.encoding)
            else:
                yield block.decode()

    def _checked(self, encoding: str) -> str:
        """A file with letters in UTF-8 is not Windows-1252, which would garble them. It is damaged,
        and reading it as UTF-8 refuses it at the line of its first stray byte."""
        valid = codecs.iterdecode(byte_blocks(self.path, self.limit, self.held), "utf-8", "ignore")
        return "utf-8" if encoding == "cp1252" and not all(map(str.isascii, valid)) else encoding


def _encoding_of(sample: bytes) -> str:
    """That of the byte-order mark, or else UTF-8 or Windows-1252."""
    from bs4 import UnicodeDammit

    # Latin-1 fits any bytes, so the search never goes on to a guesser that may be installed, such
    # as chardet. A file that only Latin-1 fits is then refused, as faulty UTF-8.
    found = UnicodeDammit(sample, user_encodings=["utf-8", "cp1252", "latin-1"])
    unmarked = "cp1252" if found.original_encoding == "cp1252" else "utf-8"
    return found.detector.sniffed_encoding or unmarked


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
