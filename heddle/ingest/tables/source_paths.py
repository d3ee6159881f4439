"""Whether a file, which need not exist yet, would be read as a part of a table."""

import glob
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from heddle.ingest.cells.origin import Source


def would_read(source: Source, file: Path) -> bool:
    """As `find_files` finds them, through any links."""
    if source.frame is not None or source.database:
        return False
    patterns = [pattern for pattern, _ in source.parts] or [source.file]
    return any(_matches(source.folder, pattern, file.resolve()) for pattern in patterns)


def _matches(folder: Path, pattern: str, file: Path) -> bool:
    if (folder / pattern).exists():
        return _is_within((folder / pattern).resolve(), file)
    path = Path(pattern.replace("\\", "/"))
    parts = (path.expanduser() if pattern.startswith("~/") else path).parts
    # What exists is found by the glob itself, and the rest of the way is matched by name.
    for known in range(len(parts) + 1):
        start = str(Path(*parts[:known]))
        for name in glob.glob(start, root_dir=folder, recursive=True):  # noqa: PTH207
            base = (folder / name).resolve()
            if known == len(parts):
                if _is_within(base, file):
                    return True
            elif file.is_relative_to(base) and _fits(file.relative_to(base).parts, parts[known:]):
                return True
    return False


def _is_within(table: Path, file: Path) -> bool:
    """The table's one file, or a file of its folder or of a partition such as year=2024."""
    return file.is_relative_to(table) and _are_partitions(file.relative_to(table).parts[:-1])


def _are_partitions(folders: Sequence[str]) -> bool:
    return all("=" in name for name in folders)


def _fits(names: Sequence[str], patterns: Sequence[str]) -> bool:
    if not names:
        return False
    first, *rest = patterns
    if first == "**":
        return not rest or _fits(names, rest) or _fits(names[1:], patterns)
    if not fnmatch(names[0], first):
        return False
    return _fits(names[1:], rest) if rest else _are_partitions(names[:-1])
