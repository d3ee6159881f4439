"""Epochs that are samples of the training rows."""

import math

import pytest
import torch

from heddle.tasks.epochs import Epoch

ROWS = torch.arange(100, 1100)


def drawn(epoch: Epoch, steps: int) -> torch.Tensor:
    return torch.cat([epoch.rows(torch.arange(epoch.size), step) for step in range(steps)])


@pytest.mark.parametrize("size", [None, 1000, 5000])
def test_few_rows_are_all_taken_in_their_order(size):
    assert torch.equal(drawn(Epoch.of(ROWS, size, None, seed=0), 1), ROWS)


def test_every_training_row_gets_its_turn_and_no_other():
    assert torch.equal(drawn(Epoch.of(ROWS, 100, None, seed=0), 200).unique(), ROWS)


@pytest.mark.parametrize("rare_class", [0, 1])
def test_the_oversampling_is_the_change_in_the_odds(rare_class):
    classes = ((torch.arange(1100) % 20 == 0) == bool(rare_class)).long()
    epoch = Epoch.of(ROWS, 120, classes, seed=0)
    rows = drawn(epoch, 300)
    assert torch.equal(rows.unique(), ROWS)
    assert (classes[rows] == rare_class).float().mean() == pytest.approx(1 / 3)
    before, after = (classes[some].float().mean().logit() for some in (ROWS, rows))
    assert math.isclose(after - before, epoch.oversampling, abs_tol=1e-4)
