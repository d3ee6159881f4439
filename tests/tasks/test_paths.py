"""`model=paths`: what it computes, what it sees, and what it can learn."""

import logging
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import heddle
from heddle.data.dataset import EdgeTarget, RawGraph, RawNodes
from heddle.data.graph import Edges, Relation
from heddle.dataset.assemble import assemble
from heddle.dataset.readers.triples import TriplesReader
from heddle.engine.paths import open_inference
from heddle.ops import reference
from heddle.runtime.errors import HeddleError
from heddle.tasks.ranking import Queries
from heddle.tasks.scorers.path_heads import PathHead
from heddle.tasks.scorers.paths import PathRanker, pair_rows
from heddle.training.setup import build_trainer, training_data
from tests.graphs import random_raw, settings_of
from tests.worlds import make_world

PATHS = {"kind": "paths", "hidden_channels": 8, "dropout": 0.0, "residual": True, "norm": True}
QUIET = {"tracking": "none", "report.enabled": False}
SMALL = QUIET | {"model": "paths", "model.hidden_channels": 16, "model.num_layers": 2}


def trainer_of(dataset, task=None, batch_size=8, **model):
    groups = {"model": PATHS | model, "sampler": {"batch_size": batch_size}, "task": task or {}}
    return build_trainer(settings_of(**groups), dataset)


def links_of(raw):
    relation = max(raw.edges, key=lambda r: len(raw.edges[r]) * (r not in raw.mirrored))
    return assemble(replace(raw, target=EdgeTarget((relation,))))


def dense_scores(model, dataset, anchor, relation):
    """The model's definition, with a state for every node and a message for every edge."""
    graph = dataset.graph
    src, kind, dst = graph.edge_list()
    counts = torch.zeros(graph.num_nodes, len(graph.relations))
    counts = counts.index_put((dst, kind), torch.ones(len(dst)), accumulate=True).log1p()
    features = [
        torch.zeros(count, 8) if own.dense is None else layer(own.dense)
        for own, layer, count in zip(
            dataset.features, model.features, graph.node_counts, strict=True
        )
    ]
    profiles = model.profile_norm(counts @ model.counted + torch.cat(features)).relu()
    query, reached = model.queries[relation], torch.arange(graph.num_nodes) == anchor
    states = (query + model.start(profiles)) * reached[:, None]
    for layer in model.layers:
        vectors = layer.vectors + layer.scales * layer.from_query(query[None])
        vectors[relation] += layer.matching[0]
        vectors[graph.reverses[relation]] += layer.matching[1]
        sums = torch.zeros_like(states).index_add(0, dst, states[src] * vectors[kind])
        mixed = (
            layer.messages(sums) + layer.own(states) * reached[:, None] + layer.profile(profiles)
        )
        reached = reached.index_fill(0, dst[reached[src]], True)
        states = states + layer.norm(mixed).relu() * (
            reached[:, None] | (layer is model.layers[-1])
        )
    answered = counts[:, relation, None]
    hidden = states @ model.hidden + model.shift(query[None]) + model.target(profiles)
    hidden = (hidden + answered * model.answered).relu()
    return torch.cat([answered, hidden], dim=1) @ model.weigh(query[None])[0]


@pytest.mark.parametrize(("seed", "layers"), [(0, 1), (1, 2), (2, 3), (3, 5)])
@torch.no_grad()
def test_pairs_and_candidates_score_as_the_dense_model_does(seed, layers):
    pipeline = trainer_of(links_of(random_raw(seed)), num_layers=layers).pipeline
    torch.nn.init.normal_(pipeline.model.weigh.weight)
    model, graph = open_inference(pipeline), pipeline.dataset.graph
    model.rows_at_once = 20
    nodes = torch.arange(graph.num_nodes)
    relation = nodes % len(graph.relations)
    expected = torch.stack(
        [
            dense_scores(pipeline.model, pipeline.dataset, *q)
            for q in zip(nodes, relation, strict=True)
        ]
    )
    queries = Queries(nodes, 2 * relation, nodes)
    for candidates in (nodes, nodes[3:6]):
        found = PathRanker(model, PathHead())(queries, candidates)
        torch.testing.assert_close(found, expected[:, candidates], atol=1e-3, rtol=1e-4)
    src, dst = torch.randint(len(nodes), (2, 80))
    found = pair_rows(model, torch.stack([src, relation[src], dst]))[:, 0]
    torch.testing.assert_close(found, expected[src, dst], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("task", ["link", "edge_label"])
@pytest.mark.parametrize("seed", range(10))
def test_a_step_sees_no_edge_of_its_own_and_none_from_its_time_on(task, seed):
    model, data = (
        PATHS | {"num_layers": 3, "pair_features": False},
        {"frozen_history": task == "link"},
    )
    settings = settings_of(model=model, data=data, sampler={"batch_size": 12})
    trainer = build_trainer(settings, training_data(settings, make_world(task, seed).graph()))
    graph, examples = trainer.pipeline.dataset.graph, trainer.task.examples
    items = trainer.loader.items(0)
    if task == "link":
        own, time = trainer.task.batches.edges[:, items], trainer.task.batches.time
        time = None if time is None else time[items].repeat(2)
    else:
        rows = examples.rows["train"][items]
        own, time = examples.edges[:, rows], None if examples.time is None else examples.time[rows]
    frontier, carried = trainer.task.request(items, 0).frontier, set()
    for before, level in zip(frontier.levels, frontier.levels[1:], strict=False):
        _, kind, source, target = reference.path_edges(frontier.edges, before.rows, level.rows)
        ends = before.rows.nodes[source].long(), kind, level.rows.nodes[target].long()
        carried |= set(map(tuple, torch.stack(ends).T.tolist()))
    assert carried
    # An event sees its pair's earlier events, so only their times tell it from those.
    if not (task == "edge_label" and examples.rolling and time.isfinite().all()):
        assert not carried & set(map(tuple, graph.with_reverses(own).T.tolist()))
    assert time is None or (frontier.edges.until < time.clamp(min=-1)).all()


def random_links(nodes, edges, seed=0):
    src, dst = np.random.default_rng(seed).integers(nodes, size=(2, edges))
    relation = Relation("n", "r", "n")
    return assemble(
        RawGraph({"n": RawNodes(nodes)}, {relation: Edges(src, dst)}, EdgeTarget((relation,)))
    )


def loss_of(trainer, step, part=slice(None)):
    request = trainer.task.request(torch.arange(8), step, part)
    batch = trainer.pipeline.fetch(request.frontier, step)
    return float(trainer.task.head.loss(trainer.pipeline.model(batch), *request.targets))


@torch.no_grad()
def test_the_sampled_loss_estimates_the_full_one_however_a_step_is_parted():
    dataset = random_links(600, 3000)
    sampled, full = (trainer_of(dataset, {"negatives": how}) for how in ("shared", "all"))
    assert len(sampled.task.request(torch.arange(8), 0).frontier.levels[-1].rows) < 16 * 129
    mean = np.mean([loss_of(sampled, step) for step in range(10)])
    assert mean == pytest.approx(loss_of(full, 0), rel=0.01)
    parts = [loss_of(sampled, 0, part) for part in (slice(0, 3), slice(3, 8))]
    assert sum(parts) == pytest.approx(loss_of(sampled, 0), rel=1e-5)


def test_the_cap_bounds_a_step_whatever_the_size_of_the_graph():
    def rows(cap):
        trainer = trainer_of(dataset, num_layers=5, frontier=cap)
        levels = trainer.task.request(torch.arange(8), 0).frontier.levels
        return max(int(level.rows.ptr.diff().max()) for level in levels[:-1])

    dataset = random_links(20_000, 200_000)
    assert rows(50) <= 1 + 4 * 50 and rows(20_000) > 2000


def family(folder, prefix, seed, families=60, noise=False):
    """A grandparent is a parent's parent. Only some of those edges are held out."""
    random, rows = np.random.default_rng(seed), []
    for number in range(families):
        old, middle, *young = (f"{prefix}{number}_{k}" for k in range(4))
        rows += [(middle, "parent", old), *((own, "parent", middle) for own in young)]
        rows += [(own, "grandparent", old) for own in young]
    table = pd.DataFrame(rows, columns=["h", "r", "t"])
    if noise:
        table["h"], table["t"] = random.choice(table.h.unique(), (2, len(table)))
    draw = random.random(len(table)) * (table.r == "grandparent")
    folder.mkdir()
    for name, low, high in (("train", -1, 0.5), ("valid", 0.5, 0.7), ("test", 0.7, 1)):
        part = table[(draw > low) & (draw <= high)]
        part.to_csv(folder / f"{name}.txt", sep="\t", header=False, index=False)
    return folder


def triples(folder):
    return {"data": "triples", "data.path": folder}


@pytest.fixture(scope="module")
def kin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kin")
    data = triples(family(folder / "old", "a", 0))
    settings = SMALL | data | {"model.frontier": 2, "trainer.epochs": 3, "report.enabled": True}
    return heddle.train(**settings, run_dir=folder / "run"), family(folder / "new", "b", 1)


def test_it_learns_a_rule_and_applies_it_to_entities_that_it_never_saw(kin):
    run, new = kin
    assert run.summary["test"]["mrr"] > 0.95 and (run.run_dir / "report.html").is_file()
    assert run.evaluate(TriplesReader(new))["test"]["mrr"] > 0.95
    held = pd.read_csv(new / "test.txt", sep="\t", names=["head", "relation", "tail"])[:1]
    pairs = pd.concat([held, held.assign(tail="b59_0")])
    right, wrong = run.predict(TriplesReader(new), pairs=pairs)["score"].to_pylist()
    assert right > wrong + 1
    best = run.predict(TriplesReader(new), ids=["b3_1"], relation="grandparent", top_k=3)
    assert best["rank"].to_pylist() == [1, 2, 3]


def test_renaming_the_entities_changes_no_score(kin, tmp_path):
    """On a tangled graph, where the cap of two nodes a hop leaves most out."""
    run, tangled = kin[0], family(tmp_path / "one", "c", 2, families=8, noise=True)
    table = pd.concat(pd.read_csv(p, sep="\t", names=["h", "r", "t"]) for p in tangled.iterdir())
    ids = sorted({*table.h, *table.t})
    names = dict(zip(ids, map(str, np.random.default_rng(0).permutation(len(ids))), strict=True))
    (tmp_path / "two").mkdir()
    renamed = table.assign(h=table.h.map(names), t=table.t.map(names))
    renamed.to_csv(tmp_path / "two" / "train.txt", sep="\t", header=False, index=False)
    before, after = (
        run.predict(TriplesReader(folder), relation="parent", top_k=99).to_pandas()
        for folder in (tangled, tmp_path / "two")
    )
    before = before.assign(src=before.src.map(names), dst=before.dst.map(names))
    both = before.merge(after, on=["src", "dst"])
    assert len(both) == len(before) > 100 and both.score_x.nunique() > 50
    np.testing.assert_allclose(both.score_x, both.score_y, atol=1e-4)


def test_noise_stays_at_chance():
    trainer = trainer_of(random_links(100, 2000), batch_size=16)
    for step in trainer.loader.batches(range(60)):
        trainer.train_step(step)
    mrr = trainer.task.evaluate(open_inference(trainer.pipeline), "test")["mrr"]
    assert 0.03 < mrr < 0.085  # Chance among about 80 candidates is 0.062.


def test_an_embedding_model_refuses_or_warns_of_unknown_entities(kin, tmp_path, caplog):
    old = kin[0].run_dir.parent / "old"
    run = heddle.train(**QUIET, **triples(old), trainer={"epochs": 1}, run_dir=tmp_path / "run")
    with pytest.raises(HeddleError, match="only 0 of the 240 entity ids"):
        run.predict(TriplesReader(kin[1]), top_k=1)
    for model, folder, warns in ((run, old, False), (run, kin[1], True), (kin[0], kin[1], False)):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "heddle"):
            heddle.Run(model.run_dir, accept=["ids"] * warns).predict(
                TriplesReader(folder), top_k=1
            )
        assert ("never seen most of the entity ids" in caplog.text) == warns


@pytest.mark.parametrize(("task", "seed"), [("link", 4), ("link_forecast", 2), ("edge_label", 0)])
def test_a_timed_answer_ignores_all_that_came_later(task, seed, tmp_path):
    world = make_world(task, seed)
    settings = SMALL | {"trainer.max_steps": 3, "model.frontier": 5, "report.enabled": True}
    settings["model.num_layers"] = 3
    run = heddle.train(world.graph(), **settings, run_dir=tmp_path)
    timed = [name for name, keys in world.edges.items() if "time" in keys]
    early = world.changed(lambda name, own: own[own.t <= 12] if name in timed else own)
    pairs = early.tables["main"][["s", "d", "kind", "f"]][:15]
    found = [run.predict(own.graph(), pairs=pairs, at=12).to_pandas() for own in (world, early)]
    pd.testing.assert_frame_equal(*found, atol=1e-5)
    reasons = [run.explain(graph=own.graph(), pairs=pairs[:2], at=12) for own in (world, early)]
    assert len(reasons[0]) and reasons[0]["value"].equals(reasons[1]["value"])
    later = {name: world.tables[name].query("t > 12").to_dict("records") for name in timed}
    laid_over = run.predict(early.graph(), pairs=pairs, at=20, rows=later).to_pandas()
    pd.testing.assert_frame_equal(laid_over, run.predict(pairs=pairs, at=20).to_pandas(), atol=1e-5)
    assert not run.predict(pairs=pairs, at=20).to_pandas().equals(found[0])


def test_what_it_cannot_do_is_refused(kin, tmp_path):
    with pytest.raises(HeddleError, match="has no embedding"):
        kin[0].embed("entity")
    with pytest.raises(HeddleError, match="scores pairs of nodes"):
        trainer_of(assemble(random_raw()))
    with pytest.raises(HeddleError, match=r"model\.history=True: model=paths goes without"):
        settings_of(model=PATHS | {"history": True})


def test_the_strongest_path_is_the_rule_and_its_effect_is_real(kin, tmp_path):
    run, graph = kin[0], TriplesReader(kin[1])
    pairs = pd.DataFrame({"head": ["b7_2"], "relation": "grandparent", "tail": "b7_0"})
    first = run.explain(graph=graph, pairs=pairs).to_pylist()[0]
    assert (first["kind"], first["value"]) == ("path", "b7_2 -parent-> b7_1 -parent-> b7_0")
    assert first["score"] == pytest.approx(run.predict(graph, pairs=pairs)["score"][0].as_py())
    edited = shutil.copytree(kin[1], tmp_path / "edited") / "train.txt"
    rule = "b7_2\tparent\tb7_1\n", "b7_1\tparent\tb7_0\n"
    edited.write_text("".join(r for r in edited.read_text().splitlines(True) if r not in rule))
    without = run.predict(TriplesReader(edited.parent), pairs=pairs)["score"][0].as_py()
    assert first["effect"] > 1 and first["score_without"] == pytest.approx(without, abs=1e-4)


def test_it_resumes_exactly_and_refreshes_on_other_entities(kin, tmp_path):
    settings = SMALL | triples(kin[1]) | {"trainer.decay_steps": 6, "trainer.evaluate": False}
    for name, stops in (("whole", [6]), ("parts", [2, 6])):
        for stop in stops:
            keys = {"trainer.max_steps": stop, "run_dir": tmp_path / name, "resume": True}
            heddle.train(**settings | keys)
    whole, parts = (heddle.Run(tmp_path / name).predict(top_k=1) for name in ("whole", "parts"))
    assert whole.equals(parts)
    keys = QUIET | triples(kin[1]) | {"trainer.max_steps": 1, "trainer.lr": 1e-6}
    refreshed = heddle.train(init_from=kin[0].run_dir, run_dir=tmp_path / "next", **keys)
    assert refreshed.summary["valid"]["mrr"] > 0.95
