"""A colleague who has a run folder and the tables can predict."""

import shutil
from copy import deepcopy

import pytest
import yaml
from pyarrow import parquet

import heddle
from heddle.ingest.spec.relocate import relocated, without_passwords
from tests.commands import command, quick
from tests.databases import PASSWORD
from tests.shop import SPEC, write_shop


@pytest.fixture(scope="module")
def handed_over(tmp_path_factory):
    """The graph.yaml of training is gone, but an old table that it named by its path is not."""
    mine, theirs, spec = *map(tmp_path_factory.mktemp, ("mine", "theirs")), deepcopy(SPEC)
    spec["edges"]["bought"]["file"] = str(mine / "orders.csv")
    graph = write_shop(mine, spec=spec)
    graph.write_text(f"# or postgresql://me:{PASSWORD}@db/shop\n{graph.read_text()}")
    command("train", *quick(graph), "run_dir=run", cwd=mine)
    shutil.move(mine / "run", theirs)
    graph.unlink()
    shutil.copytree(mine, theirs / "tables")
    (mine / "orders.csv").write_text("not,the,orders\n")
    return theirs


def test_naming_the_folder_of_the_tables_is_enough(handed_over):
    command("predict", "run_dir=run", "data.path=tables", "output=a.parquet", cwd=handed_over)
    expected = parquet.read_table(handed_over / "run" / "predictions.parquet")["confidence"]
    in_python = heddle.Run(handed_over / "run", handed_over / "tables").predict()
    for found in (parquet.read_table(handed_over / "a.parquet"), in_python):
        assert found["confidence"].to_pylist() == pytest.approx(expected.to_pylist(), abs=1e-5)
    assert "s3cret" not in (handed_over / "run" / "graph.yaml").read_text()


@pytest.mark.parametrize("keys", [[], ["data.path=."], ["data.path=nowhere"]])
def test_otherwise_the_message_lists_what_is_needed(handed_over, keys):
    errors = command("predict", "run_dir=run", *keys, cwd=handed_over, status=2).stderr
    assert "customers.csv (customer_id, age, country, joined)" in errors
    assert "products.csv (product_id, title, tags, maker_id)" in errors and "data.path" in errors


def test_a_run_without_a_copy_lists_what_it_read(handed_over, tmp_path):
    shutil.copytree(handed_over / "run" / "checkpoints", tmp_path / "checkpoints")
    errors = command("predict", f"run_dir={tmp_path}", status=2).stderr
    assert "nodes.product (product_id, tags, title)" in errors
    assert "edges.bought (customer_id, product_id)" in errors


def test_a_database_takes_the_place_of_the_one_named(tmp_path):
    ends = {"src": {"type": "a", "column": "a"}, "dst": {"type": "b", "column": "b"}}
    spec = {"database": "/data/old/shop.db", "edges": {"e": {"table": "sales"} | ends}}
    (path := tmp_path / "graph.yaml").write_text(yaml.safe_dump(spec))
    (tmp_path / "copy.db").touch()
    for named in ("copy.db", "postgresql://me@127.0.0.1/shop"):
        found, lacking = relocated(path, tmp_path, named)
        assert (found.sources[0].database, lacking) == (named, [])
    assert relocated(path, tmp_path)[1] == ["edges.e"]
    (tmp_path / "shop.db").touch()
    assert relocated(path, tmp_path)[0].sources[0].database == "shop.db"


def test_only_passwords_are_taken_out():
    kept = "database: postgresql://me@db:5432/shop  # ours\nquery: SELECT 1 WHERE a_key = 2\n"
    assert without_passwords(kept) == kept
    text = "{database: 'postgres://me:secret@db/shop'}  # PGPASSWORD=secret"
    assert without_passwords(text) == "{database: 'removed'}  #"
