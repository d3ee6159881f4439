import numpy as np
import pyarrow as pa
import pytest

from heddle.data.dataset import TEST, TRAIN, VALID
from heddle.data.hashing import id_keys
from heddle.questions.splits import random_split


def keys_of(count):
    return id_keys(pa.array(np.arange(count)))


def test_id_keys_equal_a_plain_reference_wherever_the_id_stands():
    def mix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    ids = ["", "ab", "ba", "Café", "7"]
    expected = [mix(sum(mix(i << 8 | b) for i, b in enumerate(x.encode()))) for x in ids]
    assert id_keys(pa.array(ids)).tolist() == expected
    assert id_keys(pa.array(["x"] * 20_000 + ids)[3:])[-5:].tolist() == expected
    assert keys_of(8)[7] == expected[-1]
    assert len(np.unique(keys_of(100_000))) == 100_000


def test_a_split_by_keys_follows_ids_and_not_rows():
    strata, keys = np.arange(3001) % 3, keys_of(3001)
    split = random_split(strata[:-1], 0, keys[:-1])
    assert np.bincount(split[strata[:-1] == 1]).tolist() == [0, 800, 100, 100]
    order = np.random.default_rng(0).permutation(3000)
    assert (random_split(strata[order], 0, keys[order]) == split[order]).all()
    assert (random_split(strata, 0, keys)[:-1] != split).sum() <= 2
    assert (random_split(strata, 1, keys)[:-1] != split).mean() > 0.25


def test_small_strata_keep_the_totals_and_a_training_row():
    strata = np.arange(6000) // 2
    split = random_split(strata, 0, keys_of(6000))
    assert np.bincount(split)[[VALID, TEST]] == pytest.approx([600, 600], abs=60)
    assert len(np.unique(strata[split == TRAIN])) == 3000
    for seed in range(30):
        assert set(random_split(np.arange(8) % 3, seed, keys_of(8))) == {TRAIN, VALID, TEST}
    assert random_split(np.array([-1, -1]), 0, keys_of(2)).tolist() == [0, 0]
