"""Idle threads spin only briefly, unless the user says otherwise."""

import re
import sys

import pytest

from heddle.runtime import threads
from tests.helpers import python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP")]
PROGRAM = """
import {first}, threading, heddle
heddle.Run
print(any(thread.name == "heddle-idle-team" for thread in threading.enumerate()))
"""


@pytest.mark.parametrize(
    ("first", "chosen", "spins", "is_throttled"),
    [
        ("heddle.cli", {}, threads.SPINS, False),
        ("torch", {}, 300_000, True),
        ("heddle", {"OMP_WAIT_POLICY": "active"}, 30_000_000_000, False),
        ("torch", {"GOMP_SPINCOUNT": 77}, 77, False),
    ],
)
def test_what_openmp_is_told(monkeypatch, first, chosen, spins, is_throttled):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    result = python("-c", PROGRAM.format(first=first), OMP_DISPLAY_ENV="verbose", **chosen)
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", result.stderr)) == {str(spins)}
    assert result.stdout == f"{is_throttled}\n"
