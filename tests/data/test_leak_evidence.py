"""The evidence of leaks finds columns that were written later, and passes honest ones."""

import numpy as np
import pytest

from heddle.ingest.tables.leaks import LinkedRows, giveaways, share_of_late_dates, summaries

DAY = 86_400.0


def test_dates_are_late_only_if_often_and_read():
    since = np.arange(200) * DAY
    assert share_of_late_dates(since + 3 * DAY, since) == 1
    assert not share_of_late_dates(since + 3600, since)
    assert not share_of_late_dates(since + DAY * (np.arange(200) < 6), since)
    assert not share_of_late_dates(since + 3 * DAY, since, asked=np.array([300 * DAY]))


@pytest.mark.parametrize("share", [0.01, 0.4])
def test_columns_and_pairs_that_give_a_class_away(share):
    random = np.random.default_rng(0)
    label = (random.random(8000) < share).astype(int)
    noise, promised = random.normal(size=(2, 8000))
    columns = {
        "fee": label * random.integers(10, 25, 8000).astype(float),
        "closed": np.where(label, noise, np.nan),
        "reason": label * random.integers(1, 4, 8000),
        "useful": label + random.normal(size=8000) / 2,
        "promised": 100 * promised,
        "delivered": 100 * promised + (label - 0.5) * random.random(8000),
    }
    found = giveaways(columns, label)
    assert found == [("fee",), ("closed",), ("reason",), ("promised", "delivered")]


def test_an_amount_is_given_away_by_its_factors_but_not_by_its_day():
    price, quantity = np.random.default_rng(0).lognormal(size=(2, 2000))
    columns = {"price": price, "quantity": quantity, "tax": np.round(price * quantity / 5, 2)}
    assert giveaways(columns, price * quantity) == [("tax",), ("price", "quantity")]
    day = np.arange(2000) // 40
    assert not giveaways({"day": day, "date": day * DAY}, price[day])
    assert not giveaways({"few": price[:30]}, price[:30])
    assert not giveaways({"none": price[:0]}, price[:0])


@pytest.mark.parametrize("busy", [1, 4, 30, 100])
def test_summaries_of_later_rows_are_told_from_honest_causes(busy):
    random, count = np.random.default_rng(busy), 1000
    tier, size = random.integers(2, size=count), random.lognormal(size=count, sigma=0.5)
    price = random.integers(1, 99, count).astype(float)
    for rate in (1 + tier, size):
        owner = np.repeat(np.arange(count), random.poisson(busy * rate))
        time, amount = random.integers(300, size=len(owner)) * DAY, random.random(len(owner)) * 50
        kind, last = random.integers(3, size=len(owner)), np.full(count, -DAY)
        np.maximum.at(last, owner, time)
        late = {
            "orders": np.bincount(owner, minlength=count).astype(float),
            "cents": np.bincount(owner, amount, count) * 100,
            "returns": np.bincount(owner, kind == 2, count),
            "recent": np.bincount(owner, time > 269 * DAY, count),
            "recency": 400 - last / DAY,
            "segment": (last > np.median(last)).astype(int),
        }
        honest = {"tier": tier, "size": size, "price": price, "one": np.ones(count)}
        rows = LinkedRows(owner, time, {"amount": amount, "kind": kind, "paid": price[owner]})
        assert summaries(late | honest, np.zeros(count), rows).keys() == late.keys()
        assert not summaries(late, np.full(count, 300 * DAY), rows)
