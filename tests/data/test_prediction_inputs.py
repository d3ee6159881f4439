import datetime

import numpy as np
import pandas as pd
import pytest
import torch

from heddle.dataset import prediction_inputs
from heddle.ingest.cells import values
from heddle.runtime.errors import HeddleError
from tests.data.test_entry_inputs import ratings
from tests.specs import edge, read

JANUARY_5 = pd.Timestamp("2024-01-05").timestamp()


def finder(raw):
    return lambda node_type, ids: values.codes(ids, raw.nodes[node_type].ids)


def read_pairs(file, raw):
    choice = raw.target
    return prediction_inputs.read_pairs(
        file, choice.relations, choice.columns, True, finder(raw), raw.readings
    )


@pytest.fixture(scope="module")
def forecast():
    question = {"node": "user", "forecast": {"of": "rated", "aggregate": "count"}, "horizon": "2d"}
    return read(ratings() | {"predict": question})


@pytest.mark.parametrize(
    "value",
    ["2024-01-05", "05/01/2024", 20240105, JANUARY_5, datetime.date(2024, 1, 5),
     pd.Timestamp("2024-01-05 01:00+01:00"), np.datetime64("2024-01-05T00:00")],
)  # fmt: skip
def test_a_moment_in_any_form(forecast, value):
    assert prediction_inputs.read_moment(value, forecast.readings) == JANUARY_5
    shown = prediction_inputs.show_times(np.array([JANUARY_5]), forecast.readings)
    assert shown.to_pylist() == [datetime.datetime(2024, 1, 5)]


@pytest.mark.parametrize("header", ["id,time", "User,day", "user;date"])
def test_examples_are_named_as_in_training_or_plainly(forecast, tmp_path, header):
    path = tmp_path / "examples.csv"
    path.write_text(
        f"{header}\n" + "c,05/01/2024\na,2024-01-05\n".replace(",", ";" if ";" in header else ",")
    )
    nodes, times = prediction_inputs.read_examples(
        path, "user", finder(forecast), forecast.readings
    )
    assert (nodes.tolist(), times.tolist()) == ([2, 0], [JANUARY_5] * 2)


def test_examples_without_times_and_their_mistakes(forecast):
    def attempt(**columns):
        return prediction_inputs.read_examples(
            pd.DataFrame(columns), "user", finder(forecast), forecast.readings
        )

    nodes, times = attempt(id=["b"])
    assert (nodes.tolist(), times) == ([1], None)
    for columns, message in [
        ({"id": ["a", "nobody"]}, "row 2, column 'id': the graph has no user 'nobody'"),
        ({"id": ["a", None]}, "row 2, column 'id': this row has no id"),
        ({"name": ["a"]}, "has no column 'id'"),
        ({"id": ["a"], "as_of": ["2024-01-05"]}, "'as_of'.*name it `time`"),
    ]:
        with pytest.raises(HeddleError, match=message):
            attempt(**columns)


@pytest.mark.parametrize("time", [{"day": "05/01/2024"}, {"time": "05/01/2024"}, {"day": 45296}])
def test_pairs_follow_the_stored_reading_of_time(time):
    raw = read(ratings() | {"predict": {"edge": "rated"}})
    pairs = read_pairs(pd.DataFrame({"user": ["b"], "dst": ["z"]} | time), raw)
    assert (pairs.src.tolist(), pairs.dst.tolist(), pairs.pair_features) == ([1], [4], None)
    assert pairs.time.tolist() == [JANUARY_5]


def test_pairs_bring_their_own_features_but_no_label():
    spec = ratings()
    raw, asked = read(spec), spec["edges"]["rated"]["file"].drop(columns="stars").iloc[5:7]
    features = read_pairs(asked, raw).pair_features
    assert torch.equal(features.dense, raw.edge_tables["rated"].pair_features.dense[5:7])
    assert features.tokens.tokens.tolist() == [0, 1]
    with pytest.raises(HeddleError, match="has no column 'paid'"):
        read_pairs(asked.drop(columns="paid"), raw)


def test_ids_become_text_as_the_graphs_did():
    assert prediction_inputs.read_ids([7, 8.0, " a ", "9.0", "007"]).to_pylist() == [
        "7",
        "8",
        "a",
        "9",
        "007",
    ]
    assert prediction_inputs.read_ids("abc").to_pylist() == ["abc"]
    assert prediction_inputs.read_ids(np.array([1, 2])).to_pylist() == ["1", "2"]
    raw = read({"edges": {"e": edge({"a": ["1.0", "1.1"], "b": [1, 2]}, "a", "b")}})
    assert prediction_inputs.read_ids(["1.0"], "a", raw.readings).to_pylist() == ["1.0"]
    with pytest.raises(HeddleError, match="found None"):
        prediction_inputs.read_ids([1, None])
