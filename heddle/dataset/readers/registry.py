"""The readers, by the name that `data=` gives them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heddle.dataset.readers import base, pyg, rdf, synthetic, tables, triples
from heddle.ingest.spec.parse import load_spec, parse_spec
from heddle.runtime.errors import HeddleError
from heddle.runtime.files import absolute_with_links
from heddle.runtime.options import all_kinds, own_kind

READERS: dict[str, type[base.ReaderSettings]] = {
    "wordnet": tables.WordnetSettings,
    "tables": tables.TablesSettings,
    "triples": triples.TriplesSettings,
    "rdf": rdf.RdfSettings,
    "pyg": pyg.PygReaderSettings,
    "synthetic": synthetic.SyntheticSettings,
    "memory": base.ReaderSettings,
}

if TYPE_CHECKING:
    DataSettings = base.FileReaderSettings
else:
    DataSettings = all_kinds(
        f"{__name__}.DataSettings", base.ReaderSettings, READERS, default="wordnet"
    )


def open_reader(settings: base.ReaderSettings, trusted: bool = True) -> base.Reader:
    """Settings are not `trusted` where only a stored run names the data. Of the formats, PyG's
    alone can hold code."""
    chosen = own_kind(settings, READERS)
    return chosen.open(trusted) if isinstance(chosen, pyg.PygReaderSettings) else chosen.open()


def as_reader(source: Any, target: str | None = None) -> base.Reader:
    """What `heddle.load_graph` gives for the same arguments."""
    if isinstance(source, base.Reader):
        return source
    if isinstance(source, str | os.PathLike):
        path = absolute_with_links(source)
        # A link to the file itself finds its tables beside that file.
        is_linked_file = path.is_symlink() and path.is_file()
        return tables.TablesReader(load_spec(path.resolve() if is_linked_file else path))
    if hasattr(source, "edge_stores"):
        return pyg.PygReader(source, target)
    if isinstance(source, Mapping):
        return tables.TablesReader(parse_spec(source, "the spec", Path.cwd()))
    raise HeddleError(
        f"load_graph takes a path, a dictionary or a PyG graph, not {type(source).__name__}."
    )
