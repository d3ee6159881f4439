"""A list under `column` holds an id in each column. Some lists were meant as one id together."""

import re
from itertools import combinations

import pyarrow.compute as pc

from heddle.ingest.cells import values
from heddle.ingest.cells.origin import fold
from heddle.ingest.tables.joined import Joined
from heddle.runtime.errors import SuspectDataError


def refuse_parts_of_one_key(joined: Joined) -> None:
    """Else store 1 and customer 1 would be one node. A type's own table settles its ids."""
    for name, edge in joined.spec.edges.items():
        table = joined.edge_tables[name]
        for end in (edge.src, edge.dst):
            if end.separator or end.type in joined.node_tables or table.source.literal_ids:
                continue
            plain = [c for c in end.columns if not values.is_list(table.columns[c].type)]
            for a, b in combinations(plain, 2):
                if _stem(a) == _stem(b):  # Such as actor_1 and actor_2.
                    continue
                one_names_type = sum(fold(end.type) in fold(column) for column in (a, b)) == 1
                if why := _unlike(values.ids(table, a), values.ids(table, b), one_names_type):
                    raise SuspectDataError(
                        f"edges.{name}: each column under `column` is read as a {end.type} id of "
                        f"its own, but '{a}' and '{b}' {why}. If they make one id together, write "
                        f"`key: [{', '.join(end.columns)}]` in place of `column`. If each does "
                        f"name a {end.type}, set `literal_ids: true` beside `file`."
                    )


def _stem(column: str) -> str:
    return re.sub(r"\d+|_[a-z]$", "", fold(column))


def _unlike(a: values.Cells, b: values.Cells, one_names_type: bool) -> str:
    """Why two columns are not drawn from the same ids, if they are not."""
    rows = len(a)
    if max(a.null_count, b.null_count) > rows / 20:  # An id would need all of its parts.
        return ""
    few, many = sorted((pc.unique(cells).drop_null() for cells in (a, b)), key=len)
    if rows < 10 or rows < 3 * len(few):
        return ""
    if not _share_any(few, many):  # Buyers need not be sellers, but their ids look alike.
        apart = one_names_type or not _share_any(_shapes(few), _shapes(many))
        return "share no value" if apart else ""
    # Two counters meet by chance, whereas nobody buys from themselves.
    same = pc.sum(pc.equal(a, b)).as_py() or 0
    if (one_names_type or 3 * len(few) <= len(many)) and same >= max(2, rows / len(many) / 3):
        return f"have the same value in {same:,} rows"
    return ""


def _shapes(cells: values.Cells) -> values.Cells:
    """`a00` for u17."""
    return pc.replace_substring_regex(pc.replace_substring_regex(cells, r"\pL+", "a"), r"\d", "0")


def _share_any(a: values.Cells, b: values.Cells) -> bool:
    return bool(pc.any(pc.is_in(a, b)).as_py())
