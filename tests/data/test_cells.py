"""What cells mean: numbers, dates, times and ids, in training and in newer data."""

import json
import random
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from heddle.ingest.cells import values
from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.dates import dates
from heddle.ingest.cells.numbers import numbers
from heddle.ingest.cells.origin import TIME_UNITS, Source
from heddle.ingest.sources import read_table
from heddle.runtime.errors import HeddleError
from tests.specs import edge, named_edges, read

DAY = 86_400


def at(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp()


def column(*cells, file="a.csv", **keys):
    return read_table(Source(Path(), file, frame=pa.table({"v": cells}), **keys), None, [])


def newer(table, *cells, **keys):
    return replace(column(*cells, **keys), readings=json.loads(json.dumps(table.readings)))


def clock_of(*tables):
    clock = Clock()
    for table in tables:
        clock.read(table, "v")
    return clock


def restored(clock):
    return Clock(json.loads(json.dumps(clock.state)))


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (2024, at(2024, 1, 1)), (202403, at(2024, 3, 1)), (45376.5, at(2024, 3, 25, 12)),
        (2024032514, at(2024, 3, 25, 14)), (202403251430, at(2024, 3, 25, 14, 30)),
        (20240325143059, at(2024, 3, 25, 14, 30, 59)), (1711324800 * 10**9, at(2024, 3, 25)),
    ],
)  # fmt: skip
def test_the_unit_of_a_date_is_inferred(cell, expected):
    assert dates(column(cell), "v")[0] == dates(column(str(cell)), "v")[0] == [expected]


@pytest.mark.parametrize(
    ("cells", "odd"),
    [
        ((1994, 2005), 0), ((20240101, 20240325), 0), ((20240101, 20240325), 20240230),
        ((45376, 45377), 2005), ((1711324800, 1711324801), 1711324800000),
        ((1711324800000, 1711324801000), 1711324800), (("2024-03-25", "2024-03-26"), "5"),
    ],
)  # fmt: skip
def test_a_cell_in_another_unit_is_named_and_changes_no_other(cells, odd):
    with pytest.raises(HeddleError, match=rf"'{odd}' is not a date.*time_unit"):
        dates(column(*cells, odd), "v")
    found, invalid = dates(column(*cells, odd), "v", invalid_is_missing=True)
    assert (found[:2].tolist(), invalid) == (dates(column(*cells), "v")[0].tolist(), 1)


@pytest.mark.parametrize("known", ["20240325", "2024", "45376", "1711324800000", "2024-03-25"])
@pytest.mark.parametrize("placeholder", ["99991231", "0"])
def test_placeholders_in_newer_data_change_no_other_row(known, placeholder):
    (expected,), _ = dates(trained := column(known), "v")
    found, missing = dates(newer(trained, known, placeholder, placeholder), "v")
    assert found[0] == expected
    assert missing == 2 if np.isnan(found[1]) else found[1] in (0, at(9999, 12, 31))


def test_newer_data_keeps_the_unit_order_and_decimal_mark():
    dates(trained := column("20240325"), "v")
    with pytest.raises(HeddleError, match="'45376' is not a date in the column's unit, yyyymmdd"):
        dates(newer(trained, "45376"), "v")
    assert dates(newer(trained, "2024-03-25"), "v")[0] == [at(2024, 3, 25)]
    assert dates(newer(trained, "45376", time_unit="spreadsheet_days"), "v")[0] == [at(2024, 3, 25)]

    dates(trained := column("25/03/2024"), "v")
    assert dates(newer(trained, "01/02/2024"), "v")[0] == [at(2024, 2, 1)]
    with pytest.raises(HeddleError, match="'03/25/2024' is not a date in the column's order"):
        dates(newer(trained, "01/02/2024", "03/25/2024"), "v")

    numbers(trained := column("2,5"), "v")
    assert numbers(newer(trained, "1.234", "1,234"), "v")[0].tolist() == [1234, 1.234]
    numbers(trained := column("1.234"), "v")
    with pytest.raises(HeddleError, match=r"'2,5' is not a finite number with '\.'"):
        numbers(newer(trained, "1.234", "2,5"), "v")


def test_spreadsheet_days_with_a_decimal_comma():
    assert dates(column("45376,5", decimal=","), "v")[0] == [at(2024, 3, 25, 12)]


def test_a_declared_unit_spares_a_feature_that_plainly_has_another():
    assert dates(column(1994, time_unit="unix_ms"), "v")[0] == [at(1994, 1, 1)]
    assert dates(column(20240325, time_unit="unix_s"), "v")[0] == [20240325]


@pytest.mark.parametrize(
    "cells",
    [(1994, 2005, 0), (202401, 202403), (45376, 45377.5), (-3, 7), range(18_000_000, 18_000_160)],
)
def test_a_lone_column_of_small_numbers_stays_as_it_is(cells):
    clock = Clock()
    assert clock.read(column(*cells), "v").tolist() == list(cells) and not clock.is_calendar


def test_years_can_be_both_the_time_and_a_date_feature():
    table = column(1994)
    assert (Clock().read(table, "v"), dates(table, "v")[0]) == ([1994], [at(1994, 1, 1)])


@pytest.mark.parametrize(
    "cell", [20240325000000, 202403250000, 20240325, 1711324800000, "25.03.2024", "Mar 25, 2024"]
)
def test_calendar_spellings_share_one_clock(cell):
    clock = clock_of(column("2024-03-25"))
    assert clock.read(column(cell, file="b.csv"), "v") == [at(2024, 3, 25)] and not clock.warnings


@pytest.mark.parametrize(
    "pair",
    [
        ("2024-03-25", 202403), ("2024-03-25", "2024-03"), ("2024-03-25", "Mar 2024"),
        (45376, 2024), (45376, 2024.5), (45376, 202403), (2024, 202403), (20240325, 2024),
        ("2024-03-25", 45376), (1711324800, 18_000_000), ("2024-03-25", 7),
    ],
)  # fmt: skip
@pytest.mark.parametrize("step", [1, -1])
def test_columns_of_unknown_order_are_refused_by_name(pair, step):
    first, second = pair[::step]
    with pytest.raises(HeddleError, match=r"'v' of a.csv holds.*'v' of b.csv holds.*time_unit"):
        clock_of(column(first), column(second, file="b.csv"))


def test_declared_units_join_the_calendar():
    clock = clock_of(column(45376, time_unit="spreadsheet_days"))
    assert clock.read(column(202403, file="b.csv", time_unit="yyyymm"), "v") == [at(2024, 3, 1)]
    assert clock.describe()[1] == "The time 'v' of b.csv is read as dates as yyyymm."


@pytest.mark.parametrize(
    "pair", [((0, 0), (2001, 2020)), ((5, 9e7), (8e7, 2e8)), ((1, 9), (4, 80))]
)
def test_counters_of_one_scale_go_together(pair):
    clock = clock_of(*(column(*cells) for cells in pair))
    assert not clock.is_calendar and not clock.warnings


def test_dates_that_end_with_their_year_are_no_steps():
    with pytest.raises(HeddleError, match="date_format"):
        clock_of(column(25032024, 1042024))
    found = Clock().read(column(25032024, 1042024, date_format="%d%m%Y"), "v")
    assert found.tolist() == [at(2024, 3, 25), at(2024, 4, 1)]


@pytest.mark.parametrize(("cell", "message"), [("", "no valid time"), ("0", "'0' is not a date")])
def test_every_row_needs_a_time(cell, message):
    with pytest.raises(HeddleError, match=message):
        clock_of(column("20240325", cell))


def test_pairs_are_read_on_the_trained_clock():
    clock = restored(clock_of(column("01/01/2024", date_order="day_first")))
    state = json.dumps(clock.state)
    for cell in ("05/01/2024", "2024-01-05", "45296"):
        assert clock.read(column(cell), "v") == [at(2024, 1, 5)]
    assert json.dumps(clock.state) == state
    with pytest.raises(HeddleError, match="'7' is not a date"):
        clock.read(column("7"), "v")
    steps = restored(clock_of(column(1, 9)))
    assert steps.read(column(45296), "v") == [45296]
    for cell in ("2024-01-05", "1711324800"):
        with pytest.raises(HeddleError, match="time_unit"):
            steps.read(column(cell), "v")


def decimals(*numbers, kind=None):
    cells = pa.array(map(Decimal, numbers), kind or pa.decimal128(38, 10))
    return read_table(Source(Path(), "a.parquet", frame=pa.table({"v": cells})), None, [])


@pytest.mark.parametrize("scale", [0, 1, 2, 10])
def test_whole_decimal_ids_are_integers(scale):
    numbers = ["0", "1", "-20", "100", "12345678901234567890123"]
    table = decimals(*numbers, kind=pa.decimal128(38, scale))
    assert values.ids(table, "v").to_pylist() == numbers


def test_decimal_ids_join_integer_ids():
    users = pa.table({"id": pa.array(map(Decimal, "012"), pa.decimal128(38, 10))})
    visits = edge({"user": [2, 0], "shop": "s"}, "user", "shop")
    raw = read({"nodes": {"user": {"file": users, "id": "id"}}, "edges": {"visited": visits}})
    assert named_edges(raw) == [("0", "visited", "s"), ("2", "visited", "s")]


def test_decimal_ids_keep_their_places_beside_a_fraction_or_as_they_were_trained():
    assert values.ids(decimals("1", "1.5"), "v").to_pylist() == ["1.0000000000", "1.5000000000"]
    trained = replace(decimals("0", "1"), readings={"v": {"keeps_point": True}})
    assert values.ids(trained, "v").to_pylist() == ["0E-10", "1.0000000000"]


@pytest.mark.parametrize("known", ["25/03/2024", "1711324800000", "20240325", "86400000000000"])
@pytest.mark.parametrize("text", ["2024-02-01", "20240201", "1706745600", "1 Feb 2024"])
def test_moments_on_a_calendar(known, text):
    assert restored(clock_of(column(known))).moment(text) == at(2024, 2, 1)


def test_moments_follow_the_columns():
    assert clock_of(column("25/03/2024")).moment("01/02/2024") == at(2024, 2, 1)
    assert clock_of(column(1994)).moment("2000") == 2000
    assert clock_of(column(1994, time_unit="years")).moment("2000") == at(2000, 1, 1)
    with pytest.raises(HeddleError, match=r"^'2000-01-01' is not a number.*time_unit: years"):
        clock_of(column(1994)).moment("2000-01-01")
    for clock in (clock_of(column("2024-03-25")), clock_of(column("25/3/24"), column("3/25/24"))):
        for text in ("01/02/2024", "5", "soon", ""):
            with pytest.raises(HeddleError, match=f"^'{text}' is not a date"):
                clock.moment(text)


def test_durations():
    calendar, plain = clock_of(column("2024-03-25")), clock_of(column(7))
    lengths = [calendar.duration(text) for text in ("30s", "5 min", "12h", "1.5D", "2w")]
    assert lengths == [30, 300, DAY / 2, 1.5 * DAY, 14 * DAY] and plain.duration("2.5") == 2.5
    for clock, texts in ((calendar, ("30", "0d", "-1d", "1m", "")), (plain, ("30d", "0", "1e999"))):
        for text in texts:
            with pytest.raises(HeddleError, match="above zero"):
                clock.duration(text)


def test_times_are_shown_as_they_are_meant():
    times = np.array([at(2024, 3, 25) + 0.25, -np.inf])
    expected = [datetime(2024, 3, 25, 0, 0, 0, 250_000), None]
    assert clock_of(column("2024-03-25")).show(times).to_pylist() == expected
    assert clock_of(column(7)).show(np.array([7, np.inf])).to_pylist() == [7, None]


def test_whole_ids_lose_the_point_that_pandas_gave_them():
    found = values.ids(column("17850.0", "-3.0", "0.0", "007", "NA", "", "a.0"), "v")
    assert found.to_pylist() == ["17850", "-3", "0", "007", "NA", None, "a.0"]
    assert values.lists(column("[1.0, 2.0]", "[3]"), "v", None)[1].to_pylist() == ["1", "2", "3"]


@pytest.mark.parametrize("other", ["1", "1.1", "1.10", "1.0.2", "1.00", "01.0", "9" * 17 + ".0"])
def test_ids_that_differ_stay_as_written(other):
    assert values.ids(trained := column("1.0", other), "v").to_pylist() == ["1.0", other]
    assert values.ids(newer(trained, "1.0"), "v").to_pylist() == ["1.0"]


def test_the_columns_of_one_type_read_ids_alike():
    versions, ends = column("1.0", "1.1"), column("1.0;2.0")
    values.settle_ids([(ends, "v", ";"), (versions, "v", None)])
    assert values.lists(ends, "v", ";")[1].to_pylist() == ["1.0", "2.0"]
    whole, floats = column(1), column("1.0")
    values.settle_ids([(whole, "v", None), (floats, "v", None)])
    assert values.ids(floats, "v").to_pylist() == ["1"]


PIECES = [
    *map(str, (0, 1, 7, 12, 31, 2024, 45376, 20240325, 99991231, 1711324800)),
    "1e400", "nan", "inf", "Mar", "T", "Z", "PM", "+02:00",
    *"-/.,:%$()[]| \u00a0\u0663\0", "9" * 30, "",
]  # fmt: skip
TYPED = [
    [None, None], [True, False], [np.inf, np.nan], [-1e308, 1e308], [2**63 - 1, -(2**63)],
    [b"\xff"], [[1.0], []], [{"a": 1}], [datetime(1, 1, 1), datetime(9999, 12, 31)],
    [datetime.max.time()], [datetime.max - datetime(9000, 1, 1)], [],
]  # fmt: skip


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(2))
def test_any_column_gives_values_or_a_message(seed):
    rng, read = random.Random(seed), 0
    texts = [
        ["".join(rng.choices(PIECES, k=rng.choice((1, 1, 3, 5)))) for _ in "ab"] for _ in range(14)
    ]
    for cells in (*texts, *TYPED[seed::2]):
        keys = {
            "time_unit": rng.choice((None, rng.choice(TIME_UNITS))),
            "date_format": rng.choice((None, None, None, "%Y%m", "%Q")),
            "decimal": rng.choice((None, ",")),
        }
        table, clock = column(*cells, **keys), Clock()
        for parse in (
            lambda table, name: numbers(table, name, True)[0],
            lambda table, name: dates(table, name, True)[0],
            lambda table, name, clock=clock: clock.show(clock.read(table, name)),
            values.ids,
        ):
            try:
                assert len(parse(table, "v")) == len(cells)
                read += 1
            except HeddleError:
                pass
        json.dumps([table.readings, clock.state], allow_nan=False)
    assert read > 30
