"""Whether a table's rows are nodes or edges, and the edges that each table gives."""

from dataclasses import dataclass

from heddle.ingest.init import names
from heddle.ingest.init.draft import Draft, Link, Notes, links_to


@dataclass(eq=False)
class Edge:
    name: str
    draft: Draft
    src: Link
    dst: list[Link]  # Several columns of one meaning, such as actor_1 and actor_2.


def settle_shapes(drafts: list[Draft], labels: list[Draft], notes: Notes) -> list[Draft]:
    """Returns the tables that are part of the graph."""
    for draft in drafts:
        spare = draft.id and not links_to(draft, drafts + labels)
        undated = spare and _is_undated(draft, drafts)
        happens = undated and draft.noun not in names.ENTITIES
        if draft.id and spare and (_is_a_pairing(draft) or happens):
            draft.id.left_out, draft.id = "only numbers the rows", None
        elif undated:
            fix = "Give it a `time`, or its edges `static: true` if its rows were always there"
            notes.doubt(draft, None, f"it has no time, so it could give the future away. {fix}")
    kept = []
    for draft in drafts:
        if draft.links and _stands_apart(draft, drafts + labels):
            notes.pass_over(draft.title, "no column joins it to another table")
        elif (
            draft.id is None
            and len(draft.links) == 1
            and not (draft.time or any(c.guess.type for c in draft.other_columns))
        ):
            notes.pass_over(draft.title, "it holds one key, and nothing to go with it")
        elif (
            draft.links
            or links_to(draft, drafts + labels)
            or (draft.id and (draft.label or draft.lacks_join))
        ):
            kept.append(draft)
        elif draft.id:
            notes.pass_over(draft.title, "no column joins it to another table")
        else:
            notes.pass_over(draft.title, "it has no column of ids")
    return kept


def _stands_apart(draft: Draft, drafts: list[Draft]) -> bool:
    """Whether its ends are a mere guess that joins nothing, beside tables that do join."""
    if draft.id or any(link.target or link.column.named_like_an_id for link in draft.links):
        return False
    others = [link for other in drafts if other is not draft for link in other.links]
    types = {link.type for link in draft.links}
    unjoined = len(types) == len(draft.links) and types.isdisjoint(link.type for link in others)
    return unjoined and any(link.target for link in others)


def _is_a_pairing(draft: Draft) -> bool:
    """Whether each row only brings two things together, although it has an id of its own."""
    if len(draft.links) != 2 or any(link.column.is_list for link in draft.links):
        return False
    if all(link.column.names_an_end and not link.column.noun for link in draft.links):
        return True
    if (
        draft.label
        or draft.noun in names.ENTITIES
        or any(k.column.empty_share for k in draft.links)
    ):
        return False
    if any(link.target is draft or is_lookup(link.target) for link in draft.links):
        return False
    few = len(draft.other_columns) <= 1 and all(
        c.guess.type == "numeric" for c in draft.other_columns
    )
    return draft.is_event or (few and all(link.target for link in draft.links))


def _is_undated(draft: Draft, drafts: list[Draft]) -> bool:
    """Whether its rows may be events without a time, such as reviews beside dated orders.

    Training asks whether they are `static`.
    """
    if draft.time or draft.label:
        return False
    busy = {link.type for other in drafts if other.is_event for link in other.links}
    return any(link.type in busy and not link.column.is_list for link in draft.links)


def is_lookup(draft: Draft | None) -> bool:
    """Whether it only spells out codes, as a table of statuses does."""
    if draft is None or draft.links or draft.time or draft.label or draft.noun in names.ENTITIES:
        return False
    text = all(column.guess.type not in ("numeric", "vector") for column in draft.other_columns)
    return text and len(draft.columns) <= 3 and len(draft.columns[0].table) <= 500


def find_edges(drafts: list[Draft]) -> list[Edge]:
    edges: dict[str, Edge] = {}
    for draft in drafts:
        src, *rest = _ordered_ends(draft)
        groups: dict[tuple[str, str], list[Link]] = {}
        # With one key, a row is a loop on its node.
        for link in rest or [src] * (draft.id is None):
            alone = link.column.parts or link.to
            subject = "_".join(link.column.words) if alone else link.column.subject
            groups.setdefault((link.type, subject), []).append(link)
        for at, ((node_type, subject), links) in enumerate(groups.items()):
            roles = sum(other == node_type for other, _ in groups) > 1 or node_type == src.type
            stem = draft.type if draft.id else names.plain_name(draft.name)
            name = (
                f"{stem}_{subject if roles and subject else node_type}" if draft.id or at else stem
            )
            while name in edges:
                name += "_"
            edges[name] = Edge(name, draft, src, links)
    return list(edges.values())


def _ordered_ends(draft: Draft) -> list[Link]:
    """The source first. That is whoever acts: a person, or else a thing, but not an event."""
    if draft.id:
        return [Link(draft.id, draft, draft.type, draft.id), *draft.links]

    def rank(link: Link) -> tuple[bool, ...]:
        paired = sum(other.type == link.type for other in draft.links) > 1
        is_person = link.type.rpartition("_")[2] in names.PEOPLE
        minor = is_lookup(link.target) or (
            link.column.noun in names.BRANCHES and len(draft.links) > 2
        )
        return not paired, minor, not is_person, link is draft.time

    links = sorted(draft.links, key=rank)
    if isinstance(time := draft.time, Link) and len(links) > 2:  # Each edge needs it as an end.
        return sorted(links, key=lambda link: link is not time)
    if len(links) > 1 and links[0].type == links[1].type and links[0].column.says(names.TARGETS):
        links[:2] = links[1], links[0]
    return links
