"""Where caches live, and how files are written and told apart."""

import getpass
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
import xxhash

from heddle.runtime.errors import HeddleError
from heddle.runtime.helper_process import call_in_helper

LARGE_FILE = 1 << 26


def absolute_with_links(path: str | os.PathLike[str]) -> Path:
    """A path that still leads through its symbolic links, and so follows one that is moved.
    Only the part up to its last `..` is resolved, since the folder that it leaves may go."""
    parts = Path(path).expanduser().absolute().parts
    end = max((at + 1 for at, part in enumerate(parts) if part == ".."), default=1)
    return Path(*parts[:end]).resolve().joinpath(*parts[end:])


def chosen_cache_root() -> Path:
    """`HEDDLE_CACHE_DIR`, or the user's cache folder."""
    return Path(os.environ.get("HEDDLE_CACHE_DIR") or platformdirs.user_cache_dir("heddle"))


def cache_root() -> Path:
    """The cache to write in: the chosen one, or a private temporary one if that is read-only."""
    root = chosen_cache_root()
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError:
        with suppress(OSError):  # On a full disk, nothing is cached.
            return _temporary_root()
    return root


def _temporary_root() -> Path:
    owner = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    root = Path(tempfile.gettempdir()) / f"heddle-{owner}"
    root.mkdir(mode=0o700, exist_ok=True)
    # Compiled code is loaded from here, so a folder that someone else made is not ours to use.
    if isinstance(owner, int) and root.lstat().st_uid != owner:
        return Path(tempfile.mkdtemp(prefix="heddle-"))
    return root


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which replaces `path` only once it is wholly written."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def require_writable(folder: Path, setting: str) -> None:
    """Refuse, before any work, a folder that can neither be made nor written in."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise HeddleError(f"{setting}: {nearest} is not a folder. Choose another place.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise HeddleError(f"{setting}: you may not write in {nearest}. Choose another place.")


class LockedPath(type(Path())):  # type: ignore[misc]
    """A database's file. This process may have locks on it, so only the helper process opens it."""


def file_digest(path: Path) -> str:
    """Of the contents. A large file is read again only when the system says that it has changed."""
    status = path.stat()
    # A file written just now could change again within the same tick of its clock.
    if status.st_size < LARGE_FILE or time.time() - status.st_ctime < 2:
        return _read_digest(path)
    stamp = path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    note = cache_root() / "digests" / xxhash.xxh3_128_hexdigest(repr(stamp).encode())
    with suppress(OSError, ValueError):
        return note.read_text()
    digest = _read_digest(path)
    with suppress(OSError):
        note.parent.mkdir(exist_ok=True)
        with atomic_write(note) as scratch:
            scratch.write_text(digest)
    return digest


def _read_digest(path: Path) -> str:
    if isinstance(path, LockedPath):
        return call_in_helper(_read_digest, Path(path).absolute())
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def stamp_if_any(file: str) -> tuple[int, ...] | None:
    """As `stamps`, of a file that may be absent."""
    try:
        found = os.stat(file)  # noqa: PTH116
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def stamps(files: list[Path]) -> list[tuple[int, ...]]:
    """What changes whenever one of the files is written or replaced."""
    # Opened by root, even to read, SQLite changes the ctime of its write-ahead log.
    return [
        (s.st_ino, s.st_size, s.st_mtime_ns, 0 if file.name.endswith("-wal") else s.st_ctime_ns)
        for file, s in zip(files, map(Path.stat, files), strict=True)
    ]
