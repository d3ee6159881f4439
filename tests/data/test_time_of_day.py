import datetime

import pandas as pd
import pytest

import heddle
from heddle.ingest.init.proposal import write_proposal
from heddle.ingest.read_options import ReadOptions
from heddle.runtime.errors import HeddleError

DAY = pd.Timestamp("2024-03-01").timestamp()


def times_of(hours, days="2024-03-01", **keys):
    frame = pd.DataFrame({"a": "x", "b": "y", "day": days, "hour": hours})
    ends = {"src": {"type": "a", "column": "a"}, "dst": {"type": "b", "column": "b"}}
    entry = {"file": frame, "time": "day", "time_of_day": "hour"} | ends | keys
    (edges,) = heddle.load_graph({"edges": {"e": entry}}).read(ReadOptions()).edges.values()
    return (edges.time - DAY).tolist()


def test_the_time_of_day_joins_its_date():
    hours = ["14:30", "2:30 PM", "09:00:05", "9:00", "02:00:00+02:00", None]
    assert times_of(hours) == [52_200, 52_200, 32_405, 32_400, 0, 0]
    assert times_of([datetime.time(1, 2, 3)]) == [3723]


@pytest.mark.parametrize(
    ("hours", "keys", "message"),
    [
        (["14:30", "25:61"], {}, "row 2, column 'hour': '25:61' is not a time of day"),
        (["noon"], {}, "not a time of day"),
        (["14:30"], {"days": "2024-03-01 08:00"}, "dates without a time"),
        (["14:30"], {"days": 7}, "dates without a time"),
        (["14:30"], {"time": None}, "goes with a `time`"),
    ],
)
def test_what_is_no_time_of_day_is_refused(hours, keys, message):
    with pytest.raises(HeddleError, match=message):
        times_of(hours, **keys)


def test_init_proposes_the_hour_that_belongs_to_the_date(tmp_path):
    rows = [f"u{i % 7},p{i % 5},0{i % 4}:10,2024-03-{1 + i % 9:02},1{i % 3}:30" for i in range(60)]
    header = "user_id,product_id,call_length,order_date,order_time"
    (tmp_path / "orders.csv").write_text("\n".join([header, *rows]))
    (edges,) = heddle.load_graph(write_proposal(tmp_path, None)).read(ReadOptions()).edges.values()
    assert (edges.time[:2] - DAY).tolist() == [10.5 * 3600, 35.5 * 3600]
