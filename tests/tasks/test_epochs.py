"""Epochs that are samples of the training rows."""

import math

import numpy as np
import pytest
import torch

from heddle.tasks.epochs import Epoch, recency

ROWS = torch.arange(100, 1100)


def drawn(epoch: Epoch, steps: int) -> torch.Tensor:
    return torch.cat([epoch.rows(torch.arange(epoch.size), step) for step in range(steps)])


@pytest.mark.parametrize("size", [None, 1000, 5000])
def test_few_rows_are_all_taken_in_their_order(size):
    assert torch.equal(drawn(Epoch.of(ROWS, size, None, None, seed=0), 1), ROWS)


def test_every_training_row_gets_its_turn_and_no_other():
    assert torch.equal(drawn(Epoch.of(ROWS, 100, None, None, seed=0), 200).unique(), ROWS)


@pytest.mark.parametrize("rare_class", [0, 1])
def test_the_oversampling_is_the_change_in_the_odds(rare_class):
    classes = ((torch.arange(1100) % 20 == 0) == bool(rare_class)).long()
    epoch = Epoch.of(ROWS, 120, classes, None, seed=0)
    rows = drawn(epoch, 300)
    assert torch.equal(rows.unique(), ROWS)
    assert (classes[rows] == rare_class).float().mean() == pytest.approx(1 / 3)
    before, after = (classes[some].float().mean().logit() for some in (ROWS, rows))
    assert math.isclose(after - before, epoch.oversampling, abs_tol=1e-4)


def test_later_rows_count_for_more_only_where_there_are_rows_to_spare():
    time, one_in_100 = np.arange(1000.0) // 10, (np.arange(1000) % 100 == 0).astype(int)
    for classes, enough in ((None, None), (None, 1000), (one_in_100, 100)):
        assert (recency(time, classes, enough) == 1).all()
    assert recency(time, None, 500)[[0, 9, -1]] == pytest.approx([0.5, 0.5, 1], abs=0.01)
    assert recency(time, None, 1).min() > 1 / 32


def test_an_epoch_draws_by_recency_and_keeps_the_odds_of_any_period():
    classes, time = (torch.arange(1100) % 10 == 0).long(), torch.arange(1100.0) // 600
    epoch = Epoch.of(ROWS, 100, classes, time, seed=0)
    rows = drawn(epoch, 2000)
    assert (time[rows] == 1).sum() / (time[rows] == 0).sum() == pytest.approx(2**2.5, rel=0.03)
    for period in (0, 1):
        odds = classes[rows[time[rows] == period]].float().mean().logit()
        assert odds - epoch.oversampling == pytest.approx(math.log(1 / 9), abs=0.05)
