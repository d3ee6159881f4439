import pytest
import torch

from heddle.tasks.edges import under_all
from heddle.tasks.pairs import PairTask


@pytest.fixture(autouse=True)
def _listed_pairs_hide_each_other(monkeypatch):
    """The releases removed all listed pairs from the graph, a fault that CHANGELOG.md names. Their
    recorded scores are compared on that same graph. test_pair_scores.py tests today's rule."""
    asked_pairs = PairTask.asked_pairs

    def hiding_all(task, asked):
        pairs, own = asked_pairs(task, asked)
        if len(own.relations):
            listed = under_all(pairs.edges, own.relations)
            own.views = lambda embed, edges: [(torch.arange(edges.shape[1]), embed.without(listed))]
        return pairs, own

    monkeypatch.setattr(PairTask, "asked_pairs", hiding_all)
