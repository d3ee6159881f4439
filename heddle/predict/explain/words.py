"""The words of a text, or the tags of a list, that a cell owes its effect to."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from heddle.data.overlay import node_features
from heddle.predict.explain.cells import tokens_in
from heddle.predict.explain.changes import Change, EdgeCell, NodeCell, PairCell
from heddle.predict.explain.effects import Effects
from heddle.predict.explain.inputs import Inputs
from heddle.predict.explain.search import Trial

MAX_TRIED = 1024  # Words, of the strongest texts together.
MAX_NAMED = 5
MINOR = 0.25  # Of the strongest word's effect.


def name_words(trials: Sequence[Trial], effects: Effects, inputs: Inputs) -> None:
    """Take each word out alone, and keep those that pull the way that their whole cell does."""
    tried = [
        (number, word, change)
        for number, trial in enumerate(trials)
        for word, change in _words_of(trial.change, inputs)
    ][:MAX_TRIED]
    if not tried:
        return
    numbers, words, changes = zip(*tried, strict=True)
    found = effects([[change] for change in changes])
    for number in set(numbers):
        pulls = found * np.sign(trials[number].effect) * np.equal(numbers, number)
        best = np.argsort(-pulls, kind="stable")[:MAX_NAMED]
        trials[number].words = tuple(words[at] for at in best if pulls[at] > MINOR * pulls.max())


def _words_of(cell: object, inputs: Inputs) -> list[tuple[str, Change]]:
    if not isinstance(cell, NodeCell | EdgeCell | PairCell):
        return []
    column, features, row = cell.column, inputs.case.inputs, 0
    if column.state.get("type") not in ("text", "tags") or not column.tokens:
        return []
    if isinstance(cell, NodeCell):
        node = inputs.view.nodes[cell.node : cell.node + 1]
        features = node_features(inputs.dataset, inputs.dataset.graph.type_of(node[0]), node)
    elif isinstance(cell, EdgeCell):
        table, row = inputs.table_of(cell.edge)
        features = table.features if table else None
    assert features is not None
    return [
        (
            column.state["vocabulary"][at],
            replace(
                cell, column=replace(column, tokens=column.tokens[at : at + 1], history_columns=())
            ),
        )
        for at in tokens_in(features, row, column)
    ]
