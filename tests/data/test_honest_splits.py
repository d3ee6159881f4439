"""No outcome of a held-out node is also one of training."""

import numpy as np
import pandas as pd
import pytest

from heddle.data.dataset import TEST, TRAIN
from heddle.ingest.cells.months import Months
from heddle.questions.splits import share_outcomes
from heddle.runtime.errors import HeddleError
from tests.specs import edge, node, read, read_again

FOLDS = np.array(["train"] * 8 + ["valid", "test"])


def labelled(rows, **keys):
    predict = {"node": "user", "file": pd.DataFrame(rows), "id": "user", "column": "y"}
    bought = {"user": range(50), "item": np.arange(50) % 3, "at": 0}
    timed = {"time": "at"} if "time" in keys else {}
    return {"edges": {"bought": edge(bought, "user", "item", **timed)}, "predict": predict | keys}


def daily(**columns):
    draw = np.random.default_rng(0)
    rows = {"user": np.arange(2000) % 50, "at": 1 + np.arange(2000) // 50}
    return rows | {"y": draw.integers(2, size=2000), "fold": draw.choice(FOLDS, 2000)} | columns


def parcels(**keys):
    rows = {"id": range(100), "at": range(100), "y": [0, 1] * 50, "fold": np.tile(FOLDS, 10)}
    on = edge({"parcel": range(100), "van": 0}, "parcel", "van", time={"from": "parcel"})
    predict = {"node": "parcel", "column": "y"} | keys
    return {"nodes": {"parcel": node(rows, time="at")}, "edges": {"on": on}, "predict": predict}


def test_timed_labels_need_a_horizon_which_may_be_zero():
    with pytest.raises(HeddleError, match=r"predict.horizon: .*`horizon: 30`.*`horizon: 0`"):
        read(labelled(daily(), time="at"))
    for zero in (0, "0d", "0.0"):
        model = read(labelled(daily(), time="at", horizon=zero))
        assert model.target.horizon is None and (model.target.split > 0).all()
    read_again(labelled(daily(), time="at"), model)


@pytest.mark.parametrize("horizon", [0, 5])
def test_a_given_split_that_mixes_times_is_refused(horizon):
    spec = labelled(daily(), time="at", horizon=horizon, split="fold")
    with pytest.raises(HeddleError, match=r"training rows are known only after.*by: time"):
        read(spec)
    assert (read(spec, readings={"loose_split": True}).target.split > 0).all()


def test_a_few_late_rows_of_a_given_split_are_left_out():
    fold = FOLDS.repeat(200)
    fold[-3:] = "train"
    target = read(labelled(daily(fold=fold), time="at", horizon=0, split="fold")).target
    assert (target.split == 0).nonzero().flatten().tolist() == [1997, 1998, 1999]


def test_nodes_with_a_time_are_split_by_it_unless_told_otherwise():
    assert (read(parcels()).target.split[-10:] == TEST).all()
    assert read(parcels(split="random")).target.split_at_random
    assert read(parcels(), readings={"loose_split": True}).target.split_at_random
    with pytest.raises(HeddleError, match="training rows are known only after"):
        read(parcels(split="fold"))


@pytest.mark.parametrize(
    "keys", [{"split": "fold"}, {"split": "random", "time": "at", "horizon": 3}], ids=str
)
def test_training_shares_no_id_and_window_with_held_out_rows(keys):
    rows = pd.DataFrame(daily()).head(2000 if "time" in keys else 150)
    split = read(labelled(rows, **keys)).target.split.numpy()
    pairs = rows[split == TRAIN].merge(rows[split > TRAIN], on="user")
    assert (split == TRAIN).sum() > 30
    assert (pairs.at_x - pairs.at_y).abs().min() == 3 if "time" in keys else pairs.empty


@pytest.mark.parametrize("horizon", [None, 1, 4])
def test_shared_outcomes_against_all_pairs(horizon):
    keys, time, others, moments = np.random.default_rng(0).integers(30, size=(4, 200))
    near = np.abs(time[:, None] - moments) < (horizon or 0.5)
    found = share_outcomes(keys, time * 1.0, others, moments * 1.0, horizon)
    assert (found == (near & (keys[:, None] == others)).any(1)).all()


def test_calendar_months_that_only_touch_share_no_outcome():
    january, february, march = 86_400.0 * np.array([[0], [31], [59]])
    key, month = np.zeros(1), Months(1)
    assert not share_outcomes(key, february, key.repeat(2), np.r_[january, march], month)
    assert share_outcomes(key, february, key, march - 86_400, month)


@pytest.mark.parametrize("horizon", [0, 12])
def test_validation_and_test_may_not_share_a_period(horizon):
    fold = np.r_[["train"] * 1600, ["valid", "test"] * 200]
    spec = labelled(daily(fold=fold), time="at", horizon=horizon, split="fold")
    with pytest.raises(HeddleError, match=r"validation rows are known only after.*by: time"):
        read(spec)
    assert "too good" in read(spec, readings={"loose_split": True}).warnings[0]
