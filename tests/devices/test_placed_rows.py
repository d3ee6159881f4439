"""`rows=` under each placement: on a GPU, or else on the simulated device."""

import numpy as np
import pytest

import heddle
from tests.devices.test_placement import GPU, HOST_FEATURES, simulated
from tests.predict.growing_shop import (
    FORECAST,
    SEGMENT,
    TABLES,
    assert_same,
    grown,
    spec_of,
    trained,
)


@pytest.mark.slow
@pytest.mark.parametrize("timed", [False, True])
def test_the_same_answers(timed, tmp_path, monkeypatch):
    spec = spec_of(FORECAST if timed else SEGMENT, timed)
    run = trained(tmp_path, spec, devices="cpu", **{"model.label_input": True})
    rows = grown(TABLES, np.random.default_rng(0), 1, 1, 4, 0)
    rows = {name: own for name, own in rows.items() if own}
    question = {"ids": [row["customer"] for row in rows["customer"] + rows["bought"]], "rows": rows}
    expected = run.predict(**question)
    if simulated:
        simulated.attach(monkeypatch)
    for placement in (GPU, HOST_FEATURES, ("cuda", "disk", "cuda")):
        devices = dict(zip(["graph", "features", "compute"], placement, strict=True))
        assert_same(heddle.Run(run.run_dir, devices=devices).predict(**question), expected)
