import dataclasses
import inspect
import json
import os
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.nn import conv

import heddle
from heddle import models, testing
from heddle.config import group_options
from heddle.data.dataset import RawGraph, RawNodes
from heddle.data.graph import Edges, Relation
from heddle.dataset.assemble import assemble
from heddle.models.bipartite import takes_edges
from heddle.models.registry import MODELS
from heddle.tasks.registry import TASKS
from tests.graphs import pipeline_of
from tests.helpers import ROOT, python
from tests.models.test_pyg_layers import ACCEPTED
from tests.shop import write_shop

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def blocks(page):
    return re.findall(r"```(python|sh)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def table(page, header):
    """The cells of each row of the table whose header starts so."""
    rows = (ROOT / "docs" / page).read_text().split(f"\n| {header} |")[1].split("\n\n")[0]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows.splitlines()[2:]]


def names_in(cell):
    return re.findall(r"`(\w+)`", cell)


@pytest.mark.slow
def test_the_tutorial_runs_as_written(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, code in blocks("own-data.md"):
        command = [sys.executable, "-c", code] if language == "python" else ["sh", "-ec", code]
        result = subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
    today, june, scores = (
        pd.read_csv(tmp_path / f"{name}.csv", dtype={"id": str})
        for name in ("today", "june", "scores")
    )
    assert len(today) == 600 and june.id.tolist() == ["0001", "0002"] and "0600" in set(scores.id)
    summary = json.loads((tmp_path / "runs" / "shop" / "summary.json").read_text())
    assert summary["test"]["roc_auc"] > 0.8
    assert len(pd.read_parquet(tmp_path / "customers.parquet")) == 600


@pytest.mark.slow
def test_the_operator_examples_run():
    result = python("-c", "".join(code for kind, code in blocks("pyg.md") if kind == "python"))
    assert result.returncode == 0, result.stderr


def test_the_configuration_reference_follows_the_schema():
    script = runpy.run_path(ROOT / "scripts" / "write_config_reference.py")
    assert script["PAGE"].read_text() == script["page"](), "run scripts/write_config_reference.py"


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_their_anchors_resolve():
    for page in PAGES:
        for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', prose_of(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {link}"
            assert not anchor or anchor in anchors_of(target), f"{page.name} links to {link}"


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\((docs/[\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}


def test_the_pages_that_the_code_names_exist():
    for folder in ("conf", "heddle", "scripts"):
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".py", ".sh", ".yaml"):
                for page in re.findall(r"docs/[\w-]+\.md", path.read_text()):
                    assert (ROOT / page).exists(), f"{path} names {page}"


def test_the_worked_block_has_the_numbers_of_the_page():
    number = {"ann": 0, "bob": 1, "cup": 0, "ink": 1, "pen": 2}
    edges = {}
    for name, pairs in table("concepts.md", "relation | edges"):
        ends = np.array([number[word] for word in re.findall(r"\w+", pairs)])
        edges[Relation("customer", name, "product")] = Edges(ends[::2], ends[1::2])
    nodes = {t: RawNodes(n, dense=torch.eye(n)) for t, n in (("customer", 2), ("product", 3))}
    dataset = assemble(RawGraph(nodes, edges, None))
    pipeline = pipeline_of(dataset, kind="pyg", layer="GraphConv", num_layers=1)
    (block,) = pipeline.batch(torch.tensor([3, 1, 2]), 0).blocks  # ink, bob and cup

    def same(found, cell):
        return torch.as_tensor(found).tolist() == json.loads(cell.strip("`"))

    by_type, whole = (table("concepts.md", f"field | {word}") for word in ("customer", "value"))
    assert (len(by_type), len(whole)) == (5, 4)
    for field, *cells, _ in by_type:
        found = [getattr(bags, field.strip("`")) for bags in block.bags]
        assert all(map(same, found, cells)), field
    for field, cell, _ in whole:
        assert same(getattr(block, field.strip("`")), cell), field
    found = pipeline.model.layers[0].relation_edges(block)
    for own, (name, cell) in zip(
        found, table("concepts.md", "relation | `edge_index`"), strict=True
    ):
        assert same(own.edge_index, cell), name


def test_the_worked_layer_keeps_the_contract():
    scope = {}
    exec(blocks("extending.md")[0][1], scope)
    testing.check_layer(scope["Gated"], dropout=0.1)


@pytest.mark.slow
def test_the_worked_layer_trains_and_predicts_as_written(tmp_path):
    (_, module), (_, commands) = blocks("extending.md")
    (write_shop(tmp_path).parent / "my_layers.py").write_text(module)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "WANDB_MODE": "disabled"}
    result = subprocess.run(
        ["sh", "-ec", commands], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    scores = pd.read_csv(tmp_path / "gated.csv")
    assert (scores.prediction == pd.read_csv(tmp_path / "customers.csv").segment).mean() > 0.9


def test_the_page_on_layers_lists_what_there_is():
    with_edges, without = (names_in(row[0]) for row in table("extending.md", "layers"))
    assert sorted(with_edges + without) == ACCEPTED
    assert with_edges == [name for name in ACCEPTED if takes_edges(getattr(conv, name))]
    assert [row[0] for row in table("extending.md", "check")] == list(testing.CHECKS)
    for field, default, _ in table("extending.md", "field"):
        assert f"`{getattr(models.Needs(), field.strip('`'))}`" == default


def test_each_model_and_task_has_its_yaml():
    assert group_options("model") == sorted(MODELS)
    assert group_options("task") == sorted([*TASKS, "auto"])


def plain_signature(function):
    given = inspect.signature(function).parameters.values()
    plain = [own.replace(annotation=own.empty) for own in given if own.name != "self"]
    return str(inspect.Signature(plain))


def test_the_python_reference_follows_the_signatures():
    page = (ROOT / "docs" / "python.md").read_text()
    described = dict(re.findall(r"^### `([\w.]+)(\(.*\))`$", page, re.MULTILINE))
    owners = {"Run": "heddle.", "Layer": "heddle.models."}
    for name, signature in described.items():
        function = pkgutil.resolve_name(owners.get(name.split(".")[0], "") + name)
        assert signature == plain_signature(function), name
    for record, fields, _ in table("python.md", "record"):
        kind = getattr(models, record.strip("`"))
        own = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
        assert set(names_in(fields)) <= {*own, *dir(kind)}, record
    methods = [name for name in vars(heddle.Run) if not name.startswith("_")]
    for name in (*heddle.__all__, *models.__all__, *testing.__all__, *methods):
        assert re.search(rf"[`.]{name}[`(]", page), f"docs/python.md lacks {name}"


@pytest.mark.slow
def test_the_python_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_shop(tmp_path).parent)
    exec(blocks("python.md")[0][1], {})
    assert re.search(r"accuracy.*0007", capsys.readouterr().out, re.DOTALL)
