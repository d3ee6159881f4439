"""`heddle-predict` replaces its own earlier output, and no other file."""

import shutil
from copy import deepcopy

import pandas as pd
import pytest
from pyarrow import csv, parquet

from heddle.ingest.cells.origin import Source
from heddle.ingest.files.file_source import find_files
from heddle.ingest.tables.source_paths import would_read
from heddle.predict import command as prediction
from heddle.reporting.export import write_tables
from tests.commands import command, quick
from tests.helpers import ROOT
from tests.shop import SPEC, write_shop

RELEASED = ROOT / "tests" / "released"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, spec = tmp_path_factory.mktemp("trained"), deepcopy(SPEC)
    spec["edges"]["bought"]["file"], spec["nodes"]["customer"]["file"] = "orders", "cust*.csv"
    write_shop(folder / "shop", spec=spec)
    (folder / "shop" / "orders").mkdir()
    (folder / "shop" / "orders.csv").rename(folder / "shop" / "orders" / "1.csv")
    command("train", *quick("shop/graph.yaml"), "run_dir=run", cwd=folder)
    return folder


@pytest.fixture
def home(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def predict(*keys, status=0):
    return command("predict", "run_dir=run", "data.path=shop/graph.yaml", *keys, status=status)


def assert_refused(home, message, *keys):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in home.rglob("*")}

    before = contents()
    assert message in predict(*keys, status=2).stderr
    assert contents() == before


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("shop/products.csv", "the table 'products.csv'"),
        ("~/new/../shop/products.csv", "the table 'products.csv'"),
        ("alias/products.csv", "the table 'products.csv'"),
        ("link.csv", "the table 'products.csv'"),
        ("hard.csv", "the graph is read from this file"),
        ("alias/customer_scores.csv", "the table 'cust*.csv'"),
        ("shop/orders/scores.parquet", "the table 'orders'"),
        ("run/predictions.parquet", "training wrote this file"),
        ("copy/predictions.parquet", "training wrote this file"),
        ("model.parquet", "not as this run wrote it"),
        ("folder.csv", "not a file"),
        ("hard.csv/scores.csv", "is not a folder"),
    ],
)
def test_inputs_and_runs_are_kept_however_they_are_spelt(home, output, message):
    (home / "alias").symlink_to("shop")
    (home / "link.csv").symlink_to("shop/products.csv")
    (home / "hard.csv").hardlink_to("shop/products.csv")
    (home / "model.parquet").symlink_to("run/checkpoints/best.pt")
    (home / "folder.csv").mkdir()
    shutil.copytree("run", "copy")
    assert_refused(home, message, f"output={output}")


def test_the_tables_of_training_are_kept_while_a_newer_graph_is_scored(home, trained):
    output = trained / "shop" / "orders" / "scores.csv"
    assert_refused(home, "the table 'orders'", f"output={output}")
    assert not output.exists()


def test_an_output_does_not_become_a_split_of_triples(home):
    shutil.unpack_archive(RELEASED / "runs" / "triples.zip", "links")
    shutil.copytree(RELEASED / "tables" / "triples", "triples")
    keys = "run_dir=links", "data.path=triples"
    assert_refused(home, "the table 'triples'", *keys, "output=triples/test.csv")
    predict(*keys, "output=triples/scores.csv")


@pytest.mark.parametrize(
    ("keys", "ending"),
    [("ids=0001", "csv"), ("embeddings=maker", "parquet"), ("explain=[0001]", "html")],
)
def test_every_kind_of_output_is_replaced_until_it_is_edited(home, keys, ending):
    output = home / f"out.{ending}"
    for _ in range(2):
        predict(keys, f"output={output}")
    output.write_bytes(output.read_bytes() + b"\n")
    assert_refused(home, "only with overwrite=true", keys, f"output={output}")


def test_a_copy_of_an_output_and_the_output_of_another_run_are_kept(home):
    shutil.copytree("run", "other")
    predict("output=scores.csv")
    shutil.copy("scores.csv", "january.csv")
    assert_refused(home, "not as this run wrote it", "output=january.csv")
    assert_refused(home, "not as this run wrote it", "run_dir=other", "output=scores.csv")


def test_overwrite_replaces_no_table_of_the_graph(home):
    assert_refused(home, "the table 'products.csv'", "output=shop/products.csv", "overwrite=true")


def test_a_file_that_appears_during_the_prediction_is_kept(home, monkeypatch):
    def write_beside_the_user(*args):
        (home / "scores.csv").write_text("mine")
        write_tables(*args)

    monkeypatch.setattr(prediction, "write_tables", write_beside_the_user)
    assert "not as this run wrote it" in predict("output=scores.csv", status=2).stderr
    assert (home / "scores.csv").read_text() == "mine"


def test_a_read_only_run_still_knows_its_outputs(home, monkeypatch):
    monkeypatch.setattr("os.access", lambda path, _: path != home / "run")
    for count in (1, 2):
        predict(f"ids={','.join(['0001'] * count)}", "output=scores.csv")
        assert len(pd.read_csv("scores.csv")) == count
    assert not (home / "run" / "outputs").exists()


@pytest.mark.parametrize("key", ["pairs", "examples"])
def test_an_earlier_output_that_is_the_question_is_kept(home, key):
    predict("output=asked.csv")
    assert_refused(home, "the table '~/asked.csv'", f"{key}=~/asked.csv", "output=./asked.csv")


def test_a_users_own_files_are_kept_even_where_they_began_as_outputs(home):
    table = parquet.read_table("run/predictions.parquet")
    table.to_pandas().to_csv("saved.csv", index=False)
    table.to_pandas().to_parquet("saved.parquet")
    parquet.write_table(table.append_column("note", table["id"]), "added.parquet")
    csv.write_csv(table.select(["id", "prediction"]), "submission.csv")
    (home / "binary.csv").write_bytes(b'"\xff\xfe"\n')
    (home / "cut.parquet").write_bytes(b"PAR1 and no more")
    for path in [*home.glob("*.csv"), *home.glob("*.parquet")]:
        assert_refused(home, "not as this run wrote it", f"output={path}")


@pytest.mark.parametrize("output", ["shop/scores.csv", "run/embeddings.parquet"])
def test_a_nightly_job_writes_over_its_output(home, output):
    read = pd.read_csv if output.endswith("csv") else pd.read_parquet
    (home / output).touch()
    for keys, rows in {"embeddings=maker": 7, "ids=0001": 1, "ids=null": 300}.items():
        assert predict(keys, f"output={output}").stdout == f"{output}\n"
        assert len(read(output)) == rows
    assert len(list((home / "run" / "outputs").iterdir())) == 1


def test_a_link_to_an_output_stays_a_link(home):
    (home / "latest.csv").symlink_to("scores")
    for count in (1, 2):
        predict(f"ids={','.join(['0001'] * count)}", "output=latest.csv")
        assert (home / "latest.csv").is_symlink() and len(pd.read_csv("scores")) == count


def test_a_file_with_the_columns_of_an_output_is_replaced_only_on_request(home):
    predict("ids=0001", "output=own.parquet")
    table = parquet.read_table("own.parquet")
    for output, write in {"old.csv": csv.write_csv, "old.parquet": parquet.write_table}.items():
        write(table, output)
        before = (home / output).read_bytes()
        assert_refused(home, "only with overwrite=true", f"output={output}")
        predict(f"output={output}", "overwrite=true")
        assert (home / output).read_bytes() != before
        predict(f"output={output}")


@pytest.mark.parametrize(
    "pattern",
    ["a/1.csv", "a", "h", "a/*.csv", "*/?.csv", "**/*.csv", "a/**", "h/*", "link/*", "a\\*", "~/a"],
)
@pytest.mark.parametrize(
    "new", ["2.csv", "a/2.csv", "a/2.parquet", "a/b/2.csv", "b/2.csv", "h/y=2/2.csv", "link/2.csv"]
)
def test_whether_a_new_file_would_be_read_is_what_the_reader_then_does(
    tmp_path, monkeypatch, pattern, new
):
    def make(name):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()

    make("a/1.csv"), make("h/y=1/1.csv")
    (tmp_path / "link").symlink_to("a")
    monkeypatch.setenv("HOME", str(tmp_path))
    foreseen = would_read(Source(tmp_path, pattern), tmp_path / new)
    make(new)
    is_read = any(map((tmp_path / new).samefile, find_files(Source(tmp_path, pattern))))
    # A partition beside plain files is passed over only for as long as those are there.
    assert foreseen == is_read or (foreseen and "=" in new)
