"""Training stops on a column that was written later than its examples, unless it is declared."""

import re

import numpy as np
import pandas as pd
import pytest

from heddle.runtime.errors import HeddleError
from tests.specs import edge, node, read, read_again

START = pd.Timestamp("2024-01-01")
FORECAST = {"node": "user", "forecast": {"of": "bought", "aggregate": "any"}, "horizon": "30d"}


def days(numbers):
    return START + pd.to_timedelta(np.asarray(numbers), "D")


def tables():
    draw = np.random.default_rng(0)
    ends = {
        "user": np.r_[:300, draw.integers(300, size=1200)],
        "item": draw.integers(20, size=1500),
    }
    day = np.r_[[0] * 300, draw.integers(240, size=1200)]
    orders = pd.DataFrame(ends | {"day": days(day), "paid": draw.integers(1, 99, 1500)})
    by_user = orders.groupby("user")
    users = pd.DataFrame({"id": range(300), "age": draw.integers(18, 80, 300)})
    users = users.assign(
        born=days(-365 * users.age),
        country=draw.choice(["uk", "fr"], 300),
        last_seen=by_user.day.max(),
        orders=by_user.size(),
        spent=by_user.paid.sum(),
        segment=np.where(by_user.day.max() > days([200])[0], "hot", "cold"),
    )
    fraud = draw.random(1500) < 0.3
    return users, orders.assign(
        country=users.country[orders.user].to_numpy(),
        lifetime=users.spent[orders.user].to_numpy(),
        delivered=days(day + 9),
        fraud=fraud,
        fee=fraud * draw.integers(10, 25, 1500),
    )


def shop(of_users=None, of_orders=None, predict=FORECAST):
    users, orders = tables()
    of_users = {"age": "numeric", "born": "date", "country": "category"} | (of_users or {})
    of_orders = {"paid": "numeric", "country": "category"} | (of_orders or {})
    return {
        "nodes": {"user": node(users, features=of_users)},
        "edges": {"bought": edge(orders, "user", "item", time="day", features=of_orders)},
        "predict": predict,
    }


def refused(spec):
    with pytest.raises(HeddleError, match="known: at_once") as error:
        read(spec)
    return set(re.findall(r"\.features\.(\w+):", str(error.value)))


def vouched(features):
    return {name: {"type": kind, "known": "at_once"} for name, kind in features.items()}


@pytest.mark.parametrize("predict", [FORECAST, {"edge": "bought"}])
def test_late_columns_are_all_named_and_a_declaration_settles_each(predict):
    of_users = {"last_seen": "date", "orders": "numeric", "spent": "numeric", "segment": "category"}
    of_orders = {"delivered": "date", "lifetime": "numeric"}
    assert refused(shop(of_users, of_orders, predict)) == {*of_users, *of_orders}
    model = read(shop(vouched(of_users), vouched(of_orders), predict))
    read_again(shop(of_users, of_orders, predict), model)  # A trained model is not audited.


def test_an_event_s_own_column_may_not_give_its_label_away():
    question = {"edge": "bought", "column": "fraud"}
    assert refused(shop(None, {"fee": "numeric", "fraud": "numeric"}, question)) == {"fee"}
    read(shop(None, vouched({"fee": "numeric"}), question))


def test_a_timed_node_s_own_column_may_not_either_but_one_without_a_time_may():
    orders = tables()[1].assign(id=range(1500))
    spec = {
        "nodes": {"order": node(orders, features={"fee": "numeric", "paid": "numeric"})},
        "edges": {"placed": edge(orders.assign(order=orders.id), "order", "user")},
        "predict": {"node": "order", "column": "fraud"},
    }
    read(spec)
    spec["nodes"]["order"]["time"], spec["edges"]["placed"]["time"] = "day", {"from": "order"}
    assert refused(spec) == {"fee"}
