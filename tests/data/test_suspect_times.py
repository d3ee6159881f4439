"""Forecasts on times that can be read, but would mislead."""

import numpy as np
import pandas as pd
import pytest

import heddle
from heddle.ingest.init.proposal import write_proposal
from heddle.runtime.errors import HeddleError
from tests.specs import edge, examples, node, read, read_again
from tests.tables import train

COUNT = {"node": "user", "forecast": {"of": "bought", "aggregate": "count"}, "horizon": "30d"}
DAYS = pd.date_range("2024-01-01", "2024-12-31")


def sales(days=DAYS):
    draw = np.random.default_rng(0)
    ends = {key: draw.integers(12, size=len(days)) for key in ("user", "item")}
    return pd.DataFrame(ends | {"day": pd.DatetimeIndex(days).strftime("%Y-%m-%d")})


def shop(rows, predict=COUNT, **keys):
    bought = edge(rows, "user", "item", **{"time": "day"} | keys)
    return {"edges": {"bought": bought}, "predict": predict}


@pytest.mark.parametrize("aggregate", ["count", "any", "none"])
@pytest.mark.parametrize("time", [None, {"from": "user"}])
def test_a_forecast_of_rows_that_have_only_their_node_s_time_is_refused(aggregate, time):
    question = COUNT | {"forecast": {"of": "bought", "aggregate": aggregate}}
    users = node({"id": range(12), "joined": DAYS[::31]}, time="joined")
    with pytest.raises(HeddleError, match=r"own date as `time` under edges\.bought"):
        read(shop(sales(), question, time=time) | {"nodes": {"user": users}})


def test_a_forecast_whose_amounts_are_all_zero_is_refused():
    question = COUNT | {"forecast": {"of": "bought", "aggregate": "sum", "column": "paid"}}
    with pytest.raises(HeddleError, match="every label is 0"):
        read(shop(sales().assign(paid=0), question))


def test_init_is_unsure_of_a_spreadsheet_s_day_numbers(tmp_path):
    rows = sales().set_axis(["user_id", "item_id", "date"], axis=1)
    days = 45_292 + np.arange(len(rows)) // 2
    rows.assign(date=days, price=days).to_csv(tmp_path / "orders.csv", index=False)
    text = write_proposal(tmp_path, tmp_path / "graph.yaml").read_text()
    assert "column 'date': may hold a spreadsheet's dates" in text
    assert text.count("spreadsheet_days") == 1


@pytest.mark.parametrize("predict", [COUNT, {"edge": "bought", "horizon": "30d", "repeats": True}])
@pytest.mark.parametrize("late", [["2042-03-10"], ["2026-11-05", "2026-11-06", "2204-01-01"]])
def test_stray_dates_are_refused_in_training_and_in_newer_data(predict, late):
    spec = shop(sales([*DAYS, *late]), predict)
    message = f"row 36., column 'day': '{late[0]}' is long .* 2024-12-31 \\({len(late)} such"
    with pytest.raises(HeddleError, match=message):
        read(spec)
    with pytest.raises(HeddleError, match=message):
        read_again(spec, read(shop(sales(), predict)), with_labels=False)


@pytest.mark.parametrize("predict", [COUNT, {"edge": "bought"}])
@pytest.mark.parametrize(
    ("stray", "side"), [("2025-06-03", "after"), ("1970-01-01", "before"), ("2014-03-10", "before")]
)
@pytest.mark.parametrize("as_steps", [False, True])
def test_near_and_early_strays_are_refused_in_any_timed_question(predict, stray, side, as_steps):
    rows = sales([*DAYS, stray])
    if as_steps:
        rows["day"] = (pd.to_datetime(rows.day) - DAYS[0]).dt.days
        predict = predict | ({"horizon": 30} if "horizon" in predict else {})
    with pytest.raises(HeddleError, match=f"row 36., column 'day': .* is long {side}"):
        read(shop(rows, predict))
    bound = {"below": rows.day[366] + (1 if as_steps else " 12:00")}
    bound = bound if side == "after" else {"above": -99_999 if as_steps else "1900-01-01"}
    read(shop(rows, predict, where={"day": bound}))


@pytest.mark.parametrize("placeholder", ["1970-01-01", "9999-12-31"])
def test_a_placeholder_is_refused_though_many_rows_have_it(placeholder):
    with pytest.raises(HeddleError, match=rf"'{placeholder}' is long .*\(80 such rows"):
        read(shop(sales([*DAYS, *[placeholder] * 80])))


def test_a_stray_label_is_refused_but_a_node_may_have_always_existed():
    labels = sales([*DAYS, "2042-03-10"]).assign(y=np.arange(367) % 2)
    predict = {"node": "user", "file": labels, "id": "user", "time": "day", "column": "y"}
    with pytest.raises(HeddleError, match=r"'2042-03-10' is long after .* or remove it"):
        read(shop(sales(), predict | {"horizon": 0}))
    items = node({"id": range(12), "made": ["2023-12-31"] * 11 + ["1900-01-01"]}, time="made")
    read(shop(sales()) | {"nodes": {"item": items}})


def test_a_node_s_stray_date_is_refused():
    items = node({"id": range(12), "made": ["2023-12-01"] * 11 + ["9999-12-31"]}, time="made")
    with pytest.raises(HeddleError, match=r"'9999-12-31' is long after .* under nodes\.item"):
        read(shop(sales()) | {"nodes": {"item": items}})


def test_a_stray_date_can_be_left_out_or_confirmed():
    rows = sales([*DAYS, "2042-03-10"])
    clean = examples(read(shop(rows[:-1])))
    assert examples(read(shop(rows, where={"day": {"not": ["2042-03-10"]}}))) == clean
    assert len(examples(read(shop(rows, where={"day": {"below": "2100-01-01"}})))) > len(clean)


@pytest.mark.parametrize(
    "days",
    [
        [*DAYS[:300], *pd.date_range("2025-08-01", periods=5)],
        [
            *(f"{year}-06-{day}" for year in range(2002, 2022, 4) for day in range(10, 30)),
            "2022-06-10",
        ],
        ["1990-01-01", "2005-01-01", "2015-01-01", *DAYS],
        [*DAYS, *pd.date_range("2030-01-01", periods=60)],
    ],
    ids=["a new season", "every four years", "a sparse start", "a long pause"],
)
def test_pauses_of_ordinary_data_are_no_strays(days):
    assert len(examples(read(shop(sales(days))))) > 0


@pytest.mark.slow
def test_a_run_that_began_with_a_stray_date_resumes(tmp_path, monkeypatch):
    graph = heddle.load_graph(shop(sales([*DAYS, "2027-03-10"])))
    with monkeypatch.context() as patch:
        patch.setattr("heddle.dataset.raw_graph.refuse_stray_times", lambda joined: None)
        steps = train(graph, tmp_path / "old", 1).summary["steps"]
    assert train(graph, tmp_path / "old", 2, resume=True).summary["steps"] == 2 * steps
    with pytest.raises(HeddleError, match="is long after"):
        train(graph, tmp_path / "new", 1, resume=True)
