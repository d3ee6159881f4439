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


def order_nodes(features=None, **columns):
    orders = tables()[1].assign(order=range(1500), **columns)
    return {
        "nodes": {"order": node(orders, id="order", time="day", features=features or {})},
        "edges": {"placed": edge(orders, "order", "user", time={"from": "order"})},
        "predict": {"node": "order", "column": "fraud"},
    }


def test_text_that_only_one_class_has_gives_the_label_away():
    spec = order_nodes(
        {"reason": "text", "flags": "tags", "note": "text"},
        reason=lambda f: f.order.map("case {}".format).where(f.fraud),
        flags=lambda f: [["checked"] * fraud for fraud in f.fraud],
        note=lambda f: f.paid.map("paid {}".format),
    )
    assert refused(spec) == {"reason", "flags"}


def test_so_does_a_key_that_only_one_class_has():
    spec = order_nodes(clerk=lambda f: f.paid.map("c{}".format).where(f.fraud))
    orders = spec["nodes"]["order"]["file"]
    spec["edges"]["checked"] = edge(orders, "order", "clerk") | {"file": orders}
    with pytest.raises(HeddleError, match=r"edges.checked, column clerk: .*`static: true`"):
        read(spec)
    spec["edges"]["checked"]["static"] = True
    read(spec)


def test_a_total_over_two_joins_is_found():
    spec, draw = order_nodes(), np.random.default_rng(1)
    orders = spec["nodes"]["order"]["file"]
    spec["edges"]["placed"]["file"] = orders
    lines = pd.DataFrame({"order": draw.integers(1500, size=3000), "item": np.arange(3000) % 9})
    lines["price"] = draw.lognormal(3, 1, 3000).round(2)
    value = lines.price.groupby(orders.user[lines.order].to_numpy()).sum()
    users = tables()[0].assign(value=value).fillna(0)
    spec["nodes"]["user"] = node(users, features={"value": "numeric", "age": "numeric"})
    keys = {"time": {"from": "order"}, "features": {"price": "numeric"}}
    spec["edges"]["line"] = edge(lines, "order", "item", **keys)
    spec["predict"] = FORECAST | {"forecast": {"of": "placed", "aggregate": "any"}}
    assert refused(spec) == {"value"}


@pytest.mark.parametrize(
    ("keys", "cells", "problem", "meant"),
    [
        ({"where": {"country": {"not": "UK"}}}, {}, "never 'UK', but it is 'uk'", {"where": {}}),
        ({}, {"user": lambda f: f.user.astype(str).mask(f.index % 9 == 0, "NULL")},
         "meet at a user named 'NULL'", {"literal_ids": True}),
    ],
)  # fmt: skip
def test_a_warning_that_means_wrong_labels_stops_only_a_new_run(keys, cells, problem, meant):
    bought = edge(tables()[1].assign(**cells), "user", "item", time="day", **keys)
    spec = {"edges": {"bought": bought}, "predict": FORECAST}
    with pytest.raises(HeddleError, match=problem):
        read(spec)
    assert problem in " ".join(read(spec, accepts_suspect=True).warnings)
    read_again(spec, read(spec | {"edges": {"bought": bought | meant}}))


def test_times_that_count_different_things_are_refused_in_a_question_with_times():
    rows = {"user": np.arange(300) % 20, "item": 0, "at": np.arange(1, 301)}
    edges = {"bought": edge(rows | {"at": rows["at"] * 1000}, "user", "item", time="at")}
    edges["viewed"] = edge(rows, "user", "item", time="at")
    assert "lie far apart" in read({"edges": edges}).warnings[0]
    with pytest.raises(HeddleError, match=r"lie far apart.*time_unit"):
        read({"edges": edges, "predict": {"edge": "bought"}})


def test_a_link_forecast_is_not_tested_on_a_part_of_its_window():
    predict = {"edge": "bought", "horizon": "30d"}
    with pytest.raises(HeddleError, match="Move `test` to 2024-07-28"):
        read(shop(predict=predict | {"split": {"by": "time", "test": "2024-08-20"}}))
    assert read(shop(predict=predict | {"split": {"by": "time", "test": "2024-07-30"}})).warnings
