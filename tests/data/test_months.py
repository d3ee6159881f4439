"""Horizons in calendar months."""

import numpy as np
import pandas as pd
import pytest

from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.months import Months, later
from heddle.runtime.errors import HeddleError
from tests.data.test_cells import at
from tests.specs import edge, examples, read
from tests.tables import dataset_of, graph_of, train

TOTAL = {"node": "user", "forecast": {"of": "e", "aggregate": "sum", "column": "x"}}


def sales(times, users=3, **keys):
    rows = pd.DataFrame({"at": times}).merge(pd.DataFrame({"user": range(users)}), how="cross")
    rows["item"], rows["x"] = np.arange(len(rows)) % 7, np.arange(len(rows)) % 11 + 1.0
    return edge(rows, "user", "item", time="at", **keys)


def shown(time, zone="UTC"):
    return pd.Timestamp(round(time), unit="s", tz=zone).tz_localize(None)


@pytest.mark.parametrize(
    ("text", "count"),
    [("1mo", 1), ("3 Months", 3), ("1y", 12), ("1.5 years", 18), ("1 quarter", 3)],
)
def test_months_are_spelt_in_several_ways(text, count):
    assert Clock().duration(text).count == count


def test_a_last_day_gives_a_last_day():
    days = np.array([at(2024, 1, 31), at(2024, 2, 29, 5), at(2024, 1, 30), at(2024, 1, 15)])
    expected = [at(2024, 2, 29), at(2024, 3, 31, 5), at(2024, 2, 29), at(2024, 2, 15)]
    assert later(days, Months(1)).tolist() == expected


@pytest.mark.parametrize(
    ("freq", "end", "zone", "horizon", "last"),
    [
        ("MS", "2023-12-01", None, 1, "2023-12-01"), ("ME", "2023-12-31", None, 3, "2023-10-01"),
        ("D", "2023-12-30", None, 1, "2023-11-01"),
        ("D", "2023-12-31", "Asia/Tokyo", 2, "2023-11-01"),
        ("6h", "2023-12-31 20:00", "America/New_York", 1, "2023-12-01"),
    ],
)  # fmt: skip
def test_each_window_is_whole_calendar_months(freq, end, zone, horizon, last):
    table = sales(pd.date_range("2022-01-01", end, freq=freq), time_zone=zone)
    predict = TOTAL | {"horizon": f"{horizon}mo", "every": "1mo"}
    found, rows = examples(read({"edges": {"e": table}, "predict": predict})), table["file"]
    zone = zone if freq == "6h" else "UTC"
    starts = {time: shown(time, zone) for _, time in found}
    assert [*starts.values()] == [*pd.date_range("2022-02-01", last, freq="MS")]
    for (user, time), (label, _) in found.items():
        start = starts[time]
        within = rows["at"].between(start, start + pd.DateOffset(months=horizon), inclusive="left")
        assert label == rows.x[within & (rows.user == int(user))].sum()


def test_splits_begin_with_the_months_of_their_dates_and_lose_none():
    split = {"by": "time", "valid": "2023-03-01", "test": "2023-05-01"}
    table = sales(pd.date_range("2023-01-01", "2023-06-01", freq="MS"), users=1)
    found = examples(
        read({"edges": {"e": table}, "predict": TOTAL | {"horizon": "1mo", "split": split}})
    )
    assert [part for _, part in found.values()] == ["train", "valid", "valid", "test", "test"]
    with pytest.raises(HeddleError, match="in months too"):
        read({"edges": {"e": table}, "predict": TOTAL | {"horizon": "1mo", "every": "7d"}})


def test_a_link_forecast_has_the_links_of_each_month():
    table = sales(pd.date_range("2023-01-01", "2023-06-01", freq="MS"))
    found = dataset_of(
        graph_of({"e": table}, {"edge": "e", "horizon": "1mo", "repeats": True})
    ).examples
    months = pd.date_range("2023-02-01", "2023-06-01", freq="MS")
    assert [shown(time) for time in found.time.tolist()] == [*months.repeat(3)]


def test_labels_of_one_month_do_not_overlap_the_next():
    months = pd.date_range("2023-01-01", "2023-04-01", freq="MS")
    labels = pd.DataFrame({"user": 0, "at": months, "y": [0.5, 1, 2, 3]})
    split = {"by": "time", "valid": "2023-03-01", "test": "2023-04-01"}
    predict = {"node": "user", "file": labels, "id": "user", "time": "at", "column": "y"}
    spec = {"edges": {"e": sales(months)}, "predict": predict | {"horizon": "1mo", "split": split}}
    assert [part for _, part in examples(read(spec)).values()] == [
        "train",
        "train",
        "valid",
        "test",
    ]


def test_a_trained_run_is_asked_as_the_next_month_begins(tmp_path):
    table = sales(pd.date_range("2022-01-01", "2023-12-01", freq="MS"))
    run = train(graph_of({"e": table}, TOTAL | {"horizon": "1mo"}), tmp_path, epochs=1)
    found = run.predict()
    assert set(found["time"].to_pylist()) == {pd.Timestamp("2024-01-01")}
    assert found.equals(run.predict(at="2024-01-01"))
