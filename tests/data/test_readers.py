import gzip
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch_geometric.data import Data, HeteroData

from heddle.config import compose
from heddle.dataset import store
from heddle.dataset.assemble import assemble
from heddle.dataset.load import load_dataset
from heddle.dataset.readers.pyg import PygReader
from heddle.dataset.readers.rdf import LabelFiles
from heddle.dataset.readers.registry import DataSettings, open_reader
from heddle.dataset.readers.synthetic import SHAPES, SyntheticReader
from heddle.dataset.readers.tables import WORDNET
from heddle.dataset.readers.triples import TriplesReader
from heddle.ingest.read_options import ReadOptions
from heddle.models.base import ModelShape
from heddle.models.registry import build_model
from heddle.runtime.errors import HeddleError
from tests.graphs import random_dataset
from tests.helpers import tensors_in
from tests.shop import write_shop

TURTLE = """@prefix a: <http://a.org/> . @prefix b: <http://b.org/> .
a:x a:name "X"@en ; b:name "X" ; a:knows a:y, a:y, [ a:name "anonymous" ] .
"""


def load(**settings):
    settings = DataSettings(**settings)
    return load_dataset(open_reader(settings), settings)


def same(a, b):
    return all(torch.equal(*pair) for pair in zip(tensors_in(a), tensors_in(b), strict=True))


def rdf(folder, turtle=TURTLE, labels="http://a.org/x\tp\n<http://a.org/y>\tq\n", **settings):
    (folder / "g.ttl.gz").write_bytes(gzip.compress(turtle.encode()))
    (folder / "train.tsv").write_text("iri\tlabel\n" + labels)
    files = LabelFiles(train="train.tsv", id="iri", column="label")
    return load(kind="rdf", path=str(folder), labels=files, **settings)


def test_rdf_keeps_full_iris_and_finds_its_labels(tmp_path):
    dataset = rdf(tmp_path)
    counts = zip(dataset.graph.relations, dataset.graph.edge_counts, strict=True)
    assert {r.name: n for r, n in counts if not r.reverse} == {
        "http://a.org/knows": 2,
        "http://a.org/name": 2,
        "http://b.org/name": 1,
    }
    ids = ['"X"', '"X"@en', '"anonymous"', "_:b0", "http://a.org/x", "http://a.org/y"]
    assert dataset.ids_of("entity").to_pylist() == ids
    assert dataset.examples.split.tolist() == [0, 0, 0, 0, 1, 1]
    assert dataset.examples.labels.values[4:].tolist() == [0, 1]


def test_n_triples(tmp_path):
    (tmp_path / "g.nt").write_text('<a:x> <a:p> "1" .\n_:n <a:p> <a:x> .\n', encoding="utf-8-sig")
    assert load(kind="rdf", path=str(tmp_path / "g.nt")).graph.edge_counts == (2, 2)


@pytest.mark.parametrize(
    "text",
    ["a,1\tr\tb\n", '"a,1"\t"r"\t"b"\n', "a,1\tr\tb\t\n", "Tail\tHead\tRelation\nb\ta,1\tr\n"],
)
def test_triples_as_people_save_them(tmp_path, text):
    (tmp_path / "train.txt").write_text(text)
    raw = TriplesReader(tmp_path).read(ReadOptions())
    ((relation, edges),) = raw.edges.items()
    assert raw.nodes["entity"].ids.to_pylist() == ["a,1", "b"]
    assert (edges.src.tolist(), relation.name, edges.dst.tolist()) == ([0], "r", [1])


def test_rdf_faults(tmp_path):
    with pytest.raises(HeddleError, match=r"not valid Turtle.*line 3"):
        rdf(tmp_path, TURTLE + "a:x a:y .")
    with pytest.raises(HeddleError, match=r"train.tsv, row 2, column 'iri'.*not in the graph"):
        rdf(tmp_path, labels="http://a.org/z\tp\n")
    with pytest.raises(HeddleError, match=r"row 3.*labelled twice"):
        rdf(tmp_path, labels="http://a.org/x\tp\nhttp://a.org/x\tq\n")
    with pytest.raises(HeddleError, match=r"letter case.*data.labels.literal_classes=true"):
        rdf(tmp_path, labels="http://a.org/x\tp\nhttp://a.org/y\tP\n")
    leaky = TURTLE + 'a:x a:group "p" . a:y a:group "q" .'
    with pytest.raises(HeddleError, match=r"drop_relations=\[http://a.org/group\]"):
        rdf(tmp_path, leaky)
    assert len(rdf(tmp_path, leaky, drop_relations=["http://a.org/group"]).graph.relations) == 6
    with pytest.raises(HeddleError, match="no relation 'group'"):
        rdf(tmp_path, drop_relations=["group"])


def test_hetero_data_gets_only_the_reverses_that_it_lacks():
    data, pairs = HeteroData(), torch.tensor([[0, 1, 1], [2, 0, 1]])
    data["a"].x, data["a"].y = torch.ones(2, 3), torch.tensor([5, -1])
    data["a"].train_mask, data["b"].num_nodes = torch.tensor([True, True]), 3
    data["a", "to", "b"].edge_index, data["b", "to", "a"].edge_index = pairs, pairs.flip(0)
    data["b", "next", "b"].edge_index = pairs
    dataset = assemble(PygReader(data).read(ReadOptions()))
    assert list(map(str, dataset.graph.relations)) == [
        "a -to-> b", "b -next-> b", "b -next-> b (reversed)", "b -to-> a",
    ]  # fmt: skip
    assert dataset.examples.split.tolist() == [1, 0]
    assert [f.num_embeddings for f in dataset.features] == [0, 3]


def test_data_with_edge_types_and_with_a_bad_index():
    data = Data(
        edge_index=torch.tensor([[0, 1], [1, 2]]), edge_type=torch.tensor([4, 0]), num_nodes=3
    )
    edges = PygReader(data).read(ReadOptions()).edges
    assert {r.name: e.src.tolist() for r, e in edges.items()} == {"to:0": [1], "to:4": [0]}
    data.num_nodes = 2
    with pytest.raises(HeddleError, match="node that is absent"):
        PygReader(data).read(ReadOptions())


def test_a_pyg_data_set_by_name():
    graph = load(kind="pyg", name="KarateClub").graph
    assert (graph.num_nodes, graph.edge_counts) == (34, (156,))
    with pytest.raises(HeddleError, match="Did you mean 'KarateClub'"):
        load(kind="pyg", name="KarateKlub")


def test_the_bundled_graph():
    dataset = load(kind="wordnet")
    graph = dataset.graph
    assert (graph.node_counts[graph.node_types.index("verb")], len(graph.relations)) == (13_767, 24)
    assert len(dataset.examples.labels.classes) == 15
    assert sum(path.stat().st_size for path in WORDNET.parent.iterdir()) < 2_000_000
    assert "Princeton University" in (WORDNET.parent / "LICENSE").read_text()


def test_synthetic_graphs_are_seeded_and_heavy_tailed():
    first, second = (assemble(SyntheticReader("kg", 0.01).read(ReadOptions())) for _ in range(2))
    assert same(first, second) and len(first.graph.relations) == 256
    degrees = first.graph.in_degree(torch.arange(5000)).float()
    assert degrees.mean() == pytest.approx(20, abs=0.1) and degrees.max() > 1000
    assert sum(size for size, *_ in SHAPES["kg"].edges.values()) == 5_000_000


def test_the_ogbn_mag_experiment_builds_ogbs_model():
    settings = compose({"experiment": "ogbn_mag", "data": "synthetic", "data.name": "mag_embed"})
    raw = SyntheticReader("mag_embed", 1e-4).read(ReadOptions())
    small = assemble(raw, symmetric=settings.data.symmetric)
    shape = ModelShape.of(small, 349)
    inputs = tuple(
        replace(inputs, embeddings=inputs.embeddings and SHAPES["mag"].nodes[name])
        for name, inputs in zip(small.graph.node_types, shape.inputs, strict=True)
    )
    with torch.device("meta"):
        model = build_model(settings.model, replace(shape, inputs=inputs))
    assert sum(p.numel() for p in model.parameters()) == 154_366_772
    assert sum(p.numel() for p in model.layers.parameters()) == 337_460


class CountingBuilder:
    builds = 0

    def __call__(self):
        self.builds += 1
        return random_dataset()


def test_runs_that_start_together_build_once(tmp_path):
    build = CountingBuilder()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: store.cached(tmp_path, "key", build), range(4)))
    assert build.builds == 1 and all(same(result, random_dataset()) for result in results)


@pytest.mark.parametrize("name", ["3.npy", "dataset.json", "digests.json"])
@pytest.mark.parametrize("damage", ["flip", "truncate", "remove"])
def test_a_damaged_entry_is_rebuilt(tmp_path, name, damage):
    build = CountingBuilder()
    store.cached(tmp_path, "key", build)
    path = tmp_path / "key" / name
    content = path.read_bytes()
    path.unlink()
    if damage != "remove":
        path.write_bytes(content[:-3] + (b"\x7f\x7f\x7f" if damage == "flip" else b""))
    assert same(store.cached(tmp_path, "key", build), random_dataset()) and build.builds == 2


def test_a_changed_file_or_setting_is_never_served_stale(tmp_path):
    path, table = str(write_shop(tmp_path)), tmp_path / "products.csv"
    before, stamp = load(kind="tables", path=path), table.stat()
    assert not torch.equal(
        load(kind="tables", path=path, split_seed=1).examples.split, before.examples.split
    )
    table.write_text(table.read_text().replace("m6", "m9"))
    os.utime(table, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert "m9" in load(kind="tables", path=path).ids_of("maker").to_pylist()
