import random
import traceback
from copy import deepcopy
from pathlib import Path

import pytest
import yaml

import heddle
from heddle.ingest.spec.parse import load_spec, parse_spec
from heddle.ingest.spec.spec import EdgeSpec, ForecastSpec, NodeSpec, PredictSpec
from heddle.runtime.errors import HeddleError
from tests.specs import read

ENDS = {"src": {"type": "a", "column": "a"}, "dst": {"type": "b", "column": "b"}}
URL = "postgresql://me:hunter2@localhost/shop"


def source_of(top=None, **keys):
    return parse_spec({"edges": {"e": ENDS | keys}} | (top or {}), "spec", Path()).edges["e"].source


def test_file_and_database_keys_reach_the_source():
    keys = {
        "comment": "#",
        "short_rows": "pad",
        "sheet": "2024",
        "time_unit": "unix_s",
        "delimiter": "::",
    }
    source = source_of(file="e.csv", missing=["NA", None, -1], **keys)
    assert {key: getattr(source, key) for key in keys} == keys
    assert source.missing == ("NA", "null", "-1")
    assert source_of(file=["a.csv", "test.csv"]).parts == (("a.csv", ""), ("test.csv", ""))
    source = source_of({"database": "shop.sqlite"}, table="sales")
    assert (source.database, source.table, source.file) == ("shop.sqlite", "sales", "sales")
    url = "postgresql://me@localhost/shop"
    source = source_of({"database": "shop.sqlite"}, query="SELECT 1", database=url)
    assert (source.database, source.query, source.file) == (url, "SELECT 1", "the query of edges.e")
    with pytest.raises(HeddleError, match="holds a password"):
        source_of({"database": URL}, table="t")
    assert source_of({"database": URL}, file="e.csv").database is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "edges.e.file: this key needs a value"),
        ({"table": "t"}, "edges.e.table: name the `database`"),
        ({"file": "f", "query": "q"}, "only one of `file` and `query`"),
        ({"file": {"trian": "f"}}, "edges.e.file: 'trian' is not allowed. Did you mean 'train'"),
        ({"file": "f", "comment": None}, 'Write "#" in quotes'),
        ({"file": "f", "header": "maybe"}, "edges.e.header: expected true or false, not 'maybe'"),
        ({"file": "f", "time": {"form": "a"}}, "edges.e.time.form: there is no such key"),
        ({"file": "f", "features": ["x"]}, "edges.e.features: expected a mapping"),
        (
            {"file": "f", "features": {"x": {"type": "text", "separator": ","}}},
            "x.separator: this key goes",
        ),
    ],
)
def test_mistakes_name_their_key(keys, message):
    with pytest.raises(HeddleError, match=message):
        source_of(**keys)


@pytest.mark.parametrize(
    "text",
    [
        f"database:{URL}",
        f"database: {URL}\nedges: {{e: {{table: t}}}}",
        f"database: '{URL}",
        f"database: {URL}: x",
        f"nodes: {URL}",
        f"{{database:{URL}, x: 1, database:{URL}}}",
        f"edges: {{e: {{file: {URL}}}}}",
    ],
)
def test_no_message_shows_a_url(tmp_path, text):
    (tmp_path / "graph.yaml").write_text(text)
    with pytest.raises(HeddleError) as caught:
        load_spec(tmp_path)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_specs_that_differ_do_not_share_a_cached_graph(tmp_path):
    (tmp_path / "e.csv").write_text("a,b\n1,2\n")
    table = ENDS | {"file": tmp_path / "e.csv"}
    specs = [{"nodes": {"a": {"embedding": e}}, "edges": {"e": table}} for e in (None, True, False)]
    for keys in ({"where": {"a": 1}}, {"where": {"a": {"not": 1}}}, {"where": {"b": 1}}):
        specs.append({"edges": {"e": table | keys}})
    specs += [{"edges": {"e": table | {"features": {name: "numeric"}}}} for name in "ab"]
    assert len({str(heddle.load_graph(spec).inputs()) for spec in specs}) == len(specs)


SPEC = yaml.safe_load("""
nodes:
  user: {file: users.csv, id: id, features: {age: numeric, born: date}, where: {age: {above: 0}}}
  sale: {file: sales.csv, id: id, time: {from: item}}
  item: {file: items.csv, id: id, time: t, features: {tags: {type: tags, separator: ' '}}}
edges:
  bought:
    {file: sales.csv, src: {type: user, column: user}, dst: {type: item, column: item}, time: t,
     features: {n: numeric, kind: category}}
  of: {file: sales.csv, src: {type: sale, column: id}, dst: {type: item, column: item}}
""")
QUESTIONS = yaml.safe_load("""
- {node: user, forecast: {of: bought, aggregate: sum, column: n, where: {tags: a b}}, horizon: 3d}
- {node: user, file: labels.csv, id: id, time: t, column: y, horizon: 2d}
- {node: sale, column: y, split: {by: time}}
- {node: user, column: y}
- {edge: bought, horizon: 3d, split: {by: time, test: '2024-01-20'}}
- {edge: bought, column: n, type: numeric}
""")
KEYS = [
    field.alias or name
    for model in (NodeSpec, EdgeSpec, PredictSpec, ForecastSpec)
    for name, field in model.model_fields.items()
    if name != "database"
]
VALUES = [
    None, "", "x", "\0", 0, 3, -1, 1e300, "nan", True, [], [[]], {}, "id", "t", "n", "y", "kind",
    "user", "item", "bought", "all", "random", "tags", "date", "vector", "text", "mean", "drop",
    "1d", "999999d", "2024-01-10", "sales.csv", "empty.csv", ["user", "item"], {"from": "item"},
    {"n": {"above": 1}}, {"t": {"below": "2024-01-03"}}, {"id": {"not": None}}, {"t": "date"},
    {"by": "time", "per": "src"}, {"train": "sales.csv"}, {"min_degree": 2},
]  # fmt: skip


@pytest.mark.parametrize("seed", range(6))
def test_a_mangled_spec_gives_a_graph_or_a_message(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    header = "id,user,item,t,n,y,kind,age,born,tags\n"
    rows = [
        f"{i},{i % 7},{i},2024-01-{i + 1:02},{i % 4},{i % 2},k{i % 3},{i + 1},1990-01-01,a b\n"
        for i in range(28)
    ]
    for name in ("users", "sales", "items", "labels", "empty"):
        Path(f"{name}.csv").write_text(header + "".join(rows) * (name != "empty"))
    draw, whole = random.Random(seed), SPEC | {"predict": QUESTIONS[seed % len(QUESTIONS)]}
    assert read(whole).target is not None
    for _ in range(40):
        spec = parent = deepcopy(whole)
        key = draw.choice([*parent, "predict"])
        while isinstance(parent[key], dict) and draw.random() < 0.9:
            parent, key = parent[key], draw.choice(list(parent[key]))
        parent[draw.choice([key, draw.choice(KEYS)])] = draw.choice(VALUES)
        try:
            assert read(spec, history=True, relative_dates=True).nodes
        except HeddleError as error:
            assert str(error)
