"""Where caches live, and how files are written."""

import getpass
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    """`HEDDLE_CACHE_DIR` or the user's cache folder; a private temporary one if it is read-only."""
    root = Path(os.environ.get("HEDDLE_CACHE_DIR") or platformdirs.user_cache_dir("heddle"))
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError:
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
