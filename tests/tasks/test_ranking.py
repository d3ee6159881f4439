"""Link metrics and losses against brute force."""

import math
from collections import defaultdict
from itertools import permutations
from statistics import mean

import numpy as np
import pytest
import torch
from torch.nn import functional

from heddle.data.dataset import TEST, TRAIN, EdgeTarget, RawGraph, RawNodes
from heddle.data.graph import Edges, Relation
from heddle.dataset.assemble import assemble
from heddle.engine.assembly import job_of
from heddle.ops.cpu.standing import above_and_tied
from heddle.tasks import ranking
from heddle.tasks.decoders import LinkHead
from heddle.tasks.registry import build_task
from tests.graphs import settings_of
from tests.helpers import assert_same_with_gradients

FRIEND = Relation("a", "friend", "a")


def link_task(seed=0, **task):
    random, counts = np.random.default_rng(seed), {"a": 9, "b": 14}
    edges = {
        r: Edges(random.integers(counts[r.src], size=50), random.integers(counts[r.dst], size=50))
        for r in (FRIEND, Relation("a", "likes", "b"), Relation("b", "next", "b"))
    }
    nodes = {name: RawNodes(count, embedding_min_degree=0) for name, count in counts.items()}
    dataset = assemble(RawGraph(nodes, edges, EdgeTarget(tuple(edges)), frozenset([FRIEND])))
    return build_task(dataset, job_of(settings_of(model={"hidden_channels": 2}, task=task)))


def brute_force(task, score, k):
    graph, target = task.dataset.graph, task.examples
    split_of = dict(zip(map(tuple, target.edges.T.tolist()), target.split.tolist(), strict=True))
    tests = [edge for edge, split in split_of.items() if split == TEST]
    split_of |= {(d, r, s): x for (s, r, d), x in split_of.items() if graph.relations[r] == FRIEND}
    ranks, places = [], defaultdict(list)
    for s, r, d in tests:
        for side, anchor, answer, name in (
            (0, s, d, graph.relations[r].dst),
            (1, d, s, graph.relations[r].src),
        ):
            pool = [
                c for c in task._candidates[graph.node_types.index(name)].tolist() if c != answer
            ]
            rivals = [
                (score(anchor, 2 * r + side, c), split_of.get((c, r, d) if side else (s, r, c)))
                for c in pool
            ]
            own = score(anchor, 2 * r + side, answer)
            rest = [value for value, split in rivals if split is None]
            ranks.append(1 + sum(v > own for v in rest) + sum(v == own for v in rest) / 2)
            if side == 0:
                rest = [value for value, split in rivals if split in (None, TEST)]
                places[s, r].append(
                    range(1 + sum(v > own for v in rest), 2 + sum(v >= own for v in rest))
                )

    def gain(place):
        return (place <= k) / math.log2(1 + place)

    return {
        "mrr": mean(1 / rank for rank in ranks),
        **{f"hits@{n}": mean(rank <= n for rank in ranks) for n in (1, 3, 10)},
        f"recall@{k}": mean(
            mean(mean(p <= k for p in span) for span in spans) for spans in places.values()
        ),
        f"ndcg@{k}": mean(
            sum(mean(map(gain, span)) for span in spans) / sum(map(gain, range(1, len(spans) + 1)))
            for spans in places.values()
        ),
    }


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("sampled", [None, 6])
def test_metrics_match_brute_force(seed, sampled, monkeypatch):
    monkeypatch.setattr(ranking, "CHUNK_SCORES", 40)
    task = link_task(seed, k=3, eval_negatives=sampled)
    # Whole numbers give many ties, and scores far above where a float32 sigmoid saturates.
    table = torch.randint(-2, 3, (23, 2)) * 5.0
    task.head.relation.data = torch.randint(1, 3, task.head.relation.shape).float()
    found = task.evaluate(lambda nodes, time: table[nodes], "test")
    weights = task.head.relation.data
    expected = brute_force(
        task, lambda a, role, c: float(table[a] * weights[role // 2] @ table[c]), 3
    )
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    train = task.examples.edges[:, task.examples.split == TRAIN].T.tolist()
    popular = brute_force(
        task,
        lambda _, role, c: sum(e[1] == role // 2 and e[2 - 2 * (role % 2)] == c for e in train),
        3,
    )
    for name in ("mrr", "recall@3"):
        assert found[f"popularity_{name}"] == pytest.approx(popular[name])
    assert found.get("sampled_negatives") == sampled and ("sampled" in task.protocol) == bool(
        sampled
    )


def test_equal_scores_give_the_middle_rank():
    edge = torch.tensor([[0], [0], [4]])
    known = ranking.Answers(edge, torch.tensor([1, 0]))
    queries = ranking.Queries.of(edge, both_directions=False)
    (standing,) = ranking.standings(
        queries, torch.arange(10), lambda *_: torch.ones(1, 10), [known], True
    )
    assert standing.rank.tolist() == [5.5]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("k", [1, 3, 9])
def test_top_k_metrics_are_their_means_over_all_orders_of_ties(seed, k):
    random = np.random.default_rng(seed)
    scores = random.choice([-np.inf, 0, 1, 2], (4, 6), p=[0.1, 0.4, 0.3, 0.2])
    truth = (random.random((4, 6)) < 0.4) | np.eye(4, 6, dtype=bool)
    rows, columns = torch.from_numpy(truth).nonzero().T
    standing = ranking.top_standing(torch.from_numpy(scores), rows, columns, k)
    found = torch.stack(list(ranking.top_k_values(rows, standing, k).values()), dim=1)
    orders = np.array(list(permutations(range(6))))
    for row, (values, answers) in enumerate(zip(scores, truth, strict=True)):
        descending = orders[(values[orders[:, :-1]] >= values[orders[:, 1:]]).all(1)]
        hits = (answers & np.isfinite(values))[descending][:, :k]
        places, reachable = np.arange(1, hits.shape[1] + 1), min(k, answers.sum())
        gains = 1 / np.log2(places + 1)
        expected = (
            hits.sum(1) / answers.sum(),
            hits @ gains / gains[:reachable].sum(),
            (hits * hits.cumsum(1) / places).sum(1) / reachable,
        )
        np.testing.assert_allclose(found[row], np.mean(expected, axis=1), atol=1e-12)


@pytest.mark.parametrize("how", ["uniform", "shared", "in_batch", "all"])
def test_negatives_have_the_right_type_and_are_never_the_answer(how):
    task = link_task(negatives=how, num_negatives=5)
    request = task.request(torch.arange(0, task.num_items, 4), 0)
    roles, not_negative = request.targets
    edges = roles.shape[1]
    answers = request.seeds[: 2 * edges].roll(edges)[:, None]
    candidates = request.seeds[2 * edges :]
    candidates = candidates.view(2 * edges, -1) if how == "uniform" else candidates[None]
    negative = ~not_negative.view(2 * edges, -1)
    assert negative.any(1).all()
    assert not (negative & ((candidates == answers) | ((candidates < 9) != (answers < 9)))).any()


def test_complex_scores_from_both_ends():
    head, (src, dst) = LinkHead("complex", 6, 2, False, "softmax"), torch.randn(2, 1, 6)
    s, r, d = (torch.complex(*v.chunk(2)) for v in (src[0], head.relation[1], dst[0]))
    expected = (s * r * d.conj()).sum().real
    torch.testing.assert_close((head.query(src, torch.tensor([2])) * dst).sum(), expected)
    torch.testing.assert_close((head.query(dst, torch.tensor([3])) * src).sum(), expected)


@pytest.mark.parametrize("loss", ["softmax", "binary", "bpr"])
@pytest.mark.parametrize("own", [False, True])
def test_losses_match_their_definitions(loss, own):
    mask = torch.tensor([[False, True, False], [True, True, True]])

    def oracle(outputs):
        total = 0
        for i in range(2):
            positive = outputs[i] @ outputs[2 + i]
            negative = (outputs[4 + 3 * i * own :][:3] @ outputs[i])[~mask[i]]
            count = max(1, len(negative))
            total += {
                "softmax": -torch.cat([positive[None], negative]).log_softmax(0)[0],
                "binary": -functional.logsigmoid(positive)
                - functional.logsigmoid(-negative).sum() / count,
                "bpr": -functional.logsigmoid(positive - negative).sum() / count,
            }[loss]
        return total

    head, roles = LinkHead("dot", 4, 1, False, loss), torch.zeros(1, 2, dtype=torch.long)
    assert_same_with_gradients(
        lambda outputs: head.loss(outputs, roles, mask[:, None] if own else mask),
        oracle,
        [torch.randn(10 if own else 7, 4)],
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("columns", [0, 1, 37, 5000])
def test_the_counting_kernel_matches_plain_comparisons(columns, dtype):
    random = torch.Generator().manual_seed(columns)
    scores = torch.randint(-3, 4, (7, columns), generator=random).to(dtype)
    scores[scores == -3] = -torch.inf
    rows = torch.randint(7, (50,), generator=random)
    levels = torch.randint(-2, 4, (50,), generator=random).to(dtype)
    expected = [beats(scores[rows], levels[:, None]).sum(1) for beats in (torch.gt, torch.eq)]
    assert above_and_tied(scores, rows, levels).tolist() == torch.stack(expected).tolist()
