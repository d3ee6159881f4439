"""`heddle-predict explain=...`: its tables and its page."""

import csv
from html.parser import HTMLParser
from itertools import combinations

import pandas as pd
import pyarrow.parquet as pq
import pytest
import yaml

import heddle
from heddle.predict.explain import drawing
from heddle.predict.explain.page import write_page
from heddle.predict.explain.reasons import Explanation, NamedEdge, Node, Reason
from heddle.predict.explain.table import as_table
from tests.commands import command, quick

MARKUP = '"></div></svg><script>alert(1)</script><img src=x>{{7*7}}'
FORMULA = "=1+1"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.text += text


def trained(folder, predict):
    users = pd.DataFrame({"id": [f"00{n}" for n in range(20)], "group": [MARKUP, FORMULA] * 10})
    items = pd.DataFrame({"id": [MARKUP, FORMULA, "c", "d"], MARKUP: [FORMULA, MARKUP] * 2})
    sales = pd.DataFrame(
        {"user": [*users.id] * 2, "item": [MARKUP, "c"] * 10 + [FORMULA, "d"] * 10}
    )
    for name, frame in (("users", users), ("items", items), ("sales", sales)):
        frame.to_csv(folder / f"{name}.csv", index=False)
    ends = {end: {"type": name, "column": name} for end, name in (("src", "user"), ("dst", "item"))}
    nodes = {
        "user": {"file": "users.csv", "id": "id"},
        "item": {"file": "items.csv", "id": "id", "features": {MARKUP: "category"}},
    }
    spec = {"nodes": nodes, "edges": {"bought": {"file": "sales.csv", **ends}}, "predict": predict}
    (folder / "graph.yaml").write_text(yaml.safe_dump(spec))
    command("train", *quick(folder / "graph.yaml"), "run_dir=run", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("explain"), {"node": "user", "column": "group"})


def explain(folder, *keys, **options):
    return command("predict", "run_dir=run", *keys, cwd=folder, **options)


def test_the_command_writes_what_the_run_returns(folder):
    written = explain(folder, "explain=[000,001]", "top=3").stdout.strip()
    assert written.endswith("reasons.parquet")
    table = pq.read_table(folder / written)
    assert table.equals(heddle.Run(folder / "run").explain(["000", "001"], top=3))
    assert table["id"].to_pylist() == ["000"] * 3 + ["001"] * 3
    assert " ".join(table.column_names[:8]) == "id kind src relation dst column value effect"


def test_users_text_stays_text(folder):
    for name in ("why.html", "why.csv"):
        explain(folder, "explain=[000]", "top=100", f"output={name}")
    page = Page(folder / "why.html")
    assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert f"{MARKUP} of item {FORMULA}" in page.text
    assert "for user 000 at" in page.text and "foreignobject" in page.tags
    with (folder / "why.csv").open() as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert f"'{FORMULA}" in cells and FORMULA not in cells


@pytest.mark.parametrize("suffix", [".html", ".csv", ".parquet"])
def test_only_an_earlier_output_is_replaced(folder, suffix):
    path = folder / f"again{suffix}"
    explain(folder, "explain=[000]", f"output={path}")
    first = path.read_bytes()
    explain(folder, "explain=[001]", f"output={path}")
    assert path.read_bytes() != first
    path.write_text("<!doctype html>\n<p>Mine.</p>")
    refusal = explain(folder, "explain=[000]", f"output={path}", status=2).stderr
    assert "replaced only with overwrite=true" in refusal and "Mine." in path.read_text()


def test_ids_choose_among_pairs(tmp_path):
    trained(tmp_path, {"edge": "bought"})
    (tmp_path / "pairs.csv").write_text("user,item\n000,c\n001,d\n001,c\n")
    for ids, targets in (("[]", "cdc"), ("[001]", "dc")):
        explain(tmp_path, f"explain={ids}", "pairs=pairs.csv", "top=1", "output=why.parquet")
        assert pq.read_table(tmp_path / "why.parquet")["target"].to_pylist() == list(targets)
    refused = explain(tmp_path, "explain=[002]", "pairs=pairs.csv", status=2)
    assert "none of the pairs" in refused.stderr


def test_paths_are_shown(tmp_path):
    ann, bob, eve, acme = (Node("entity", name) for name in ("ann", "bob", "eve", "acme"))
    chains = [
        [NamedEdge(ann, "knows", bob), NamedEdge(bob, "works_at", acme)],
        [
            NamedEdge(eve, "manages", ann),
            NamedEdge(eve, "knows", bob),
            NamedEdge(bob, "works_at", acme),
        ],
        [NamedEdge(ann, "visited", acme)],
    ]
    reasons = [Reason.of_path(ann, chain, 3.0 - at) for at, chain in enumerate(chains)]
    found = Explanation(ann, acme, "works_at", None, None, 4.0, None, reasons)
    row = as_table([found]).to_pylist()[1]
    assert (row["kind"], row["src"], row["dst"], row["effect"]) == ("path", "ann", "acme", 2.0)
    assert row["value"] == "ann <-manages- eve -knows-> bob -works_at-> acme"
    write_page(tmp_path / "why.html", [found])
    assert row["value"] in Page(tmp_path / "why.html").text
    drawn = drawing.drawing_of(found)
    assert len(drawn.boxes) == 4 and len(drawn.arrows) == 5
    for a, b in combinations(drawn.boxes, 2):
        assert abs(a.x - b.x) > drawing.WIDTH or a.y + a.height < b.y or b.y + b.height < a.y
