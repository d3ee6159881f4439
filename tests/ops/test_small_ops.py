import pytest
import torch

from heddle.ops import deduplicate, padded_indices, reference
from heddle.ops.dropout import dropout
from heddle.ops.keys import stream_key
from tests.helpers import assert_same_with_gradients


@pytest.mark.parametrize("count", [0, 1, 700])
@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, 1, torch.int32),
        (0, 300, torch.int32),
        (0, 2**31 - 1, torch.int32),
        (0, 2**45, torch.int64),
        (2**62, 2**62 + 50, torch.int64),
        (-20, 20, torch.int64),
    ],
)
def test_deduplicate_matches_unique(count, low, high, dtype):
    ids = torch.randint(low, high, (count,), dtype=dtype)
    result = deduplicate(ids)
    assert result.unique_nids.tolist() == sorted(set(ids.tolist()))
    assert torch.equal(result.unique_nids[result.inverse], ids)
    assert torch.equal(result.global_to_local(ids), result.inverse)


@pytest.mark.parametrize("absent", [0, 6, 99, 2**32 + 5])
def test_global_to_local_raises_for_an_absent_id(absent):
    result = deduplicate(torch.tensor([9, 5, 9], dtype=torch.int32))
    with pytest.raises(KeyError, match=f"id {absent} "):
        result.global_to_local(torch.tensor([5, absent]))


def test_padded_indices():
    assert padded_indices(torch.tensor([0, 5, 8, 12])).tolist() == [
        [0, 1, 2, 3, 4],
        [-1, -1, 5, 6, 7],
        [-1, 8, 9, 10, 11],
    ]
    assert padded_indices(torch.tensor([0, 0, 2, 2])).tolist() == [[-1, -1], [0, 1], [-1, -1]]
    assert padded_indices(torch.tensor([0])).shape == (0, 0)
    with pytest.raises(ValueError, match="not decrease"):
        padded_indices(torch.tensor([0, 3, 2]))


@pytest.mark.parametrize("relu", [False, True])
def test_dropout_matches_its_reference(relu):
    key = stream_key("test")
    assert_same_with_gradients(
        lambda x: dropout(x, 0.3, key, relu=relu),
        lambda x: reference.mask(x.relu() if relu else x, None, 0.3, key),
        [torch.randn(700, 67)],
    )


def test_dropout_drops_independently_at_its_rate():
    first, second = (dropout(torch.ones(1000, 200), 0.25, stream_key(k)) == 0 for k in (1, 2))
    assert first.float().mean() == pytest.approx(0.25, abs=0.005)
    for other in (second, first.roll(1, 0), first.roll(1, 1)):
        assert (first & other).float().mean() == pytest.approx(0.25**2, abs=0.003)
