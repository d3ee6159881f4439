"""Where the server keeps its data, which is no business of a client's.

The error for a new row may point at a stored one, such as the row whose id it repeats.
"""

import os
import re

from heddle.dataset.readers.base import Reader
from heddle.runtime.files import cache_root


def private_places(reader: Reader) -> re.Pattern[str]:
    """Matches a database's URL, and the folders in front of the name of an input or cached file."""
    _, files = reader.inputs() or (None, [])
    inside = (*files, cache_root() / "graphs")
    folders = {f"{folder}{os.sep}" for file in inside for folder in file.parents if folder.name}
    longest_first = map(re.escape, sorted(folders, key=len, reverse=True))
    return re.compile(rf"(?<![\w/])(?:postgres(?:ql)?://\S+ ?|{'|'.join(longest_first)})")
