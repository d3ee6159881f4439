import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData, TemporalData

from heddle.data.dataset import TEST, TRAIN, UNUSED, VALID
from heddle.data.graph import Relation
from heddle.dataset.assemble import assemble
from heddle.dataset.readers.pyg import PygReader
from heddle.engine import migrate
from heddle.ingest.cells.clock import Clock
from heddle.ingest.read_options import ReadOptions
from heddle.runtime.errors import HeddleError

NODES, EDGES = 20, 30
PAIRS = torch.stack([torch.arange(EDGES) % NODES, (torch.arange(EDGES) * 7 // 3 + 1) % NODES])
Y, STEPS = torch.arange(NODES) % 3, torch.arange(EDGES)
TO, RATES = Relation("node", "to", "node"), Relation("user", "rates", "movie")


def graph(**attributes):
    return Data(**({"x": torch.ones(NODES, 2), "edge_index": PAIRS} | attributes))


def ratings(**attributes):
    data = HeteroData()
    data["movie"].num_nodes = data["user"].num_nodes = NODES
    data["user", "rates", "movie"].update({"edge_index": PAIRS} | attributes)
    data["movie", "rated_by", "user"].edge_index = PAIRS.flip(0).flip(1)
    return data


def read(data, task="auto", **options):
    return PygReader(data).read(ReadOptions(task=task, **options))


def test_edge_values_are_read_and_the_rest_is_named():
    features = torch.randn(EDGES, 2)
    data = graph(
        y=Y, time=STEPS, edge_weight=STEPS + 1.0, edge_attr=features, pos=torch.ones(NODES)
    )
    raw = read(data, history=True)
    edges, (table,) = raw.edges[TO], raw.edge_tables.values()
    assert (edges.time.tolist(), edges.weight[4]) == (STEPS.tolist(), 5)
    assert torch.equal(table.dense[edges.row], features) and table.relations == (TO,)
    assert table.history_columns.names == ("edge_attr[0]", "edge_attr[1]")
    assert "Left out of the PyG graph: pos." in raw.notes and not raw.warnings
    assert Clock(raw.readings["clock"]).moment("1700000000000") == 1.7e12


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("edge_weight", STEPS - 1.0, "not above zero"),
        ("edge_attr", torch.full((EDGES, 2), torch.nan), "not finite"),
        ("edge_attr", torch.ones(7, 2), "7 rows"),
        ("edge_time", ["a"] * EDGES, "no array of numbers"),
    ],
)
def test_an_unusable_optional_attribute_is_left_out_with_its_reason(key, value, reason):
    raw = read(graph(y=Y, **{key: value}))
    assert f"{key} (" in raw.notes[-1] and reason in raw.notes[-1]
    assert raw.edges[TO].time is raw.edges[TO].weight is raw.edges[TO].row is None


def test_times_split_nodes_and_edges():
    raw = read(graph(y=Y, time=torch.arange(NODES)))
    assert raw.target.split.tolist() == [TRAIN] * 16 + [VALID] * 2 + [TEST] * 2
    assert "latest are held out" in raw.warnings[0]
    raw = read(graph(edge_time=STEPS), "link_prediction")
    assert assemble(raw).examples.split.tolist() == [TRAIN] * 24 + [VALID] * 3 + [TEST] * 3
    raw = read(graph(edge_time=STEPS * 0), "link_prediction")
    assert raw.edges[TO].time is None and "too few times" in raw.warnings[0]


def test_the_direction_declared_first_is_predicted():
    raw = read(ratings(time=STEPS, edge_label_index=PAIRS[:, :3]), "link_prediction")
    assert raw.target.relations == tuple(raw.edges) == (RATES,)
    assert "left out user__rates__movie.edge_label_index" in raw.warnings[-1]


def test_a_reverse_without_times_gets_those_of_its_edges():
    edges = read(ratings(time=STEPS), "node_classification", with_labels=False).edges
    forward, reverse = edges[RATES], edges[Relation("movie", "rated_by", "user")]
    assert {*zip(forward.src, forward.dst, forward.time, strict=True)} == {
        *zip(reverse.dst, reverse.src, reverse.time, strict=True)
    }


def test_edge_labels_never_reach_their_own_edge():
    label, noise = STEPS % 3, torch.randn(EDGES, 1)
    features = torch.cat([torch.eye(3)[label], noise, label[:, None] / 2], dim=1)
    raw = read(ratings(edge_label=label.where(STEPS > 0, -1), edge_attr=features))
    assert raw.target.labels.classes == ("0", "1", "2") and tuple(raw.edges) == (RATES,)
    assert raw.edges[RATES].split.tolist() == [UNUSED] + [TRAIN] * (EDGES - 1)
    assert torch.equal(raw.edge_tables["user__rates__movie"].pair_features.dense, noise)
    amount = torch.randn(EDGES)
    raw = read(ratings(edge_label=amount, edge_attr=torch.cat([noise, amount[:, None] * 2], 1)))
    assert raw.target.labels.kind == "regression"
    assert torch.equal(raw.edge_tables["user__rates__movie"].pair_features.dense, noise)


@pytest.mark.parametrize("make", [graph, ratings])
def test_edge_masks_are_the_split(make):
    masks = {"train_mask": STEPS > 5, "val_mask": STEPS < 2, "test_mask": STEPS == 3}
    raw = read(make(time=STEPS, **masks))
    assert assemble(raw).examples.split.tolist()[:7] == [VALID, VALID, UNUSED, TEST, 0, 0, TRAIN]
    assert "times are left out" in raw.warnings[0]


def test_lists_of_edges_are_the_split():
    lists = {}
    for name, rows in (("train", slice(20)), ("valid", slice(20, 24)), ("test", slice(24, None))):
        lists |= {f"{name}_edge_index": PAIRS[:, rows], f"{name}_edge_type": STEPS[rows] % 2}
    train, kinds = lists["train_edge_index"], lists["train_edge_type"]
    both_ways = torch.cat([train, train.flip(0)], dim=1)
    data = graph(edge_index=both_ways, edge_type=torch.cat([kinds, kinds + 2]), **lists)
    raw = read(data)
    assert [relation.name for relation in raw.edges] == ["to:0", "to:1"]
    assert assemble(raw).examples.split.bincount().tolist() == [0, 20, 4, 6]
    again = read(data, "link_prediction", readings=raw.readings, with_labels=False)
    assert list(map(len, again.edges.values())) == [15, 15]


def test_y_index_names_the_labelled_nodes():
    target = read(graph(y=torch.tensor([7, 9, 7]), y_index=torch.tensor([4, 0, 2]))).target
    assert target.split.nonzero().ravel().tolist() == [0, 2, 4]
    assert (target.labels.classes, target.labels.values[[4, 0]].tolist()) == (("7", "9"), [0, 1])


def test_a_trained_model_gets_only_the_attributes_that_it_had():
    readings = json.loads(json.dumps(read(ratings(time=STEPS), "link_prediction").readings))
    newer = ratings(time=STEPS, edge_attr=torch.ones(EDGES))
    raw = read(newer, "link_prediction", readings=readings, with_labels=False)
    assert raw.edges[RATES].time is not None and not raw.edge_tables


def test_a_run_of_format_1_gets_none_of_them():
    data = ratings(time=STEPS, edge_attr=torch.ones(EDGES), test_mask=STEPS > 20)
    options = ReadOptions(task="link_prediction", readings={"node_order": "file"})
    raw = migrate.reader(PygReader(data), options.readings).read(options)
    ((relation, edges),) = raw.edges.items()
    assert relation.name == "rated_by" and edges.time is edges.split is edges.row is None


def test_ignored_attributes():
    reader = PygReader(ratings(time=STEPS), ignore=["time"])
    raw = reader.read(ReadOptions(task="link_prediction"))
    assert raw.edges[RATES].time is None and "time (in data.ignore)" in raw.notes[-1]
    with pytest.raises(HeddleError, match="Did you mean 'time'"):
        replace(reader, ignore=["tme"]).read(ReadOptions())


def test_temporal_data():
    data = TemporalData(src=PAIRS[0], dst=PAIRS[1], t=STEPS, msg=torch.ones(EDGES, 3), y=STEPS)
    raw = read(data, "link_prediction")
    assert raw.edges[TO].time.tolist() == STEPS.tolist()
    assert raw.edge_tables["edges"].dense.shape == (EDGES, 3)


@pytest.mark.parametrize(
    "change",
    [
        {"edge_index": PAIRS.T}, {"edge_index": PAIRS.float()}, {"edge_index": PAIRS.numpy()},
        {"edge_index": PAIRS.tolist()}, {"y": Y.numpy()}, {"y": Y.tolist()}, {"y": Y[:, None]},
        {"edge_type": STEPS[None] % 2}, {"edge_type": torch.eye(2)[STEPS % 2]},
        {"x": np.ones((NODES, 2))}, {"x": torch.ones(NODES, 2).to_sparse()},
    ],
)  # fmt: skip
def test_odd_shapes_are_converted(change):
    plain = {"y": Y, "edge_type": STEPS % 2}
    raw, expected = read(graph(**(plain | change))), read(graph(**plain))
    assert torch.equal(assemble(raw).graph.source, assemble(expected).graph.source)
    assert raw.edges.keys() == expected.edges.keys()
    assert torch.equal(raw.target.labels.values, Y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edge_index": PAIRS + 0.5}, "edge_index must hold whole numbers"),
        ({"edge_index": torch.zeros(3, 5).long()}, r"shape \[2, edges\]. It has shape \[3, 5\]"),
        ({"edge_type": torch.ones(EDGES, 2)}, "edge_type must hold one number for each"),
        ({"y": ["a"] * NODES}, "y must be a tensor or an array of numbers"),
        ({"train_mask": torch.ones(3).bool()}, "train_mask must have one flag for each"),
        ({"test_idx": torch.tensor([NODES])}, "test_idx must hold positions below 20"),
    ],
)
def test_other_shapes_are_refused(change, message):
    with pytest.raises(HeddleError, match=message):
        read(graph(**({"y": Y} | change)))


@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
def test_any_attributes_give_a_graph_or_a_message():
    rng = np.random.default_rng(0)
    keys = """x y y_index time edge_time edge_index edge_type edge_attr edge_weight edge_label
        train_mask val_mask test_idx train_y train_idx edge_test_mask test_edge_index
        train_edge_index test_edge_type""".split()  # noqa: SIM905
    shapes = [(), (0,), (NODES,), (EDGES,), (NODES, 2), (EDGES, 2), (2, EDGES), (1, EDGES), (2, 0)]
    shapes += [(NODES, 0), (EDGES, 2, 2)]
    forms = [
        torch.tensor,
        np.asarray,
        np.ndarray.tolist,
        str,
        lambda a: a > 1,
        lambda a: a * np.nan,
    ]
    graphs = 0
    for _ in range(600):
        attributes = {
            key: forms[rng.integers(6)](rng.integers(0, 4, shapes[rng.integers(len(shapes))]))
            for key in rng.choice(keys, 3).tolist()
        }
        task = rng.choice(["auto", "link_prediction", "unsupervised", "edge_regression"])
        try:
            assemble(read((graph, ratings)[rng.integers(2)](**attributes), str(task)))
            graphs += 1
        except HeddleError:
            pass
    assert graphs > 200


@pytest.mark.parametrize(("key", "count"), [("y", NODES), ("edge_label", EDGES)])
def test_classes_of_minus_and_plus_one_are_refused_only_for_a_new_run(key, count):
    signs = torch.arange(count) % 2 * 2 - 1
    with pytest.raises(HeddleError, match=f"{key} holds -1 and .* only one class is left"):
        read(graph(**{key: signs}))
    trained = read(graph(**{key: (signs > 0).long()}))
    newer = read(graph(**{key: signs}), readings=trained.readings)
    assert newer.target.labels.classes == ("1",)


@pytest.mark.parametrize(("key", "count"), [("y", NODES), ("edge_label", EDGES)])
def test_a_value_in_no_split_is_no_class_except_in_an_earlier_run(key, count):
    row = torch.arange(count)
    masks = {"train_mask": row < 10, "test_mask": (row >= 10) & (row < 14)}
    data = graph(**{key: torch.where(row < 16, row % 2 + 1, 0)}, **masks)
    raw = read(data)
    for labels in (raw.target.labels, read(data, readings=raw.readings).target.labels):
        assert (labels.kind, labels.classes) == ("binary", ("1", "2"))
        assert torch.equal(labels.values[:14], row[:14] % 2)
    del raw.readings["classes_from_split"]
    earlier = read(data, readings=raw.readings)
    assert earlier.target.labels.classes == ("0", "1", "2")
    assert "classes_from_split" not in earlier.readings
