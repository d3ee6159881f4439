"""Boosted trees: our kernel against LightGBM's own prediction."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from heddle.models import trees as module
from heddle.models.trees import Rows, Trees, fit_trees
from heddle.runtime.errors import HeddleError


def table(count, seed=0):
    random = np.random.default_rng(seed)
    matrix = random.normal(size=(count, 6)).astype(np.float32)
    signal = matrix[:, 0] * matrix[:, 1] + matrix[:, 2] + random.normal(size=count) / 2
    matrix[:, 1:3][random.random((count, 2)) < 0.2] = np.nan
    return matrix, signal


@pytest.mark.parametrize(
    ("objective", "label", "extra"),
    [
        ("binary", lambda y: y > 0, {}),
        ("l1", lambda y: y, {}),
        ("poisson", np.exp, {"num_leaves": 63}),
        ("multiclass", lambda y: np.digitize(y, [-1, 1]), {"num_class": 3}),
        ("l2", lambda y: 0 * y + 3, {}),
    ],
)
def test_the_kernel_gives_the_raw_scores_of_lightgbm(objective, label, extra):
    import lightgbm

    (matrix, signal), (asked, _) = table(600), table(333, seed=1)
    asked[::7, 0], asked[1::7, 2], asked[2::7, 1] = np.nan, np.inf, -np.inf
    trees = fit_trees(objective, Rows(matrix, label(signal)), rounds=20, **extra)
    booster = lightgbm.Booster(model_str=trees.text)
    expected = booster.predict(asked, raw_score=True).reshape(len(asked), -1)
    np.testing.assert_allclose(Trees(trees.text)(asked), expected, atol=1e-12)
    np.testing.assert_allclose(trees.gains, booster.feature_importance("gain"), rtol=1e-4)
    assert trees(asked[:0]).shape == (0, expected.shape[1])


def test_validation_ends_the_boosting_and_threads_change_nothing():
    train, valid = Rows(*table(2000)), Rows(*table(300, seed=1))
    one, two = (fit_trees("l2", train, valid, 2000, num_threads=count) for count in (1, 2))
    assert 10 < one.rounds < 1000
    assert np.array_equal(one(valid.matrix), two(valid.matrix))


@pytest.mark.slow
def test_on_macos_a_helper_process_fits_the_same_trees(monkeypatch):
    here = fit_trees("l2", Rows(*table(200)), rounds=5)
    monkeypatch.setattr(module, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    assert fit_trees("l2", Rows(*table(200)), rounds=5) == here


def test_damaged_trees_and_other_columns_are_refused():
    matrix, signal = table(200)
    trees = fit_trees("l2", Rows(matrix, signal), rounds=2)
    with pytest.raises(HeddleError, match="read 6 columns"):
        trees(matrix[:, :5])
    for key in ("left_child=", "split_feature="):
        with pytest.raises(HeddleError, match="damaged"):
            Trees(trees.text.replace(key, f"{key}999"))(matrix)
