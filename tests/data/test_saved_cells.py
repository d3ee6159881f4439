"""Cells as people save them: zones, short years, money, and ids that a spreadsheet has rounded."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from heddle.ingest.cells import values
from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.dates import dates
from heddle.ingest.cells.numbers import numbers
from heddle.runtime.errors import HeddleError
from tests.data.test_cells import at, clock_of, column, newer, restored
from tests.specs import edge, named_edges, read

LONDON = {"time_zone": "Europe/London"}


@pytest.mark.parametrize(
    ("cell", "keys"),
    [
        ("2024-08-27 17:09:09 CEST", {}), ("27.08.2024 17:09:09 MESZ", {}),
        ("Aug 27, 2024 11:09:09 AM EDT", {}), ("2024-08-27T08:09:09 pdt", {}),
        ("Tue Aug 27 17:09:09 CEST 2024", {}), ("2024-08-27 17:09:09 GMT+2", {}),
        ("Tue Aug 27 2024 16:09:09 GMT+0100 (British Summer Time)", {}),
        ("2024-08-27 20:39:09 +0530 IST", {}), ("2024-08-27 16:09:09 Europe/London", {}),
        ("2024-08-27 16:09:09 BST", LONDON), ("2024-08-27 16:09:09", LONDON),
        ("2024-08-27T15:09:09Z", LONDON), ("2024-08-27 10:09:09-05:00", LONDON),
        ("2024-08-27 21:09:09 BST", {"time_zone": "Asia/Dhaka"}),
        ("2024-08-27 23:09:09 CST", {"time_zone": "Asia/Taipei"}),
        ("27|08|24 16:09:09 BST", LONDON | {"date_format": "%d|%m|%y %H:%M:%S %Z"}),
        (20240827160909, LONDON), (1724771349, LONDON),
        (pd.Timestamp("2024-08-27 16:09:09"), LONDON),
        (pd.Timestamp("2024-08-27 15:09:09Z"), LONDON),
    ],
)  # fmt: skip
def test_a_time_is_read_in_its_zone(cell, keys):
    assert dates(column(cell, **keys), "v")[0] == [at(2024, 8, 27, 15, 9, 9)]


@pytest.mark.parametrize("letters", ["BST", "IST", "CST", "XYZ"])
def test_letters_that_are_not_certain_ask_for_the_zone(letters):
    with pytest.raises(HeddleError, match=rf"row 2.*'{letters}'.*`time_zone: "):
        Clock().read(column("2024-01-01 10:00 GMT", f"2024-07-01 10:00 {letters}"), "v")


def test_letters_settle_a_repeated_hour_and_else_it_is_the_later_one():
    found = dates(column(*(f"2024-10-27 01:30{z}" for z in (" BST", " GMT", "")), **LONDON), "v")[0]
    assert found.tolist() == [at(2024, 10, 27, hour, 30) for hour in (0, 1, 1)]


def test_days_stay_and_a_users_own_time_is_local():
    assert dates(column("2024-07-01", **LONDON), "v")[0] == [at(2024, 7, 1)]
    clock = restored(clock_of(column("2024-07-01 10:00", **LONDON), column("2024-07-02 10:00")))
    assert clock.moment("2024-07-01") == at(2024, 6, 30, 23)
    assert clock.moment(clock.show([at(2024, 7, 1)])[0].as_py().isoformat()) == at(2024, 7, 1)


@pytest.mark.parametrize(
    "spelling",
    [
        "%y/%m/%d",
        "%d/%m/%y",
        "%m-%d-%y",
        "%y.%m.%d 10:30",
        "%y-%b-%d",
        "%d-%b-%y",
        "%y\u5e74%m\u6708%d\u65e5",
    ],
)
@pytest.mark.parametrize(
    ("start", "count", "step"),
    [("2024-01-01", 240, "D"), ("2021-03-01", 150, "7D"), ("2003-01-01", 900, "9D")],
)
def test_the_dates_show_where_a_short_year_stands(spelling, start, count, step):
    days = pd.date_range(start, periods=count, freq=step)
    table = column(*days.strftime(spelling))
    assert np.array_equal(dates(table, "v")[0] // 86_400, days.as_unit("s").asi8 // 86_400)
    one = newer(table, pd.Timestamp("2011-12-10").strftime(spelling))
    assert dates(one, "v")[0] // 86_400 == at(2011, 12, 10) // 86_400


def test_a_short_year_that_could_stand_at_either_end_is_refused():
    months = pd.date_range("2022-01-01", periods=36, freq="MS").strftime("%y/%m/%d")
    with pytest.raises(HeddleError, match="`date_order: day_first` or `date_order: year_first`"):
        dates(column(*months), "v")
    assert dates(column(*months, date_order="year_first"), "v")[0][-1] == at(2024, 12, 1)


def test_a_horizon_in_days_shows_that_numbers_are_a_spreadsheets_days():
    assert Clock(horizon="30d").read(column(45376, 45377), "v")[0] == at(2024, 3, 25)
    assert Clock(horizon="30").read(column(45376, 45377), "v")[0] == 45376
    table = column(45376, 45377)
    named = replace(table, columns=table.columns.rename_columns(["Order Date"]))
    assert Clock().read(named, "Order Date")[0] == at(2024, 3, 25)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([" $2,573.68 ", " $(305.00)", " $-   ", "($ 5.50)", "-$1", "$ -2"],
         [2573.68, -305, 0, -5.5, -1, -2]),
        (["1.234,50 \u20ac", " -   \u20ac ", "(7,00 \u20ac)", "- 3,10 \u20ac"],
         [1234.5, 0, -7, -3.1]),
        (["$50,000 ", "$9,000"], [50_000, 9000]), (["\u00a3(1,200)", "\u00a3-??"], [-1200, 0]),
        (["R$ 1.234,50", "R$ 2,00"], [1234.5, 2]), (["CHF 1'200.50", "12.5 CHF"], [1200.5, 12.5]),
        (["1,200.00", "(5.00)", "-"], [1200, -5, 0]), (["0", "(5)", "-"], [0, -5, np.nan]),
    ],
)  # fmt: skip
def test_money(cells, expected):
    np.testing.assert_array_equal(numbers(column(*cells), "v")[0], expected)


def test_a_comma_beside_euros_could_be_either_mark():
    with pytest.raises(HeddleError, match="`decimal: "):
        numbers(column("1,659 \u20ac"), "v")


@pytest.mark.parametrize(
    "cells",
    [["7", "5.40002E+12"], ["5,4E+12"], ["1.2345678901234568e+17"], ["1.23E+08"],
     [f"4{n:014}000" for n in range(7, 700, 7)], [f"54000{n}0000000" for n in range(9)]],
)  # fmt: skip
def test_rounded_ids_are_refused(cells):
    with pytest.raises(HeddleError, match=r"lost its last digits.*literal_ids"):
        values.ids(column(*cells), "v")
    assert values.ids(column(*cells, literal_ids=True), "v").to_pylist() == cells


@pytest.mark.parametrize(
    "cells",
    [["7|8", "9|5.40002E+12"], ["[7, 8]", '["9", "5.4E+12"]'], [["7", "8"], ["9", "5.4E+12"]],
     [[7.0, 8.0], [9.0, 2.0**60]]],
)  # fmt: skip
def test_rounded_ids_in_lists_are_refused(cells):
    table = edge({"user": ["a", "b"], "item": cells}, "user", "item")
    table["dst"]["separator"] = "|"
    with pytest.raises(HeddleError, match=r"row 2, column 'item'.*(last digits|to be exact)"):
        read({"edges": {"e": table}})
    assert len(named_edges(read({"edges": {"e": table | {"literal_ids": True}}}))) == 4


def test_ids_that_only_look_rounded_pass():
    cells = [
        "1e+05",
        "1E5",
        "+4412345",
        "a+b",
        "1.234567890123E+12",
        *(f"4{n:017}" for n in range(99)),
    ]
    assert values.ids(column(*cells), "v").to_pylist() == cells
