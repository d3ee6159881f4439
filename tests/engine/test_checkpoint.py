"""A damaged checkpoint gives what was saved, or is called damaged."""

import random
import zipfile

import pytest
import torch

from heddle.engine.checkpoint import read_tensors, write_tensors
from heddle.runtime.errors import HeddleError

CONTENTS = {
    "meta": '{"name": "Café"}',
    "weights": {"a": torch.arange(6.0).view(2, 3).T, "b": torch.arange(6.0) + 9},
}


def assert_holds_the_contents(stored):
    assert stored["meta"] == CONTENTS["meta"]
    torch.testing.assert_close(stored["weights"], CONTENTS["weights"], rtol=0, atol=0)


@pytest.mark.parametrize("version", [1, 2])
def test_no_flipped_bit_gives_other_contents_or_a_raw_error(tmp_path, version):
    path = tmp_path / "best.pt"
    if version == 1:
        with path.open("wb") as file:
            torch.save({"format_version": 1, **CONTENTS}, file)
    else:
        write_tensors(path, CONTENTS)
    assert_holds_the_contents(read_tensors(path))
    sound, refused = path.read_bytes(), 0
    with zipfile.ZipFile(path) as archive:
        directory = archive.start_dir
    entry = sound.index(b"archive/data/0", directory) - 46
    bits = [*range(8 * entry, 8 * (entry + 60)), *range(8 * (len(sound) - 98), 8 * len(sound))]
    for bit in bits + random.Random(0).sample(range(8 * len(sound)), 300):
        damaged = bytearray(sound)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            assert_holds_the_contents(read_tensors(path))
        except HeddleError as error:
            assert "damaged" in str(error)
            refused += 1
    assert refused > 500


@pytest.mark.parametrize(
    "change",
    [
        lambda stored: stored["weights"]["b"].add_(1),
        lambda stored: stored["weights"].update(b=stored["weights"]["b"].view(2, 3)),
        lambda stored: stored.update(meta="{}"),
        lambda stored: stored.update(format_version=1),
        lambda stored: stored.pop("digest"),
    ],
)
def test_the_digest_finds_what_a_sound_archive_hides(tmp_path, change):
    path = tmp_path / "best.pt"
    write_tensors(path, CONTENTS)
    stored = torch.load(path)
    change(stored)
    torch.save(stored, path)
    with pytest.raises(HeddleError, match="damaged: by its digest"):
        read_tensors(path)


def test_tensors_of_any_shape_and_type_are_digested(tmp_path):
    odd = [torch.tensor(1.5), torch.empty(0, 3), torch.ones(1).expand(4), torch.ones(3, 2)[:1, 1]]
    odd += [torch.ones(2, dtype=torch.bfloat16), torch.tensor([True])]
    write_tensors(tmp_path / "last.pt", {"odd": odd, "plain": (None, 0.1, {3: True})})
    torch.testing.assert_close(read_tensors(tmp_path / "last.pt")["odd"], odd)
