"""From a file, gzipped or not, to its text."""

import codecs
import gzip
import json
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
    encoding: str | None = None  # Detected at the first byte that is not plain ASCII.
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
            if self.encoding or not block.isascii() or 0 in block:
                self.encoding = self.encoding or self._detect()
                yield from codecs.iterdecode(chain([block], blocks), self.encoding)
            else:  # Detection may read to the end, which a file that is too large never reaches.
                yield block.decode()

    def _detect(self) -> str:
        """A form of Unicode, or Windows-1252 where no byte beyond ASCII is valid UTF-8.

        Statistical detectors misread short tables, and the others miss UTF-16 without a mark.
        A file that mixes valid and invalid UTF-8 is damaged. Reading it as UTF-8 names the line.
        """
        head = next(byte_blocks(self.path, held=False), b"")[:400]
        encoding = json.detect_encoding(head)  # By the mark, or else by the first two characters.
        if encoding in ("utf-8", "utf-16-le", "utf-16-be") and 4 * head.count(0) > len(head):
            return "utf-16-be" if head[::2].count(0) > head[1::2].count(0) else "utf-16-le"
        blocks = byte_blocks(self.path, self.limit, self.held)
        texts = codecs.iterdecode(blocks, encoding, "surrogateescape")
        invalid = (text.encode(errors="ignore").isascii() for text in texts if not text.isascii())
        windows = encoding == "utf-8" and next(invalid, False) and all(invalid)
        return "cp1252" if windows else encoding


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
