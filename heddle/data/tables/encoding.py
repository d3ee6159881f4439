"""Opening text files as people save them: gzipped or not, in any of the usual encodings."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from heddle.errors import HeddleError

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_NOT_TEXT = {b"PK\x03\x04": "a zip or Excel file", b"\xd0\xcf\x11\xe0": "an Excel file"}
_UTF8_LETTER = re.compile("[^\x00-\x7f\udc80-\udcff]")


def open_bytes(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path) if gzipped else path.open("rb"))


def byte_blocks(path: Path) -> Iterator[bytes]:
    try:
        with open_bytes(path) as file:
            while block := file.read(1 << 20):
                yield block
    except (OSError, EOFError, zlib.error) as error:
        raise HeddleError(f"{path} cannot be read: {error}") from error


def detect_encoding(path: Path) -> str:
    """By its byte-order mark; else UTF-16 if zero bytes alternate; else UTF-8 or Windows-1252."""
    head = next(byte_blocks(path), b"")
    if head[:4] in _NOT_TEXT:
        raise HeddleError(f"{path} is {_NOT_TEXT[head[:4]]}. Save it as CSV or Parquet.")
    for mark, name in _BOMS:
        if head.startswith(mark):
            return name
    if head[:400].count(0) * 4 > len(head[:400]):
        return "utf-16-be" if head[:400:2].count(0) > head[1:400:2].count(0) else "utf-16-le"
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    valid = invalid = False
    for block in byte_blocks(path):
        if not block.isascii():
            text = decoder.decode(block)
            valid = valid or bool(_UTF8_LETTER.search(text))
            invalid = invalid or bool(re.search("[\udc80-\udcff]", text))
    # A file with both is damaged UTF-8. Reading it as such names the line.
    return "cp1252" if (invalid or decoder.getstate()[0]) and not valid else "utf-8"


def text_blocks(path: Path, encoding: str) -> Iterator[str]:
    """The file's text in pieces, without a byte-order mark."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line, first = 1, True
    try:
        for block in byte_blocks(path):
            text = decoder.decode(block)
            line += text.count("\n")
            yield text.lstrip("\ufeff") if first else text
            first = False
        yield decoder.decode(b"", final=True)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].count(b"\n")
        raise HeddleError(
            f"{path}, line {line}: this is not valid {encoding} text. "
            "Save the file as UTF-8, or name its encoding with the key `encoding`."
        ) from error
