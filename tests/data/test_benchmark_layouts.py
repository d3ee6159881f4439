"""Triples with times or marks of truth, and an edge's label in PyG's `y`."""

import pytest
import torch

from heddle.dataset.readers.triples import TriplesReader
from heddle.ingest.read_options import ReadOptions
from heddle.runtime.errors import HeddleError
from tests.specs import named_edges, read


def triples(folder, options=None, **files):
    for name, text in files.items():
        (folder / f"{name}.txt").write_text(
            text.replace(" ", "\t").replace(";", "\n") + "\n", "utf-8"
        )
    return TriplesReader(folder).read(options or ReadOptions())


@pytest.mark.parametrize(
    ("header", "train", "no"),
    [("", "", "-1"), ("", " 1", "0"), ("head relation tail label;", " 1", "-1"),
     ("h r t y;", " true", "False"), ("s p o verdict;", " 1", "-1")],
)  # fmt: skip
def test_false_triples_are_no_edges(tmp_path, header, train, no):
    raw = triples(tmp_path, train=f"{header}a r b{train}", test=f"{header}b r a {no};a r c 1")
    assert named_edges(raw) == [("a", "r", "b"), ("a", "r", "c")]


def test_a_padded_title_and_a_spreadsheets_signs(tmp_path):
    raw = triples(tmp_path, train="Facts   ;h r t label;a r b 1.0;a r c (1);b r c \u22121")
    assert named_edges(raw) == [("a", "r", "b")]


def test_a_label_that_is_no_mark_is_refused(tmp_path):
    with pytest.raises(HeddleError, match=r"column of labels holds '0\.7'"):
        triples(tmp_path, train="head relation tail label;a r b 0.7")


@pytest.mark.parametrize(
    ("train", "test", "times"),
    [("a r b 0 0;a r b 24 0", "b r c 48 0", [0, 24, 48]),
     ("a r b 0;a r b 1", "b r c 2", [0, 1, 2]),
     ("date h r t;1970-01-02 a r b", "date h r t;1970-01-03 b r c", [86_400, 172_800])],
)  # fmt: skip
def test_dated_triples_keep_their_times(tmp_path, train, test, times):
    raw = triples(tmp_path, train=train, test=test)
    again = triples(tmp_path, ReadOptions(encoders={}, readings=raw.readings))
    for found in (raw, again):
        assert [edges.time.tolist() for edges in found.edges.values()] == [times]


def test_numbers_that_need_not_be_times_are_refused(tmp_path):
    with pytest.raises(HeddleError, match=r"fourth column.*`time: 3`"):
        triples(tmp_path, train="a r b 0.9;a r c 0.2", test="b r c 0.5")


@pytest.mark.parametrize("hetero", [True, False])
def test_a_y_with_a_row_for_each_edge_is_their_label(hetero):
    pyg = pytest.importorskip("torch_geometric.data")
    data = pyg.HeteroData() if hetero else pyg.Data()
    nodes, edges = (data["n"], data["n", "to", "n"]) if hetero else (data, data)
    nodes.num_nodes, edges.y = 3, torch.tensor([0, 1, 1, 0])
    edges.edge_index = torch.tensor([[0, 0, 1, 1], [1, 2, 1, 2]])
    raw = read(data)
    assert [found.label.tolist() for found in raw.edges.values()] == [[0, 1, 1, 0]]
    assert read(data, encoders={}, readings=raw.readings).target.labels.classes == ("0", "1")


def test_rounded_entities_are_refused_but_an_amount_may_be_a_tail(tmp_path):
    for text in ("a r b;5.40002E+12 r b", "a r 5.40002E+12;b r 5.40003E+12;a r b"):
        with pytest.raises(HeddleError, match="lost its last digits"):
            triples(tmp_path, train=text)
    raw = triples(tmp_path, train="earth mass 5.9E+24;earth orbits sun")
    assert ("earth", "mass", "5.9E+24") in named_edges(raw)
