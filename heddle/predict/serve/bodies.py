"""What requests and answers hold.

`pairs`, `examples`, `rows`, `candidates` and `exclude` are only ever lists. In Python they may also
name files, so no string may pass in their place.
"""

from typing import Annotated, Any, Literal

import pyarrow as pa
from fastapi import HTTPException
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    WrapValidator,
)
from pydantic_core import PydanticCustomError

from heddle.ingest.cells.table import MAX_CELL_BYTES
from heddle.ingest.files.frames import cell_text
from heddle.runtime.errors import HeddleError
from heddle.tasks.base import PredictionRequest
from heddle.tasks.top_k import DEFAULT_TOP_K

MAX_COLUMNS = 1000


def _expecting(what: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def validate(value: Any, inner: Any) -> Any:
        try:
            return inner(value)
        except ValidationError:
            raise PydanticCustomError("unexpected", "expected {what}", {"what": what}) from None

    return WrapValidator(validate)


def _named_ends(pair: Any) -> Any:
    names = {2: ("src", "dst"), 3: ("src", "relation", "dst")}
    if isinstance(pair, list) and len(pair) in names:
        return dict(zip(names[len(pair)], pair, strict=True))
    return pair


# With a constraint, pydantic also refuses half of a surrogate pair, which UTF-8 cannot hold.
Text = Annotated[str, StringConstraints(max_length=MAX_CELL_BYTES)]
Plain = Annotated[Text | int | float, _expecting("text or a number")]
Cell = Annotated[
    Text | int | float | bool | list[Text | int | float | None] | None,
    _expecting("text, a number, true, false, null, or a list of text or numbers"),
]
Row = Annotated[dict[Text, Cell], Field(max_length=MAX_COLUMNS)]
Ends = Annotated[list[Plain], Field(min_length=2, max_length=3)]
Pair = Annotated[Row, BeforeValidator(_named_ends, json_schema_input_type=Row | Ends)]
Rows = Annotated[list[Row], Field(fail_fast=True)]
Ids = Annotated[list[Plain], Field(fail_fast=True)]
IdOrPair = Annotated[Plain | Pair, _expecting("an id, or a pair")]
Count = Annotated[int, Field(ge=1, le=10**6)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Asking(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"ids": ["0007"]}]})

    ids: Ids | None = Field(None, description="Nodes, or for links their sources.")
    at: Plain | None = Field(None, description="As of this time; by default the data's last.")

    def count(self, limit: int, *keys: str) -> int:
        """How many items these keys hold. Without any, the question would be about every node."""
        sizes = {key: len(given) for key in keys if (given := getattr(self, key)) is not None}
        if not sizes:
            raise HeddleError(f"ids: say what to score, with one of {', '.join(keys)}.")
        for key, size in sizes.items():
            if size > limit:
                raise HTTPException(413, f"{key}: {size:,} are more than the limit of {limit:,}.")
        return sum(sizes.values())


class AboutPairs(Asking):
    pairs: Annotated[list[Pair], Field(fail_fast=True)] | None = Field(
        None,
        description="Links and edge labels: `[src, dst]`, `[src, relation, dst]`, or objects with "
        "the columns of a file of pairs.",
    )
    relation: Text | None = Field(None, description="Links: only this relation.")


class AboutNewNodes(Asking):
    rows: dict[Text, Rows] | None = Field(
        None,
        description="New rows, under the name of their node type or edge table in graph.yaml. "
        "They join the graph for this request only.",
    )
    unknown: Literal["error", "skip", "cold"] = Field(
        "error",
        description="For an id that the graph lacks: refuse, leave it out, or score it as a node "
        "without edges.",
    )


class EmbedBody(AboutNewNodes):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"node_type": "customer", "ids": ["0007"]}]}
    )

    node_type: Text = Field(description="The type of the nodes.")


class PredictBody(AboutPairs, AboutNewNodes):
    top_k: Count | None = Field(
        None, description=f"Links: new targets for each source; by default {DEFAULT_TOP_K}."
    )
    examples: Rows | None = Field(
        None, description="Nodes, each with an `id` and a `time` of its own."
    )
    candidates: Ids | None = Field(None, description="Links and `similar`: rank only these ids.")
    exclude: Annotated[list[IdOrPair], Field(fail_fast=True)] | None = Field(
        None, description="Links and `similar`: leave out these ids, or these pairs."
    )
    similar: Ids | None = Field(None, description="Give the `top_k` nearest nodes to each.")
    node_type: Text | None = Field(None, description="That of `similar`, if its ids leave a doubt.")
    threshold: Annotated[float, Field(ge=0, le=1)] | None = Field(
        None,
        description="Two classes and tags: predict above this probability, not the stored one.",
    )

    def asked(self) -> PredictionRequest:
        examples, pairs = _table("examples", self.examples), _table("pairs", self.pairs)
        lists = self.candidates, self.exclude, self.similar, self.node_type
        return PredictionRequest(
            self.ids, self.at, examples, pairs, self.top_k, self.relation, *lists
        )


class ExplainBody(AboutPairs):
    top: Count = Field(10, description="The reasons for each prediction.")

    def asked(self) -> PredictionRequest:
        pairs = _table("pairs", self.pairs)
        return PredictionRequest(self.ids, self.at, pairs=pairs, relation=self.relation)


def _table(key: str, rows: list[dict[str, Any]] | None) -> pa.Table | None:
    if not rows:
        return None
    for number, row in enumerate(rows, 1):
        if odd := row.keys() ^ rows[0].keys():
            raise HeddleError(
                f"{key}, row {number}, column {min(odd)!r}: give every row the same columns, with "
                "null for an empty cell."
            )
    return pa.table({name: _column([row[name] for row in rows]) for name in rows[0]})


def _column(cells: list[Any]) -> pa.Array:
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError):
        return pa.array([None if cell is None else cell_text(cell) for cell in cells])


class Predictions(BaseModel):
    predictions: list[dict[str, Any]] = Field(description="The rows that heddle-predict writes.")


class Embeddings(BaseModel):
    embeddings: list[dict[str, Any]] = Field(description="The `id` and `embedding` of each node.")


class Reasons(BaseModel):
    reasons: list[dict[str, Any]] = Field(description="The rows that explain=[...] writes.")


class Health(BaseModel):
    status: str = "ok"
    task: str
    version: int = Field(description="1 at the start, and one more after each reload.")


class Problem(BaseModel):
    detail: str = Field(description="What is wrong, and in which field.")
