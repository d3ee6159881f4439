"""A category is the same one whichever way an export spells a flag or a whole number."""

import pyarrow as pa
import pytest
import torch

from heddle.ingest.cells.values import TEXT, spelt_as
from tests.specs import edge, read, read_again

FLAGS = [(True, False), ("True", "False"), ("TRUE", "FALSE"), (1, 0), ("1.0", "0.0"), ("t", "f")]


def shop(yes, no):
    columns = {"user": list("abc"), "item": list("xyz"), "day": [1, 2, 3], "gift": [yes, no, yes]}
    buys = edge(columns, "user", "item", time="day", features={"gift": "category"})
    return {"edges": {"buys": buys}}


@pytest.mark.parametrize("before", [FLAGS[0], FLAGS[3], FLAGS[5]])
def test_inputs_and_history_are_those_of_training(before):
    trained = read(shop(*before), history=True)
    expected = trained.edge_tables["buys"]
    for now in FLAGS:
        found = read_again(shop(*now), trained).edge_tables["buys"]
        assert torch.equal(found.dense, expected.dense)
        assert torch.equal(found.history_columns.values, expected.history_columns.values)


@pytest.mark.parametrize(
    ("known", "cells", "expected"),
    [
        (["2", "3.0", "7"], ["2.0", "3", "007", "4", None], ["2", "3.0", "007", "4", None]),
        (["True", "true"], ["True", "true", "TRUE"], ["True", "true", "TRUE"]),
        (["f", "m"], ["0", "false"], ["0", "false"]),
        (["1.1", "red"], ["1.10", "Red"], ["1.10", "Red"]),
    ],
)
def test_only_a_value_with_one_known_spelling_is_respelt(known, cells, expected):
    assert spelt_as(pa.chunked_array([cells], TEXT), known).to_pylist() == expected
