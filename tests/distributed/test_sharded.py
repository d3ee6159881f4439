"""`devices.tables=sharded` on three CPU ranks. One launch does all that needs ranks."""

import json
import pickle
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from pyarrow import parquet

import heddle
from heddle.engine.checkpoint import BEST, read_tensors, write_tensors
from heddle.engine.stored_tables import StoredTable, pieces_of
from heddle.models.embedding import LearnedTable, divided_among
from heddle.predict.run import snapshot
from heddle.runtime.errors import HeddleError
from heddle.runtime.ranks import ALONE, Ranks
from heddle.training.folder import STATES
from tests.commands import command
from tests.distributed import sharded_program
from tests.distributed.sharded_program import GPU_CASES, SHARDED_JOBS, outcome, train
from tests.distributed.test_ranks import torchrun
from tests.shop import shop_frames, write_shop
from tests.training.test_resume import logged
from tests.training.test_search import SOUND, STUCK, Killed, staged

RANKS = 3
slow = pytest.mark.slow


@pytest.mark.parametrize(("rows", "width"), [(0, 4), (2, 3), (33, 1), (100, 6), (1601, 7)])
def test_the_slices_start_as_a_whole_table_does(rows, width):
    def drawn(ranks):
        torch.manual_seed(1)
        with divided_among(ranks):
            return LearnedTable(rows, width, 1.0).weight, torch.rand(3)

    (whole, after), parts = drawn(ALONE), [drawn(Ranks(rank, 4)) for rank in range(4)]
    assert torch.equal(torch.cat([own for own, _ in parts]), whole)
    assert all(torch.equal(following, after) for _, following in parts)


@pytest.mark.skipif(not psutil.LINUX, reason="it reads Linux's count of resident pages")
def test_a_whole_table_in_a_file_is_read_without_staying_in_memory(tmp_path):
    table, process = torch.randn(1 << 18, 64), psutil.Process()
    write_tensors(tmp_path / "best.pt", {"table": table})
    before = process.memory_info().shared
    for start, rows in pieces_of(read_tensors(tmp_path / "best.pt", lazily=True)["table"]):
        assert torch.equal(rows, table[start : start + len(rows)])
        assert process.memory_info().shared - before < table.nbytes / 4
    assert start + len(rows) == len(table)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Runs of one process, and then what the ranks make of them and beside them."""
    folder = tmp_path_factory.mktemp("sharded")
    write_shop(folder / "shop", shop_frames(150))
    newer = shop_frames(180)
    newer["products.csv"].loc[30] = "a new one", "A new thing", "size1", "a new maker"
    write_shop(folder / "newer", newer)
    train(folder / "shop", folder / "whole")
    train(folder / "shop", folder / "from_one", crash_at=3)

    def kill(trainer):
        if trainer.settings.lr > 1e-9 and trainer.progress.step == 5:
            raise Killed

    with staged(STUCK, SOUND, on_step=kill), pytest.raises(Killed):
        train(folder / "shop", folder / "search", model="auto")
    result = torchrun(sharded_program.__file__, folder, cwd=folder, ranks=RANKS, seconds=900)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


def assert_as_in_one_process(job, by_rank, sharded=True):
    weights, metrics, tables = outcome(job, ALONE)
    assert tables
    for name, expected in weights.items():
        parts = [own[0][name] for own in by_rank]
        for actual in [torch.cat(parts)] if sharded and name in tables else parts:
            torch.testing.assert_close(actual, expected, atol=3e-6, rtol=0)
    for _, own_metrics, held in by_rank:
        assert own_metrics == pytest.approx(metrics, abs=1e-4, nan_ok=True)
        assert all(abs(own - rows / (RANKS if sharded else 1)) < 1 for rows, own in held.values())


@slow
@pytest.mark.parametrize("job", SHARDED_JOBS)
def test_each_rank_holds_a_third_of_the_weights_of_one_process(found, job):
    assert_as_in_one_process(job, [own["jobs"][job] for own in found])


@slow
@pytest.mark.parametrize("case", GPU_CASES, ids="/".join)
def test_the_same_on_the_simulated_gpu(found, case):
    by_rank = [own["gpu"][GPU_CASES.index(case)] for own in found]
    assert_as_in_one_process(case[0], by_rank, case[2] == "sharded")


@slow
def test_auto_shards_only_where_replicas_would_not_fit(found):
    """Whether it shards, and whether tables are on the host: with room, without, on small GPUs."""
    assert {own["choices"] for own in found} == {((False, True), (True, True), (True, False))}


@slow
def test_evaluating_and_saving_read_no_more_than_a_share_at_once(found):
    assert all(0 < max(own["shares"]) <= 1 / RANKS for own in found)


def assert_close_runs(first, second):
    for name in (BEST, STATES[0]):
        ours, theirs = (read_tensors(run / name)["weights"] for run in (first, second))
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    for ours, theirs in zip(logged(first), logged(second), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)


@slow
def test_a_run_gives_the_results_of_one_process(folder, found):
    assert_close_runs(folder / "sharded", folder / "whole")
    summary, expected = found[0]["summary"], heddle.Run(folder / "whole").summary
    assert (summary["tables"], expected["tables"]) == ("sharded", "replicated")
    assert summary["parameters"] == expected["parameters"]
    assert summary["test"] == pytest.approx(expected["test"], abs=1e-4)
    assert (folder / "sharded" / "report.html").exists()
    kept = sorted(path.name.split("-")[0] for path in (folder / "sharded").glob("*/*.tables"))
    assert kept == ["best", "last", "last"], "the tables of older checkpoints are removed"
    assert len(list((folder / "sharded").glob("*/best-*/*.distcp"))) == RANKS


@slow
def test_hosts_that_share_no_folder_save_and_resume(folder):
    assert_close_runs(folder / "host0" / "apart", folder / "sharded")
    assert not [*(folder / "host1").iterdir(), *(folder / "host2").iterdir()]


@slow
def test_a_run_goes_from_one_process_to_shards_to_replicas(folder):
    assert_close_runs(folder / "from_one", folder / "whole")
    assert len(list((folder / "from_one").glob("*/*.tables"))) == 0


@slow
@pytest.mark.parametrize("damaged", [False, True])
def test_one_process_resumes_it_with_the_same_global_batch(folder, tmp_path, caplog, damaged):
    run = shutil.copytree(folder / "to_one", tmp_path / "run")
    (stray := run / "checkpoints" / "last-0123456789ab.tables").mkdir()
    if damaged:
        table = read_tensors(run / STATES[0], lazily=True)["optimizer"]["moments"][0][1]
        (table.folder / table.pieces[-1].file).write_bytes(b"PK")
    with pytest.raises(HeddleError, match=r"ranks was 3 and is now 1, .* sampler.batch_size=48"):
        train(folder / "shop", run, RANKS, resume=True)
    train(folder / "shop", run, resume=True)
    assert_close_runs(run, folder / "whole")
    assert ("Using previous.pt" in caplog.text) == damaged and not stray.exists()


@slow
def test_a_full_disk_on_one_rank_stops_all_and_costs_no_checkpoint(folder, found):
    assert all("Is the disk full?" in own["full"] for own in found)
    assert json.loads(read_tensors(folder / "full" / STATES[0])["meta"])["progress"]["step"] == 2
    assert len(list((folder / "full").glob("*/*.tables"))) == 2  # Those of best.pt and last.pt.


@slow
@pytest.mark.parametrize("origin", ["whole", "sharded"])
def test_init_from_takes_the_same_rows_as_one_process(folder, tmp_path, origin):
    train(folder / "newer", tmp_path, init_from=str(folder / origin), trainer__epochs=1)
    assert_close_runs(folder / f"after_{origin}", tmp_path)
    copy, source = tmp_path / "checkpoints" / "initial.pt", folder / origin / BEST
    torch.testing.assert_close(read_tensors(copy)["weights"], read_tensors(source)["weights"])


@slow
def test_a_search_resumes_on_shards(folder, tmp_path):
    with staged(STUCK, SOUND):
        train(folder / "shop", tmp_path, model="auto")
    assert_close_runs(folder / "search", tmp_path)
    assert heddle.Run(folder / "search").summary["tables"] == "sharded"


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@slow
def test_one_process_predicts_and_runs_no_pickle(folder, tmp_path):
    run = shutil.copytree(folder / "sharded", tmp_path / "run")
    (tables,) = run.glob("checkpoints/best-*.tables")
    (tables / ".metadata").write_bytes(pickle.dumps(Planted(tmp_path / "ran")))
    command("predict", f"run_dir={run}", f"output={tmp_path / 'out.parquet'}")
    expected = parquet.read_table(run / "predictions.parquet")["confidence"].to_numpy()
    served = snapshot(heddle.Run(run)).evaluate()["test"]
    for table in (parquet.read_table(tmp_path / "out.parquet"), heddle.Run(run).predict()):
        assert table["confidence"].to_numpy() == pytest.approx(expected, abs=1e-5)
    assert served == pytest.approx(heddle.Run(run).summary["test"], abs=1e-5)
    torch.save(Planted(tmp_path / "ran"), tables / "__0_0.distcp")
    with pytest.raises(HeddleError, match="damaged"):
        heddle.Run(run).predict()
    assert not (tmp_path / "ran").exists()
    shutil.rmtree(tables)
    with pytest.raises(HeddleError, match="copy all of checkpoints/"):
        heddle.Run(run).predict()


@slow
def test_a_model_that_is_replaced_while_it_is_read_is_read_again(folder, tmp_path, monkeypatch):
    run, whole = shutil.copytree(folder / "sharded", tmp_path / "run"), StoredTable.whole
    newer = folder / "after_whole" / "checkpoints" / "initial.pt"

    def replaced_first(table):
        shutil.copy(newer, run / BEST)
        shutil.rmtree(table.folder)
        return whole(table)

    monkeypatch.setattr(StoredTable, "whole", replaced_first)
    assert read_tensors(run / BEST)["meta"] == read_tensors(newer)["meta"]


@slow
def test_a_changed_value_in_a_piece_is_noticed(folder, tmp_path):
    run = shutil.copytree(folder / "sharded", tmp_path / "run")
    table = read_tensors(run / BEST, lazily=True)["weights"]["model.encoders.2.embedding.weight"]
    path, values = table.folder / table.pieces[0].file, table.read(table.pieces[0]).numpy()
    path.write_bytes(path.read_bytes().replace(values.tobytes(), (-values).tobytes()))
    with pytest.raises(HeddleError, match="damaged"):
        heddle.Run(run).predict()


@slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("run", ["sharded", "host0/apart"])
def test_torch_reads_the_tables_as_its_own_checkpoint(folder, run):
    from torch.distributed import checkpoint

    name = "model.encoders.2.tokens.weight"
    expected = read_tensors(folder / run / BEST)["weights"][name]
    (tables,) = (folder / run).glob("checkpoints/best-*.tables")
    checkpoint.load(loaded := {name: torch.empty_like(expected)}, checkpoint_id=tables)
    assert torch.equal(loaded[name], expected)
