"""A pair's score does not depend on which other pairs are listed."""

import numpy as np
import pandas as pd
import pytest

import heddle

ENDS = {"src": {"type": "user", "column": "user"}, "dst": {"type": "film", "column": "film"}}
QUICK = {"trainer.max_steps": 2, "model.hidden_channels": 8, "report.enabled": False}


@pytest.mark.parametrize(
    ("model", "label", "table"),
    [
        ("rgcn", {}, {}),
        ("rgcn", {}, {"relation": "how"}),
        ("paths", {}, {}),
        ("graphsage", {"column": "stars"}, {}),
        ("rgcn", {"column": "stars"}, {"time": "day"}),
    ],
)
def test_a_pair_scores_as_it_does_alone(tmp_path, model, label, table):
    random = np.random.default_rng(0)
    user, film = (random.random((30, 12)) < 0.5).nonzero()
    rated = pd.DataFrame({"user": user, "film": film, "stars": random.random(len(user))})
    rated = rated.assign(
        day=random.permutation(len(user)), how=random.choice(["a", "b"], len(user))
    )
    edges = {"rated": {"file": rated} | ENDS | table}
    graph = heddle.load_graph({"edges": edges, "predict": {"edge": "rated"} | label})
    run = heddle.train(graph, model=model, run_dir=tmp_path, tracking="none", **QUICK)
    pairs = pd.DataFrame({"user": 0, "film": [*range(12), film[0]], "how": "a"})
    column = "prediction" if label else "score"
    together = run.predict(pairs=pairs)[column].to_numpy()
    alone = [run.predict(pairs=pairs[at : at + 1])[column][0].as_py() for at in range(len(pairs))]
    np.testing.assert_allclose(together, alone, rtol=1e-4, atol=1e-6)
    if not label:
        best = run.predict(ids=[0], top_k=12, relation="rated:a" if table else None).to_pandas()
        assert len(best)
        np.testing.assert_allclose(together[best.dst.astype(int)], best.score, rtol=1e-4, atol=1e-6)
