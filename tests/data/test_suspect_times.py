"""Forecasts on times that can be read, but would mislead."""

import numpy as np
import pandas as pd
import pytest

import heddle
from heddle.ingest.init.proposal import write_proposal
from heddle.runtime.errors import HeddleError
from tests.specs import edge, node, read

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
