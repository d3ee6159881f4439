"""The readers, by the name that `data=` gives them."""

from typing import TYPE_CHECKING

from heddle.data.readers import base, pyg, rdf, synthetic, tables, triples
from heddle.options import all_kinds

READERS: dict[str, type[base.ReaderSettings]] = {
    "wordnet": tables.WordnetSettings,
    "tables": tables.TablesSettings,
    "triples": triples.TriplesSettings,
    "rdf": rdf.RdfSettings,
    "pyg": pyg.PygSettings,
    "synthetic": synthetic.SyntheticSettings,
    "memory": base.ReaderSettings,
}

if TYPE_CHECKING:
    DataSettings = base.PathSettings
else:
    DataSettings = all_kinds(base.ReaderSettings, READERS, default="wordnet")


def open_reader(settings: base.ReaderSettings) -> base.Reader:
    return READERS[settings.kind].open(settings)
