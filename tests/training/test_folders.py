"""A run or a sweep takes no folder that holds someone else's files."""

import shutil

import pytest
import yaml

from heddle import cli
from tests.commands import command, quick
from tests.shop import SPEC, write_shop


def contents(folder):
    return {p: p.is_file() and p.read_bytes() for p in folder.rglob("*") if p.name != ".lock"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_shop(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="module")
def sweep(path):
    command("train", "-m", *quick(path), f"run_dir={path.parent / 'sweep'}")
    return path.parent / "sweep"


@pytest.fixture
def refused(path, tmp_path):
    """Returns the message of a command that fails, and changes nothing."""

    def run(*arguments):
        before = contents(tmp_path)
        errors = command("train", *quick(path), *arguments, cwd=tmp_path, status=2).stderr
        assert contents(tmp_path) == before
        return errors

    return run


@pytest.fixture
def no_reading(monkeypatch):
    monkeypatch.setattr(cli, "open_reader", lambda _: pytest.fail("The data was opened."))


@pytest.mark.usefixtures("no_reading")
@pytest.mark.parametrize(
    ("config", "run_dir"),
    [
        ("port: 80", "mine"),
        ("", "."),
        ("- [", "link"),
        ("model: {kind: x}\ntrainer: {epochs: 2}", "new/../mine"),
        ("a run's", "~/mine"),
    ],
)
def test_a_folder_with_a_users_own_config(refused, sweep, tmp_path, monkeypatch, config, run_dir):
    if config == "a run's":
        config = (sweep / "0" / "config.yaml").read_text()
    for folder in (tmp_path, tmp_path / "mine"):
        write(folder, {"config.yaml": config, "metrics.jsonl": "mine"})
    (tmp_path / "link").symlink_to("mine")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "not by a run" in refused("resume=true", f"run_dir={run_dir}")


@pytest.mark.usefixtures("no_reading")
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("run_dir=notes.txt", "not by a run"),
        ("run_dir=notes.txt/run", "notes.txt is not a folder"),
        ("run_dir=run data.cache_dir=run/cache", "Keep the cache elsewhere"),
        ("run_dir=old resume=true report.enabled=true report.mlp=true", "old/mlp is in use"),
    ],
)
def test_a_bad_place_is_refused_before_the_data_is_opened(
    refused, sweep, tmp_path, overrides, message
):
    shutil.copytree(sweep / "0", tmp_path / "old")
    write(tmp_path, {"notes.txt": "mine", "old/mlp/config.yaml": "mine: 1"})
    assert message in refused(*overrides.split())


@pytest.mark.parametrize("key", ["run_dir", "data.cache_dir"])
def test_neither_run_nor_cache_becomes_part_of_a_table(refused, tmp_path, key):
    edges = SPEC["edges"] | {"bought": SPEC["edges"]["bought"] | {"file": "orders/**"}}
    graph = write_shop(tmp_path, spec=SPEC | {"edges": edges})
    write(tmp_path, {"orders/1.csv": (tmp_path / "orders.csv").read_text()})
    assert "the table 'orders/**' is read" in refused(f"data.path={graph}", f"{key}=orders/new")


def test_a_cache_leaves_the_other_files_of_its_folder_alone(path, tmp_path):
    write(tmp_path, {"mine/config.yaml": "a", "mine/0.npy": "b", "mine/x.partial/y": "c"})
    before = contents(tmp_path)
    command("train", *quick(path), "data.cache_dir=mine", "run_dir=run", cwd=tmp_path)
    assert before.items() < contents(tmp_path).items()
    (tmp_path / "elsewhere").mkdir()
    command("predict", "run_dir=../run", cwd=tmp_path / "elsewhere")
    assert not contents(tmp_path / "elsewhere")


@pytest.mark.parametrize(
    ("files", "resume"),
    [
        ({"multirun.yaml": "mine: 1"}, "false"),
        ({"multirun.yaml": "mine: 1"}, "true"),
        ({"optimization_results.yaml": "best_value: 1"}, "true"),
    ],
)
def test_a_sweep_replaces_no_file_of_another_program(refused, tmp_path, files, resume):
    write(tmp_path / "mine", files)
    assert "not by a sweep" in refused("run_dir=mine", f"resume={resume}", "-m")


def test_a_sweep_takes_neither_an_earlier_one_nor_a_run(refused, sweep, tmp_path):
    shutil.copytree(sweep, tmp_path / "old")
    assert "holds a sweep already" in refused("seed=1,2", "run_dir=old", "-m")
    assert "not by a sweep" in refused("run_dir=old/0", "resume=true", "-m")


def test_a_refused_job_leaves_a_finished_run_and_a_users_folder_as_they_are(path, sweep, tmp_path):
    shutil.copytree(sweep, tmp_path / "old")
    write(tmp_path / "old" / "1", {"failure.txt": "mine", "config.yaml": "mine: 1"})
    before = [contents(tmp_path / "old" / job) for job in "01"]
    jobs = "seed=1,2,3", "run_dir=old", "resume=true"
    errors = command("train", "-m", *quick(path), *jobs, cwd=tmp_path, status=2).stderr
    assert "seed was 0" in errors and "not by a run" in errors
    assert [contents(tmp_path / "old" / job) for job in "01"] == before
    assert yaml.safe_load((tmp_path / "old" / "2" / "config.yaml").read_text())["seed"] == 3
