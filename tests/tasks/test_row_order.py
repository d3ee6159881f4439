"""A result depends on the data: not on the order of its rows, and not on rows that come later."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch

import heddle
from heddle.engine.checkpoint import BEST, load_checkpoint
from tests.worlds import END, TASKS, make_world

SETUPS = {
    "uniform": {"sampler.strategy": "uniform"},
    "weighted": {"sampler.strategy": "weighted", "sampler.fanout_scope": "total"},
    "recent": {"sampler.strategy": "recent"},
    "lstm": {"model": "graphsage", "model.aggr": "lstm", "sampler.strategy": "uniform"},
    "history": {"model.history": True, "model.ages": True},
}


def train(world, folder, setup, **settings):
    quick = {"trainer.max_steps": 3, "sampler.batch_size": 32, "sampler.fanouts": 3}
    quick |= {"model.hidden_channels": 4, "report.enabled": False, "tracking": "none"}
    return heddle.train(world.graph(), run_dir=folder, **quick | SETUPS[setup] | settings)


def world_for(task, seed, timed):
    """The next world that has times on its `main` table, if it must."""
    worlds = (make_world(task, number) for number in itertools.count(7 * seed + 5))
    return next(world for world in worlds if not timed or "time" in world.edges["main"])


def cases(seeds):
    """Each task with one set-up for each seed, in turn."""
    names = list(SETUPS)
    return [
        (task, names[(seed + at) % len(names)], seed)
        for at, task in enumerate((*TASKS, "unsupervised"))
        for seed in seeds
    ]


def quick_and_slow(cases):
    slow = [pytest.param(*case, marks=pytest.mark.slow) for case in cases(range(1, len(SETUPS)))]
    return pytest.mark.parametrize(("task", "setup", "seed"), [*cases([0]), *slow])


def written(run):
    (path,) = run.run_dir.glob("*.parquet")
    return pd.read_parquet(path)


def in_order(frame):
    frame = frame.map(lambda cell: tuple(cell) if isinstance(cell, np.ndarray) else cell)
    return frame.sort_values(list(frame)).reset_index(drop=True)


@pytest.mark.slow
@quick_and_slow(cases)
def test_shuffled_rows_give_the_same_run(tmp_path, task, setup, seed):
    extra = {"task": task} if task == "unsupervised" else {}
    needs_times = task == "labels" or setup in ("recent", "history")
    world = world_for("node" if extra else task, seed, needs_times)
    if seed % 2 == 0 and "column" in world.predict:  # Classes make the split stratified.
        world = world.changed(lambda _, table: table.assign(y=(table.y % 3).astype(int)))
        world.predict["type"] = "category"
    shuffled = world.changed(lambda _, table: table.sample(frac=1, random_state=seed))
    runs = [train(w, tmp_path / str(n), setup, **extra) for n, w in enumerate((world, shuffled))]
    weights = [load_checkpoint(run.run_dir / BEST)[1] for run in runs]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    for split in ("valid", "test"):
        assert runs[0].summary[split] == pytest.approx(runs[1].summary[split])
    outputs = list(map(written, runs))
    pd.testing.assert_frame_equal(*map(in_order, outputs), atol=1e-5)

    found, tables = outputs[1], shuffled.tables
    if task in ("node", "labels"):
        rows = tables["user" if task == "node" else "labels"]
        listed = rows.id[world.born(rows.id) <= rows.t].tolist()  # None comes before its node.
        assert found.id.tolist()[: len(listed)] == listed
    elif task in ("link", "edge_label"):
        rows = pd.concat(tables[name] for name in world.predict["edge"])
        left = zip(rows.s, rows.d, strict=True)
        assert all(pair in left for pair in zip(found.src, found.dst, strict=True))

    measured = runs[1].evaluate()
    for split in ("valid", "test"):
        expected = {name: runs[1].summary[split][name] for name in measured[split]}
        assert measured[split] == pytest.approx(expected, rel=1e-4) != {}


def with_later_rows(name, table):
    """Later copies of some rows, and a later node whose id sorts before all others."""
    if name in ("user", "item"):
        return pd.concat([table[:1].assign(id=f"a new {name}", t=END + 1), table])
    later = table[:15].assign(t=END + 2 + np.arange(15))
    return pd.concat([later.assign(s=table.s[15:30].to_numpy()) if "s" in table else later, table])


def timed_cases(seeds):
    return [case for case in cases(seeds) if case[0] != "unsupervised"]


@quick_and_slow(timed_cases)
def test_later_rows_change_no_earlier_prediction(tmp_path, task, setup, seed):
    world = world_for(task, seed, timed=True)
    for keys in world.nodes.values():
        keys["time"] = "t"
    if "edge" in world.predict and "horizon" not in world.predict:
        world.predict["split"] = {"by": "time"}
    run = train(world, tmp_path, setup)
    newer = world.changed(
        lambda name, table: (
            with_later_rows(name, table)
            if "time" in (world.nodes | world.edges).get(name, ())
            else table
        )
    )
    questions = {
        "node": [{"ids": world.tables["user"].id}, {"at": END - 1}],
        "link": [{"at": END - 1, "top_k": 50}],
        "edge_label": [],
    }.get(task, [{"at": END - 1}])
    if "edge" in world.predict:
        pairs = world.tables["main"].rename(columns={"s": "src", "d": "dst", "t": "time"})
        questions.append({"pairs": pairs.assign(relation=relation_names(world, "main"))})
    for question in questions:
        question["accept"] = ["stale"]  # Some tables end long before the later rows.
        before, after = (run.predict(w.graph(), **question).to_pandas() for w in (world, newer))
        assert len(before) >= 10
        columns = [name for name in before if name != "rank"]  # Equal scores may swap.
        pd.testing.assert_frame_equal(
            in_order(before[columns]), in_order(after[columns]), atol=1e-5
        )


def relation_names(world, name):
    return f"{name}:" + world.tables[name].kind if "relation" in world.edges[name] else name


@pytest.mark.parametrize("setup", ["lstm", "recent", "weighted"])
def test_an_isolated_node_changes_no_fixed_draw_of_an_untimed_task(tmp_path, setup):
    world = world_for("labels", 0, timed=True)
    for keys in (world.predict, *world.nodes.values()):
        keys.pop("time", None)
        keys.pop("horizon", None)
    world.predict.update(split="random", static=True)
    newer = world.changed(
        lambda name, table: with_later_rows(name, table) if name in world.nodes else table
    )
    run, ids = train(world, tmp_path, setup), world.tables["user"].id
    before, after = (run.predict(w.graph(), ids=ids)["prediction"] for w in (world, newer))
    np.testing.assert_allclose(before, after, rtol=1e-5)
