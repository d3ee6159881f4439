import random
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from heddle.data.dataset import TEST, TRAIN, VALID
from heddle.dataset.assemble import assemble
from heddle.ingest.spec.parse import load_spec, parse_spec
from heddle.runtime.errors import HeddleError
from tests.helpers import tensors_in
from tests.shop import SPEC, shop_frames, write_shop
from tests.specs import named_edges, read


def people(columns, node=None, edge=None, predict=None, links=None):
    """A graph of one node table with ids a, b, c, ..., and links within it."""
    ids = [chr(97 + i) for i in range(len(next(iter(columns.values()))))]
    ends = {key: {"type": "person", "column": key} for key in ("src", "dst")}
    links = pd.DataFrame(links or {"src": ["a"], "dst": ["b"]})
    table = pd.DataFrame({"id": ids} | columns)
    return read(
        {
            "nodes": {"person": {"file": table, "id": "id"} | (node or {})},
            "edges": {"knows": {"file": links} | ends | (edge or {})},
            "predict": predict and {"node": "person", "column": "y"} | predict,
        }
    )


def test_several_columns_lists_and_relations_in_one_edge_table():
    links = {
        "src": ["a", "b", None],
        "x": ["u|v", None, "u"],
        "z": ["w", "u", "u"],
        "r": list("ppq"),
    }
    dst = {"type": "thing", "column": ["x", "z"], "separator": "|"}
    raw = people({"n": [1, 2]}, edge={"dst": dst, "relation": "r"}, links=links)
    assert named_edges(raw) == [(s, "knows:p", d) for s, d in ("au", "av", "aw", "bu")]
    assert raw.notes == ("edges.knows: 1 rows have an empty end, so they are no edge.",)


def test_dangling_edges_are_refused_dropped_or_added():
    links = {"src": ["a", "b"], "dst": ["b", "zz"]}
    with pytest.raises(
        HeddleError, match=r"row 2, column 'dst': the person id 'zz'.*dangling: drop"
    ):
        people({"n": [1, 2]}, links=links)
    dropped = people({"n": [1, 2]}, edge={"dangling": "drop"}, links=links)
    assert named_edges(dropped) == [("a", "knows", "b")] and "dropped 1 edges" in dropped.notes[0]
    added = people({"n": [1, 2]}, {"features": {"n": "numeric"}}, {"dangling": "add"}, links=links)
    assert ("b", "knows", "zz") in named_edges(added) and "Added 1 person" in added.notes[0]
    assert added.nodes["person"].dense[2].tolist() == [0]


@pytest.mark.parametrize(("keep", "boss"), [("first", "x"), ("last", "z")])
def test_repeated_ids_are_refused_or_dropped_with_their_foreign_keys(keep, boss):
    table = pd.DataFrame({"id": list("aba"), "boss": list("xyz")})
    ends = {"src": {"type": "person", "column": "id"}, "dst": {"type": "boss", "column": "boss"}}
    spec = {
        "nodes": {"person": {"file": table, "id": "id"}},
        "edges": {"has": {"file": table} | ends},
    }
    with pytest.raises(HeddleError, match=r"row 3.*'a' is repeated from.*row 1.*duplicates: first"):
        read(spec)
    spec["nodes"]["person"]["duplicates"] = keep
    assert named_edges(read(spec)) == [("a", "has", boss), ("b", "has", "y")]
    assert "dropped 1 rows" in read(spec).notes[0]


def test_empty_cells_are_imputed_from_training_rows_and_marked():
    columns = {
        "n": [1, 2, 3, None, 1e30, None],
        "c": ["x", "y", "x", None, "new", None],
        "y": list("pqpqpq"),
        "fold": ["train", "Train", " TRAINING", "train", "val", "test"],
    }
    node = {"features": {"n": "numeric", "c": "category"}}
    dense = people(columns, node, predict={"split": "fold"}).nodes["person"].dense
    one = np.arcsinh(1.35)
    # c is empty, x or y; then n, and n's marker.
    expected = [
        [0, 1, 0, -one, 0], [0, 0, 1, 0, 0], [0, 1, 0, one, 0],
        [1, 0, 0, 0, 1], [0, 0, 0, 8, 0], [1, 0, 0, 0, 1],
    ]  # fmt: skip
    np.testing.assert_allclose(dense, expected, rtol=1e-6)


def test_held_out_rows_do_not_reach_the_encoders(tmp_path):
    spec, frames = deepcopy(SPEC), shop_frames()
    frames["customers.csv"]["note"] = "plain words"
    spec["nodes"]["customer"]["features"]["note"] = "text"
    before = read(write_shop(tmp_path, frames, spec))
    held_out = before.target.split.numpy() != TRAIN
    changed = [1e6, "Mars", "1999-01-01", "secret words"]
    frames["customers.csv"].loc[held_out, ["age", "country", "joined", "note"]] = changed
    after = read(write_shop(tmp_path, frames, spec))
    assert after.encoders == before.encoders
    assert not torch.equal(after.nodes["customer"].dense, before.nodes["customer"].dense)


def test_text_and_tags_are_token_bags():
    columns = {"t": ["Red red apple!", "red APPLE, once", None], "g": [["u"], [], ["u", "v"]]}
    raw = people(columns, {"features": {"t": "text", "g": "tags"}})
    assert [s["vocabulary"] for s in raw.encoders["person"]] == [["u", "v"], ["apple", "red"]]
    bags = raw.nodes["person"].tokens
    assert (bags.ptr.tolist(), bags.tokens.tolist()) == ([0, 3, 5, 7], [0, 2, 3, 2, 3, 0, 1])
    assert bags.weights.tolist() == pytest.approx([1] + [0.5**0.5] * 6)


def test_vectors(tmp_path):
    np.save(tmp_path / "v.npy", np.array([[1, 2], [3, 4]]))
    for cells, kind in [
        ([[1.0, 2.0], [3.0, 4.0]], "vector"),
        (["[1, 2]", "[3.0 4e0]"], "vector"),
        ([0, 0], {"type": "vector", "file": tmp_path / "v.npy"}),
    ]:
        dense = people({"v": cells}, {"features": {"v": kind}}).nodes["person"].dense
        assert dense.tolist() == [[1, 2], [3, 4]]
    for cells, message in [
        (["1 2", "1 2", "1"], "row 3.*has 1 values"),
        (["1", "x"], "row 2.*finite"),
    ]:
        with pytest.raises(HeddleError, match=message):
            people({"v": cells}, {"features": {"v": "vector"}})
    with pytest.raises(HeddleError, match="has 2 rows"):
        people({"v": [0, 0, 0]}, {"features": {"v": kind}})


def test_embeddings_by_degree_and_degrees_as_features():
    node, links = (
        {"embedding": {"min_degree": 2}, "degrees": True},
        {"src": ["b", "b"], "dst": ["a", "c"]},
    )
    (features,) = assemble(people({"n": [1, 2, 3]}, node, links=links)).features
    assert features.embedding_rows.tolist() == [-1, 0, -1]
    np.testing.assert_allclose(features.dense.expm1(), [[1, 0], [0, 2], [1, 0]], rtol=1e-6)
    (bare,) = assemble(people({"n": [1, 2]}, {"embedding": False})).features
    assert bare.embedding_rows is None and bare.dense.tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("labels", "kind", "classes"),
    [
        (["x", "y", "z", None], "multiclass", ("x", "y", "z")),
        (["yes", "yes", "yes", "no"], "binary", ("no", "yes")),
        (["ok", "ok", "fraud", "ok"], "binary", ("ok", "fraud")),
        ([0, 1, 2, 1], "multiclass", ("0", "1", "2")),
        ([0.5, 1, 7, None], "regression", ()),
        ([["x"], ["x", "y"], [], None], "multilabel", ("x", "y")),
    ],
)
def test_plain_label_types_are_inferred_and_empty_labels_unused(labels, kind, classes):
    raw = people({"y": labels, "fold": ["train"] * 4}, predict={"split": "fold"})
    assert (raw.target.labels.kind, raw.target.labels.classes) == (kind, classes)
    assert raw.target.split.tolist() == [TRAIN * (label is not None) for label in labels]
    assert any("is taken as" in note for note in raw.notes)


@pytest.mark.parametrize(
    ("labels", "fold", "message"),
    [
        ([1, 3, 5], ["train"] * 3, "classes or amounts"),
        (["a|b", "a", "c"], ["train"] * 3, "several labels"),
        (["a", "b", "c"], ["test"] * 3, "the train split is empty"),
        (["a", "b", None], ["train", "train", "valid"], "row 3.*valid split is empty"),
        (["a", "b", "c"], ["train", "tset", None], "row 2, column 'fold': 'tset' is not a split"),
    ],
)
def test_unclear_labels_and_splits_are_refused(labels, fold, message):
    with pytest.raises(HeddleError, match=message):
        people({"y": labels, "fold": fold}, predict={"split": "fold"})


def test_a_random_split_is_stratified_at_half_a_percent(tmp_path):
    frames = shop_frames(4000)
    frames["customers.csv"]["segment"] = np.arange(4000) % 200 == 0
    target = read(write_shop(tmp_path, frames)).target
    positives = target.split[target.labels.values == 1].bincount()
    assert positives[[TRAIN, VALID, TEST]].tolist() == [16, 2, 2]
    assert target.split.bincount().tolist() == [0, 3200, 400, 400]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("age: numeric", "Segment: category", "features.Segment.*is the label"),
        ("file: orders.csv", "file: customers.csv\n    relation: segment", "bought.*is the label"),
        ("age: numeric", "age: numerc", "features.age.*Did you mean 'numeric'"),
        ("features:", "featurs:", "customer.featurs: there is no such key. Did you mean"),
        ("type: customer", "type: Customers", "Did you mean 'customer'"),
        ("file: orders.csv", "file: order.csv", "Did you mean 'orders.csv'"),
        ("age: numeric", "country: text", "line 7: the key 'country' is repeated"),
        ("  bought:", "\tbought:", "not valid YAML.*spaces"),
        ("predict:", "x: " + "[" * 5000 + "\npredict:", "limit of 16 levels"),
        ("predict:", "#" * 1_100_000 + "\npredict:", "1 MiB"),
        ("predict:", "x: &x [*x]\npredict:", "expands past"),
        (
            "predict:",
            "a0: &a0 1\n"
            + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9))
            + "predict:",
            "expands past",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_in_the_spec(tmp_path, old, new, message):
    path = write_shop(tmp_path)
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(HeddleError, match=message):
        read(path)


def test_yaml_values_stay_text(tmp_path):
    ends = "src: {type: no, column: 007}, dst: {type: 1.0, column: 2020-01-01}"
    (tmp_path / "graph.yaml").write_text(
        f"edges: {{on: {{file: e.csv, {ends}}}}}", encoding="utf-16"
    )
    edge = load_spec(tmp_path).edges["on"]
    assert (edge.src.type, edge.dst.type) == ("no", "1.0")
    assert edge.src.columns + edge.dst.columns == ("007", "2020-01-01")


@pytest.mark.parametrize("seed", range(10))
def test_a_mangled_spec_parses_as_its_yaml_does_or_gets_a_message(tmp_path, seed):
    draw, junk = random.Random(seed), [None, "", "x", 3, True, [], ["a"], [[]], {}, {"type": "x"}]

    def outcome(parse):
        try:
            return parse()
        except HeddleError as error:
            return str(error).split(": ")[1]  # The key that the message names.

    for _ in range(20):
        spec = parent = deepcopy(SPEC)
        key = draw.choice(list(parent))
        while isinstance(parent[key], dict) and draw.random() < 0.8:
            parent, key = parent[key], draw.choice(list(parent[key]))
        parent[draw.choice([key, key, "header", "separator", "embedding"])] = draw.choice(junk)
        path = tmp_path / "graph.yaml"
        path.write_text(yaml.safe_dump(spec, sort_keys=False).replace(": true", ": 'True'"))
        from_file = outcome(lambda path=path: load_spec(path))
        assert from_file == outcome(lambda s=spec, p=path: parse_spec(s, str(p), tmp_path))


def test_frames_give_the_same_graph_as_files(tmp_path):
    spec, frames = deepcopy(SPEC), shop_frames()
    for entry in (*spec["nodes"].values(), *spec["edges"].values()):
        entry["file"] = frames[entry["file"]]
    a, b = assemble(read(spec)), assemble(read(write_shop(tmp_path)))
    assert a.ids == b.ids
    assert all(torch.equal(*pair) for pair in zip(tensors_in(a), tensors_in(b), strict=True))
