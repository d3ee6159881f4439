"""`candidates`, `exclude` and `similar`: a shorter ranking is the whole one, filtered."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from heddle.predict.predictor import Predictor
from heddle.predict.run import Run
from heddle.runtime.errors import HeddleError
from heddle.tasks.scorers import embeddings
from tests.commands import command
from tests.predict.growing_shop import SEGMENT, TABLES, spec_of, trained

CUSTOMERS, PRODUCTS = ([row[name] for row in TABLES[name]] for name in ("customer", "product"))
BOUGHT, FORECAST = {"edge": "bought"}, {"edge": "bought", "horizon": "14d", "repeats": True}
CASES = {
    "link": (spec_of(BOUGHT), {}),
    "two relations": (spec_of({"edge": ["bought", "knows"]}), {}),
    "paths": (spec_of(BOUGHT), {"model": "paths"}),
    "timed": (spec_of(BOUGHT, timed=True), {}),
    "forecast": (spec_of(FORECAST, timed=True), {}),
    "forecast by trees": (spec_of(FORECAST, timed=True), {"model": "trees"}),
    "whole catalogue": (spec_of(FORECAST, timed=True), {"model.pair_features": False}),
}


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    @cache
    def train(name):
        spec, settings = (CASES | {"node": (spec_of(SEGMENT), {})})[name]
        return trained(tmp_path_factory.mktemp("run"), spec, tracking="none", **settings)

    return train


def assert_filtered(found, whole, kept, k):
    """Targets whose scores are all but equal may change places."""
    found, keys = found.to_pandas(), [c for c in ("src", "relation") if c in whole]
    expected = whole[kept].groupby(keys).head(k)
    assert len(expected) and list(found.src) == list(expected.src)
    assert list(found["rank"]) == list(expected.groupby(keys).cumcount() + 1)
    np.testing.assert_allclose(found.score, expected.score, atol=1e-4)
    same = found.merge(whole[kept], on=[*keys, "dst"])
    assert len(same) == len(found)
    np.testing.assert_allclose(same.score_x, same.score_y, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_ranking_among_candidates_equals_ranking_all_and_filtering(run_of, name):
    random, sources = np.random.default_rng(0), CUSTOMERS[:6]
    for at in (None, "2024-02-01") if "time" in CASES[name][0]["edges"]["bought"] else (None,):
        whole = run_of(name).predict(ids=sources, at=at, top_k=1000).to_pandas()
        targets, run = PRODUCTS + CUSTOMERS * (name == "two relations"), Run(run_of(name).run_dir)
        for size in (len(targets) // 2, 5, len(targets)):
            candidates, banned = (list(random.choice(targets, n)) for n in (size, 2))
            pairs = whole.sample(20, random_state=size)
            pairs = pairs[["src", "relation", "dst"] if name == "two relations" else ["src", "dst"]]
            among, is_pair = whole.dst.isin(candidates), whole.index.isin(pairs.index)
            both = [*banned, *pairs.to_numpy().tolist()]
            for keys, kept in [
                ({"candidates": candidates}, among),
                ({"exclude": pd.DataFrame({"id": banned})}, ~whole.dst.isin(banned)),
                ({"exclude": pairs}, ~is_pair),
                (
                    {"candidates": candidates, "exclude": both},
                    among & ~is_pair & ~whole.dst.isin(banned),
                ),
            ]:
                assert_filtered(run.predict(ids=sources, at=at, top_k=3, **keys), whole, kept, 3)
        assert not len(run.predict(ids=sources, candidates=[]))


def test_only_the_candidates_are_embedded_and_only_once(run_of, monkeypatch):
    run, sizes, real = Run(run_of("link").run_dir), [], embeddings.NodeVectors
    monkeypatch.setattr(
        embeddings, "NodeVectors", lambda n, *m: sizes.append(len(n)) or real(n, *m)
    )
    for candidates in (PRODUCTS[:4], PRODUCTS[1:3]):
        run.predict(ids=CUSTOMERS[:1], candidates=candidates)
    assert sizes == [1, 4, 1]


@pytest.mark.parametrize("name", ["link", "forecast", "whole catalogue"])
def test_unknown_ids_in_the_lists(run_of, name):
    run, (source, *_) = run_of(name), CUSTOMERS
    best, second, *_ = run.predict(ids=[source])["dst"].to_pylist()
    lists = {
        "candidates": [best, "new", second],
        "exclude": ["gone", (source, best), ("gone", best)],
    }
    for key, given in lists.items():
        with pytest.raises(HeddleError, match=f"^{key}: the graph has no product"):
            run.predict(ids=[source], **{key: given})
    for unknown, expected in (("skip", {second}), ("cold", {second, "new"})):
        found = run.predict(ids=[source], unknown=unknown, **lists)
        assert set(found["dst"].to_pylist()) == expected


def test_a_cold_source_is_nobodys_target(run_of):
    keys = {"relation": "knows", "top_k": 1000, "unknown": "cold"}
    found = run_of("two relations").predict(ids=["new", "newer", CUSTOMERS[0]], **keys).to_pandas()
    assert found.src.nunique() == 3 and set(found.dst) <= set(CUSTOMERS)


@pytest.mark.parametrize(("name", "at"), [("node", None), ("forecast", "2024-02-01")])
def test_similar_nodes_are_the_nearest_by_cosine(run_of, name, at):
    run, asked = run_of(name), PRODUCTS[:3]
    table = run.embed("product", at=at).to_pandas()
    vectors = np.stack(table.embedding)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = pd.DataFrame(vectors @ vectors.T, list(table.id), list(table.id)).loc[asked]
    rows = [
        (a, b, c) for a in asked for b, c in cosines.loc[a].nlargest(len(table)).items() if a != b
    ]
    whole, some = pd.DataFrame(rows, columns=["src", "dst", "score"]), PRODUCTS[::2]
    best = tuple(whole.iloc[0, :2])
    for keys, kept in [
        ({"candidates": some}, whole.dst.isin(some)),
        ({}, whole.index >= 0),
        ({"candidates": some}, whole.dst.isin(some)),  # From the vectors that are kept by now.
        ({"exclude": [best]}, whole.index > 0),
    ]:
        assert_filtered(run.predict(similar=asked, at=at, top_k=4, **keys), whole, kept, 4)


def test_similar_takes_new_rows_and_asks_for_a_doubtful_type(run_of):
    run, twin = run_of("link"), {"product": [{"product": CUSTOMERS[0], "title": "red cup"}]}
    with pytest.raises(HeddleError, match="could be of customer or product"):
        run.predict(similar=CUSTOMERS[:1], rows=twin)
    found = run.predict(similar=CUSTOMERS[:1], rows=twin, node_type="product", top_k=1000)
    assert sorted(found["dst"].to_pylist()) == sorted(PRODUCTS)
    found = run.predict(similar=[PRODUCTS[0], "new"], unknown="cold", top_k=1).to_pydict()
    assert found["src"] == [PRODUCTS[0], "new"] and set(found["dst"]) <= set(PRODUCTS)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("link", "candidates=gone.csv", "candidates: No file matches"),
        ("link", "candidates=names.csv", "has no column 'id'"),
        ("link", "candidates=pairs.csv", "candidates: give ids"),
        ("link", "exclude=names.csv", "exclude: "),
        ("link", "exclude=pairs.csv pairs=pairs.csv", "exclude: this limits a ranking"),
        ("link", "exclude=pairs.csv output=pairs.csv overwrite=true", "is read from there"),
        ("link", "exclude=pairs.csv explain=[a]", "exclude=pairs.csv: explain names"),
        ("link", "similar=[a] ids=[a]", "ids: similar goes only with"),
        ("link", "similar=[a] evaluate=true", "similar="),
        ("node", "candidates=names.csv", "candidates: this limits a ranking"),
        ("paths", "similar=[a]", "similar: model=paths has no embeddings"),
    ],
)
def test_a_bad_value_is_refused_before_the_graph_is_loaded(
    run_of, tmp_path, monkeypatch, name, keys, message
):
    run_dir = run_of(name).run_dir
    (tmp_path / "names.csv").write_text("name,size\na,1\n")
    (tmp_path / "pairs.csv").write_text("src,dst\na,b\n")
    monkeypatch.setattr(Predictor, "_load", lambda *_, **__: pytest.fail("the graph was loaded"))
    result = command("predict", f"run_dir={run_dir}", *keys.split(), cwd=tmp_path, status=2)
    assert message in result.stderr
