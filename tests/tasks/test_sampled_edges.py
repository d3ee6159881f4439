"""No held-out, own or future edge is ever sampled, in a training step or in an evaluation.

Each sampled edge is traced to its row of the generated tables. What may be seen is worked out from
those rows. The code under test says only which examples it holds out, and which make up a step.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from heddle.data.dataset import SPLITS, TRAIN
from heddle.data.pool import PooledSample
from heddle.data.sampler import NeighborSampler
from heddle.engine.layerwise import Inference
from heddle.questions import holdout
from heddle.tasks import negatives
from heddle.tasks.node import NodeTask
from heddle.training.setup import build_trainer, training_data
from tests.graphs import settings_of
from tests.helpers import assert_same_batch
from tests.worlds import HORIZON, TASKS, TEST_AT, VALID_AT, make_world

STEPS = 3


class LeakError(AssertionError):
    pass


class Watch:
    """A trainer on a world, with a record of all that its samplers draw."""

    def __init__(self, world, seed, monkeypatch, pair_features):
        self.world, self.rows = world, edge_rows(world)
        self.when = self.rows.when.to_numpy()
        self.has_times = np.isfinite(self.when).any()
        timed_model = bool(self.has_times and ((seed + seed // 4) % 2 or "forecast" in world.task))
        strategy = ["uniform", "weighted", "recent" if self.has_times else "uniform"][seed % 3]
        settings = settings_of(
            model={"hidden_channels": 2, "ages": timed_model, "pair_features": pair_features},
            data={"frozen_history": world.task == "link" and not pair_features},
            sampler={"fanouts": 4 if seed % 3 else -1, "strategy": strategy, "batch_size": 16},
            devices={"compute": "cpu"},
        )
        self.trainer = build_trainer(settings, training_data(settings, world.graph()))
        self.task, self.examples = self.trainer.task, self.trainer.task.examples
        self.names = np.array(self.task.dataset.all_ids.to_pylist())
        self.trainer.pipeline.sampler.with_edges = True
        self.samples, self.drawn = [], set()
        sample, hop = NeighborSampler.sample, NeighborSampler.hop

        def recorded_sample(sampler, *args):
            self.samples.append(sample(sampler, *args))
            return self.samples[-1]

        def recorded_hop(sampler, nodes, *args):
            block = hop(sampler, nodes, *args)
            self._trace(block, nodes, sampler.graph.type_starts)
            return block

        monkeypatch.setattr(NeighborSampler, "sample", recorded_sample)
        monkeypatch.setattr(NeighborSampler, "hop", recorded_hop)

    def _trace(self, block, nodes, starts):
        """Each edge must join the very nodes that its row names."""
        for bags, start in zip(block.bags, starts, strict=False):
            ids, dst = bags.edges.ids.numpy(), bags.dst.repeat_interleave(bags.bag_ptr.diff())
            src, dst = self.names[bags.index.numpy() + start], self.names[nodes[dst].numpy()]
            s, d = self.rows.s.to_numpy()[ids], self.rows.d.to_numpy()[ids]
            assert ((src == s) & (dst == d) | (src == d) & (dst == s)).all()
            self.drawn |= set(ids.tolist())

    def steps(self):
        """Each step's items, the step, and the edge rows that each of its seeds sees."""
        loader = self.trainer.loader
        for number, step in enumerate(loader.batches(range(STEPS))):
            sample = step.batch.sample
            if isinstance(sample, PooledSample):  # It names no edges, so its equal is traced.
                plain = self.trainer.pipeline.batch(sample.seeds, number, sample.seed_time)
                assert_same_batch(step.batch, plain)
                sample = plain.sample
            yield loader.items(number), step, self.seen([sample])[1]

    def evaluation(self, split):
        """The names of the seeds that were sampled one by one, and what each of them sees."""
        self.samples.clear()
        self.task.evaluate(Inference(self.trainer.pipeline), split)
        return self.seen(self.samples)

    def seen(self, samples):
        seeds = np.concatenate([[], *(sample.seeds for sample in samples)]).astype(int)
        found = [reach(sample, len(self.rows)) for sample in samples]
        return self.names[seeds], np.concatenate([np.empty((0, len(self.rows)), bool), *found])

    def refuse(self, seen, what):
        """`seen` flags edge rows, alone or for each seed."""
        if seen.any():
            rows = self.rows[np.atleast_2d(seen).any(axis=0)]
            raise LeakError(f"{what} was seen:\n{rows}\n{self.world}")

    def refuse_later(self, seen, limits):
        self.refuse(seen & (self.when > np.asarray(limits)[..., None]), "A future edge")


def edge_rows(world):
    """All edge tables in the order of their names, so that a row's position is its edge id.

    The rows that state the same fact share an `edge`.
    """
    parts = []
    for name, keys in sorted(world.edges.items()):
        table, symmetric = world.tables[name], keys.get("symmetric", False)
        relation = f"{name}:" + table.kind if "relation" in keys else pd.Series(name, table.index)
        flip = symmetric & (table.s > table.d)
        pair = np.where(flip, table.d + " " + table.s, table.s + " " + table.d)
        edge = (name if world.task == "edge_label" else relation) + " " + pair
        columns = {"table": name, "relation": relation, "symmetric": symmetric, "edge": edge}
        parts.append(table.assign(when=world.when(name), **columns))
    if world.task == "node":  # An event's label is a loop at its node, known just after it.
        users = world.tables["user"]
        loops = {"s": users.id, "d": users.id, "when": np.nextafter(users.t, np.inf)}
        parts.insert(1, pd.DataFrame(loops | {"table": "nodes.user@after"}))
    return pd.concat(parts, ignore_index=True)


def reach(sample, count):
    """bool `[seeds, count]`: the edges whose messages reach each seed, over all hops."""
    below = None
    for block in sample.blocks:
        found = np.zeros((sum(block.dst_counts), count), bool)
        own_rows = np.split(np.arange(len(found)), np.cumsum(block.dst_counts))
        for number, bags in enumerate(block.bags):
            dst = bags.dst.repeat_interleave(bags.bag_ptr.diff()).numpy()
            found[dst, bags.edges.ids.numpy()] = True
            if below:
                np.logical_or.at(found, dst, below[number][bags.index.numpy()])
                found[own_rows[number]] |= below[number][bags.roots.numpy()]
        below = [found[rows] for rows in own_rows]
    return found[sample.seed_rows.numpy()]


def check_nodes(watch):
    world, examples = watch.world, watch.examples
    values = examples.labels.values.numpy()
    if world.task == "forecast":
        ids, times = watch.names[examples.nodes[0].numpy()], examples.time.numpy()
        assert times[examples.split == TRAIN].max() + HORIZON <= VALID_AT
    else:
        table = world.tables["user" if world.task == "node" else "labels"]
        rows = table.iloc[np.nan_to_num(values).astype(int)]
        ids, times = rows.id.to_numpy(), rows.t.to_numpy()
    for items, step, seen in watch.steps():
        own = examples.rows["train"][items].numpy()
        assert (watch.names[step.batch.sample.seeds.numpy()] == ids[own]).all()
        assert (step.targets[0].numpy() == values[own]).all()
        watch.refuse_later(seen, times[own])
    for split in SPLITS[2:]:
        (seeds, seen), own = watch.evaluation(split), examples.rows[split].numpy()
        if watch.has_times:
            assert (seeds == ids[own]).all()
            watch.refuse_later(seen, times[own])


def check_link_forecast(watch):
    examples, main = watch.examples, watch.rows.query("table == 'main' and s != d")
    main = pd.concat([main, main[main.symmetric].rename(columns={"s": "d", "d": "s"})])
    for date in examples.time.unique().tolist():
        past, window = (
            main[main.when <= date],
            main[(main.when - date).between(0, HORIZON, "right")],
        )
        known = set() if watch.world.predict["repeats"] else set(zip(past.s, past.d, strict=True))
        found = watch.names[examples.nodes[:, examples.time == date].numpy()]
        assert set(zip(*found, strict=True)) == set(zip(window.s, window.d, strict=True)) - known
    for _, step, seen in watch.steps():
        dates = step.batch.sample.seed_time.numpy()
        assert set(dates) <= set(range(VALID_AT - HORIZON, -1, -HORIZON))
        watch.refuse_later(seen, dates)
    for split, date in (("valid", VALID_AT), ("test", TEST_AT)):
        watch.refuse_later(watch.evaluation(split)[1], date)


def check_edges(watch):
    world, rows, examples = watch.world, watch.rows, watch.examples
    chosen = rows[rows.table.isin(world.predict["edge"])]
    assert (watch.names[examples.nodes.numpy()] == chosen[["s", "d"]].T).all(axis=None)
    held = chosen[examples.split.numpy() > TRAIN]
    if world.predict["split"] == "fold":
        assert (held.fold != "train").all()
        held = chosen[chosen.fold != "train"]
    timed = np.isfinite(chosen.when).any()

    for items, _, seen in watch.steps():
        own = step_rows(watch, chosen, items)
        # An event sees its pair's earlier events, so only their times tell it from those.
        if not (world.task == "edge_label" and examples.rolling and np.isfinite(own.when).all()):
            watch.refuse(seen & rows.edge.isin(own.edge).to_numpy(), "A step's own edge")
        if timed:  # The sources, the destinations, and then the negatives.
            limits = np.r_[own.when, own.when, [own.when.min()] * (len(seen) - 2 * len(own))]
            watch.refuse_later(seen, np.nextafter(limits, -np.inf))
    if examples.rolling:
        return check_rolling(watch, chosen)
    for split in SPLITS[2:]:
        watch.evaluation(split)
    list(watch.task.predictions(Inference(watch.trainer.pipeline)))

    drawn = rows.index.isin(watch.drawn)
    first_held = rows.edge.map(held.groupby("edge").when.min())
    watch.refuse(drawn & (rows.when >= first_held).to_numpy(), "A held-out edge or its copy")
    if timed:
        # A source's own rows: those that it leads, and in other tables all that name it.
        by_source = held.groupby("s").when.min()
        either_end = rows.symmetric | ~rows.table.isin(world.predict["edge"])
        limit = np.fmin(rows.s.map(by_source), rows.d.map(by_source).where(either_end))
        limit = held.when.min() if world.predict["split"] == {"by": "time"} else limit
        watch.refuse(drawn & (rows.when >= limit).to_numpy(), "An edge after the split")


def check_rolling(watch, chosen):
    for split in SPLITS[2:]:
        seeds, seen = watch.evaluation(split)
        own = chosen.iloc[watch.examples.rows[split].numpy()]
        assert (seeds == np.r_[own.s, own.d]).all()
        watch.refuse_later(seen, np.nextafter(np.tile(own.when, 2), -np.inf))


def check_candidates(watch):
    """Of the tasks that read pair features. No seed of a query sees one of its answers."""
    task, rows, is_forecast = watch.task, watch.rows, watch.world.task == "link_forecast"
    for items, step, seen in watch.steps():
        queries = task.lists.queries[task.steps.order[np.sort(items.numpy())]]
        time, (pairs,) = step.batch.sample.seed_time.numpy(), (t.pairs for t in step.targets)
        assert (time[: len(queries)] == queries.time).all()
        assert (time[pairs.target.numpy()] <= queries.time[pairs.source.numpy()]).all()
        watch.refuse_later(seen, time)
        for query, answer in zip(queries.owners, queries.answers.values, strict=True):
            s, d = watch.names[[queries.source[query], answer]]
            own = rows.when[(rows.s == s) & (rows.d == d) | (rows.s == d) & (rows.d == s)]
            ahead = own[own > queries.time[query]]
            assert len(ahead)
            if is_forecast:
                assert ahead.min() <= min(queries.time[query] + HORIZON, VALID_AT)
    for split in SPLITS[2:]:
        seen = watch.evaluation(split)[1]
        time = np.concatenate([sample.seed_time for sample in watch.samples])
        watch.refuse_later(seen, time)
        if is_forecast or watch.examples.rolling:
            assert set(time) <= set(task.queries.held_out[split].time)
    if task.queries.is_frozen:
        held = rows[rows.table.isin(watch.world.predict["edge"])][
            watch.examples.split.numpy() > TRAIN
        ]
        watch.refuse(rows.index.isin(watch.drawn & set(held.index)), "A held-out edge")


def step_rows(watch, chosen, items):
    """A row of the tables for each of a step's edges."""
    if watch.world.task == "edge_label":
        return chosen.iloc[watch.task.request(items, 0).targets[0].long().numpy()]
    batches = watch.task.batches
    src, relation, dst = batches.edges[:, items].numpy()
    names = [batches.graph.relations[number].name for number in relation]
    when = -np.inf if batches.time is None else batches.time[items].numpy()
    ends = {"s": watch.names[src], "d": watch.names[dst]}
    asked = pd.DataFrame(ends | {"relation": names, "when": when})
    found = asked.merge(chosen.drop_duplicates(list(asked)))
    assert len(found) == len(items)
    return found


def check(task, seed, monkeypatch):
    if task.startswith("link"):
        with monkeypatch.context() as patch:
            watch = Watch(make_world(task, seed), seed, patch, pair_features=True)
            if watch.task.pair_reader:
                check_candidates(watch)
                assert len(watch.drawn) >= 20
    with monkeypatch.context() as patch:
        watch = Watch(make_world(task, seed), seed, patch, pair_features=False)
        on_nodes = check_link_forecast if task == "link_forecast" else check_nodes
        (check_edges if task in ("link", "edge_label") else on_nodes)(watch)
    assert len(watch.drawn) >= 20


def cases(nodes, edges):
    return [
        (task, seed)
        for task in TASKS
        for seed in (edges if task in ("link", "edge_label") else nodes)
    ]


@pytest.mark.parametrize(("task", "seed"), cases(range(4), range(20)))
def test_no_held_out_own_or_future_edge_is_sampled(task, seed, monkeypatch):
    check(task, seed, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "seed"), cases(range(4, 12), range(20, 60)))
def test_nor_in_many_more_graphs(task, seed, monkeypatch):
    check(task, seed, monkeypatch)


def _one_step_late(self, *args, request=NodeTask.request):
    found = request(self, *args)
    return replace(found, time=found.time + 1)


def _nothing_cut(messages, *args, freeze=holdout._freeze):
    return freeze(dict(messages), *args)


FAULTS = {
    "own edges": ("edge_label", NeighborSampler, "_positions", lambda *_: torch.empty(0).long()),
    "ties in time": ("link", negatives, "just_before", lambda time: time),
    "mirrors": ("edge_label", holdout, "_without_mirrors", lambda split, *_: split),
    "other relations": ("link", holdout, "_freeze", _nothing_cut),
    "late seeds": ("labels", NodeTask, "request", _one_step_late),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault, monkeypatch):
    task, *planted = FAULTS[fault]
    monkeypatch.setattr(*planted)
    with pytest.raises(LeakError):
        for seed in range(12):
            check(task, seed, monkeypatch)
