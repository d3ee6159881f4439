"""Labels that spell one class in two ways, or that are all alike."""

import numpy as np
import pytest

import heddle
from heddle.runtime.errors import HeddleError
from heddle.training.setup import training_data
from tests.graphs import settings_of
from tests.specs import edge, node, read, read_again


def labelled(cells, **keys):
    users = {"id": range(60), "y": cells * (60 // len(cells))}
    users["fold"] = ["train"] * 40 + ["valid", "test"] * 10
    return {
        "nodes": {"user": node(users)},
        "edges": {"bought": edge({"user": range(60), "item": 0}, "user", "item")},
        "predict": {"node": "user", "column": "y"} | keys,
    }


@pytest.mark.parametrize(
    "cells", [["yes", "Y", "no"], ["True", "1", "0"], ["f", "false"], ["1", "1.0", "2", "3"]]
)
def test_one_flag_or_number_in_two_spellings_is_refused(cells):
    with pytest.raises(HeddleError, match=r"seem to mean the same.*literal_classes"):
        read(labelled(cells, type="category"))
    found = read(labelled(cells, type="category", literal_classes=True))
    assert len(found.target.labels.classes) == len(cells)


def test_letters_and_versions_are_classes_of_their_own():
    assert not read(labelled(["t", "y", "b"])).warnings
    assert not read(labelled(["1.1", "1.10"])).warnings


@pytest.mark.parametrize("cells", [["True", "False"], ["1", "0"], [1.0, 0.0], ["t", "f"]])
def test_a_model_knows_its_flags_in_another_export_s_spelling(cells):
    model = read(labelled([True, False]))
    labels = read_again(labelled(cells), model).target.labels
    assert labels.classes == ("false", "true") and labels.values.tolist() == [1, 0] * 30


@pytest.mark.parametrize(
    ("cells", "keys", "shown"),
    [
        ([2.5], {"type": "numeric"}, "2.5"),
        (["a|b"], {"type": "tags"}, "\\['a', 'b'\\]"),
        (["no"] * 59 + ["yes"], {"split": "fold"}, "'no'"),
    ],
)
def test_training_labels_that_are_all_alike_are_refused(cells, keys, shown):
    with pytest.raises(HeddleError, match=f"training rows have the label {shown}"):
        training_data(settings_of(), heddle.load_graph(labelled(cells, **keys)))


def test_a_forecast_whose_counts_are_all_alike_is_refused():
    paid = {"user": np.arange(200) % 10, "plan": 0, "at": np.arange(200) // 10}
    question = {"node": "user", "forecast": {"of": "paid", "aggregate": "count"}, "horizon": 2}
    spec = {"edges": {"paid": edge(paid, "user", "plan", time="at")}, "predict": question}
    with pytest.raises(HeddleError, match="training rows have the label 2,"):
        training_data(settings_of(), heddle.load_graph(spec))
