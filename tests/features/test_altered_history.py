from types import SimpleNamespace

import numpy as np

from heddle.features.history import History, HistoryLayout
from heddle.features.inputs import edge_inputs, node_inputs
from heddle.features.joins import Joins
from heddle.training import importance
from tests.features.test_joins import DAY, START, USERS, forum, forum_tables, loaded


def test_an_altered_history_is_the_one_that_the_altered_data_gives():
    dataset = loaded(forum(forum_tables(0)))
    layout = HistoryLayout.fit(Joins(dataset, DAY, follows=True), ["user"])
    history, user = History.open(dataset, layout), dataset.graph.node_types.index("user")
    pipeline = SimpleNamespace(dataset=dataset, history=history, on=lambda *given: given)
    relations = dataset.graph.relations
    duels = next(table for table in dataset.edge_tables if table.name == "duel")
    columns = [("node", name, node_inputs(dataset, name)[0]) for name in ("post", "vote")]
    columns.append(("edge", duels.name, edge_inputs(dataset, duels)[0]))
    variants = [importance.without(pipeline, [r]) for r in relations if not r.reverse]
    variants.append(importance.without(pipeline, relations))
    variants += [importance._shuffled(pipeline, [importance._Weighable(*c)]) for c in columns]
    nodes = np.tile(np.arange(USERS), 2)
    for other, found in variants:
        expected = History.open(other, layout)
        for days in (12.0, 25.0):  # The second question opens the providers.
            time = START + DAY * (days - np.arange(len(nodes)) / 3)
            rows, before = (of.of_type(user, nodes, time) for of in (found, history))
            np.testing.assert_allclose(rows, expected.of_type(user, nodes, time), 1e-5, 1e-5)
            assert not np.array_equal(rows, before, equal_nan=True)
