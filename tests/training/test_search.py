"""`model=auto`. The clock is a fake, which only steps and validations move."""

import json
import shlex
import signal
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import yaml
from pyarrow import parquet

import heddle
from heddle.config import compose
from heddle.engine import migrate
from heddle.engine.checkpoint import BEST, load_checkpoint
from heddle.overrides import as_words, keys_in
from heddle.reporting.compare import compare
from heddle.runtime.errors import HeddleError, Stopped
from heddle.tasks.labelled import LabelledTask
from heddle.training import budget, search
from heddle.training.candidates import Candidate, settings_of
from heddle.training.referee import is_hopeless
from heddle.training.trainer import Trainer
from tests.commands import command, quick
from tests.shop import SPEC, shop_frames, write_shop
from tests.worlds import TASKS, make_world

STUCK = Candidate("rgcn", {"trainer.lr": 1e-9})
SOUND = Candidate("rgcn", {"model.norm": True})
DECAYING = Candidate("rgcn", {"trainer.lr_decay": True})
QUICK = {"tracking": "none", "report.enabled": False, "sampler.batch_size": 60}  # 4 steps an epoch.


class Killed(BaseException):
    pass


@contextmanager
def staged(*candidates, step=1.0, validation=1.0, on_step=lambda trainer: None):
    """Search among these candidates, with so many seconds for a step and for a validation."""
    stage = SimpleNamespace(seconds=0.0, splits=[])
    train_step, evaluate = Trainer.train_step, LabelledTask.evaluate_scores

    def timed_step(trainer, batch):
        stage.seconds += step(trainer) if callable(step) else step
        on_step(trainer)
        return train_step(trainer, batch)

    def timed_evaluation(task, spans, split, *rows):
        stage.seconds += validation
        stage.splits.append(split)
        return evaluate(task, spans, split, *rows)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(budget, "clock", lambda: stage.seconds)
        patch.setattr(Trainer, "train_step", timed_step)
        patch.setattr(LabelledTask, "evaluate_scores", timed_evaluation)
        if candidates:
            patch.setattr(search, "candidates_for", lambda *_: list(candidates))
        yield stage


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return write_shop(tmp_path_factory.mktemp("it's a shop"))


def auto(graph, folder, minutes=10, epochs=8, **settings):
    limits = {"trainer.budget_minutes": minutes, "trainer.epochs": epochs}
    return heddle.train(graph, model="auto", run_dir=folder, **QUICK | limits | settings)


def tried(run, key="status"):
    return [row[key] for row in run.summary["search"]["candidates"]]


def assert_same_model(first, second):
    (_, ours), (_, theirs) = (load_checkpoint(folder / BEST) for folder in (first, second))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_the_command_repeats(run, folder):
    _, *words = shlex.split(run.summary["command"])
    printed = json.loads(command("train", *words, "tracking=none", f"run_dir={folder}").stdout)
    assert [printed["valid"], printed["test"]] == [run.summary["valid"], run.summary["test"]]
    assert_same_model(run.run_dir, folder)
    stored, again = (load_checkpoint(own / BEST)[0].settings for own in (run.run_dir, folder))
    assert replace(stored, run_dir=None) == replace(again, run_dir=None)


@pytest.fixture(scope="module")
def searched(shop):
    with staged(STUCK, SOUND, Candidate("rgcn", {"trainer.lr": 2e-9})) as stage:
        return auto(shop, shop.parent / "run", **{"report.enabled": True}), stage


def test_the_best_on_validation_wins_and_only_it_is_tested(searched):
    run, stage = searched
    assert tried(run) == ["finished", "won", "dropped"]
    assert tried(run, "steps") == [32, 32, 20]
    scores = [valid["accuracy"] for valid in tried(run, "valid")]
    assert run.summary["valid"]["accuracy"] == scores[1] > max(scores[::2])
    assert stage.splits.count("test") == 1 and stage.splits[-1] == "test"


def test_the_result_is_an_ordinary_run(searched, tmp_path):
    run, _ = searched
    config = yaml.safe_load((run.run_dir / "config.yaml").read_text())
    assert (config["model"]["kind"], config["model"]["norm"]) == ("rgcn", True)
    assert not (run.run_dir / "candidates").exists()
    written = parquet.read_table(run.run_dir / "predictions.parquet")
    assert heddle.Run(run.run_dir).predict().equals(written)
    page = (run.run_dir / "report.html").read_text()
    assert all(label in page for label in tried(run, "settings")) and "Dropped. It was" in page
    assert "Which columns matter" in page
    assert_the_command_repeats(run, tmp_path / "again")


def test_an_ended_search_resumes_by_either_command(shop, tmp_path):
    with staged(STUCK, SOUND) as stage:
        before = auto(shop, tmp_path, epochs=2).summary
        stage.splits.clear()
        after = auto(shop, tmp_path, epochs=2, resume=True).summary
    assert stage.splits == ["test"]
    assert all(before[key] == after[key] for key in ("valid", "test", "search", "command"))
    _, *words = shlex.split(before["command"].replace("epochs=2", "epochs=3"))
    command("train", *words, "tracking=none", f"run_dir={tmp_path}", "resume=true")
    longer = heddle.Run(tmp_path).summary
    assert (before["steps"], longer["steps"], longer["search"]) == (8, 12, before["search"])


# With batches of 8, a first stretch ends before any validation.
@pytest.mark.slow
@pytest.mark.parametrize(("winner", "batch"), [(SOUND, 8), (DECAYING, 60)])
def test_it_keeps_to_its_budget_and_the_command_stops_where_the_winner_did(
    shop, tmp_path, winner, batch
):
    keys = {"trainer.patience": None, "sampler.batch_size": batch}
    with staged(STUCK, winner, step=0.8) as stage:
        run = auto(shop, tmp_path / "run", minutes=1, epochs=1000, **keys)
    assert 40 < stage.seconds <= 60
    assert tried(run) == ["dropped", "won"]
    assert f"trainer.max_steps={run.summary['steps']}" in run.summary["command"]
    assert_the_command_repeats(run, tmp_path / "again")


def test_a_schedule_that_is_cut_short_is_repeated_too(shop, tmp_path):
    with staged(DECAYING, step=lambda trainer: 1 + 2 * (trainer.progress.step > 8)) as stage:
        run = auto(shop, tmp_path / "run", minutes=1, epochs=1000)
    assert stage.seconds <= 60 and "trainer.decay_steps=" in run.summary["command"]
    assert_the_command_repeats(run, tmp_path / "again")


def test_a_budget_that_is_too_short_still_gives_a_model_and_a_report(shop, tmp_path):
    with staged(SOUND, DECAYING):
        run = auto(shop, tmp_path, minutes=0.01, **{"report.enabled": True})
    assert tried(run) == ["won", "skipped"] and run.summary["steps"] == 4  # Two for each stretch.
    assert "no time to weigh" in (tmp_path / "report.html").read_text()


def test_a_candidate_that_is_too_slow_is_dropped_before_it_is_validated(shop, tmp_path):
    with staged(
        STUCK, SOUND, step=lambda own: 9 if own.pipeline.settings.model.norm else 0
    ) as stage:
        run = auto(shop, tmp_path, minutes=1, epochs=1, **{"sampler.batch_size": 8})
    assert tried(run) == ["won", "dropped"] and tried(run, "steps") == [30, 2]
    assert stage.splits == ["valid", "test"]


def test_candidates_that_fail_or_do_not_fit_are_survived(shop, tmp_path):
    def crash(trainer):
        if trainer.settings.lr == 0.5 and trainer.progress.step == 6:
            raise ValueError("<b>a bug</b>")
        if trainer.settings.lr == 0.25:
            raise MemoryError

    keys = {"trainer.lr": 0.5}, {"model.hidden_channels": 1 << 22}, {"trainer.lr": 0.25}
    with staged(*(Candidate("rgcn", own) for own in keys), SOUND, on_step=crash):
        run = auto(shop, tmp_path, epochs=2, **{"report.enabled": True})
    assert tried(run) == ["failed", "failed", "failed", "won"]
    bug, large, full, _ = tried(run, "note")
    assert bug == "ValueError: <b>a bug</b>" and "needs about" in large and "ran out" in full
    assert "&lt;b&gt;a bug" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_dropped_candidate_stands_in_for_a_leader_that_fails_later(shop, tmp_path):
    def crash(trainer):
        if trainer.pipeline.settings.model.norm and trainer.progress.step == 40:
            raise MemoryError

    with staged(SOUND, STUCK, step=0.35, validation=0.1, on_step=crash):
        run = auto(shop, tmp_path, minutes=1, epochs=1000, **{"trainer.patience": None})
    assert tried(run) == ["failed", "won"]


def test_a_mistake_that_all_candidates_share_leaves_the_folder_free(shop, tmp_path):
    with pytest.raises(HeddleError, match=r"no candidate could be trained. trainer.metric=acuracy"):
        auto(shop, tmp_path, **{"trainer.metric": "acuracy"})
    assert not list(tmp_path.glob("[!.]*"))


def at_step(step, action):
    """Acts in that step of the candidate `SOUND`."""

    def on_step(trainer):
        if trainer.pipeline.settings.model.norm and trainer.progress.step == step:
            action()

    return on_step


def kill():
    raise Killed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "error"), [(lambda: signal.raise_signal(signal.SIGTERM), Stopped), (kill, Killed)]
)
def test_an_interrupted_search_goes_on_where_it_was(shop, searched, tmp_path, action, error):
    keys = {"trainer.checkpoint_steps": 10}
    with staged(STUCK, SOUND, on_step=at_step(13, action)), pytest.raises(error):
        auto(shop, tmp_path, **keys)
    with pytest.raises(HeddleError, match="seed was 0 and is now 1"):
        auto(shop, tmp_path, resume=True, seed=1)
    with pytest.raises(HeddleError, match=r"model.kind was auto"):
        heddle.train(shop, run_dir=tmp_path, resume=True, **QUICK)
    steps = []
    with staged(STUCK, SOUND, on_step=lambda trainer: steps.append(trainer.progress.step)):
        run = auto(shop, tmp_path, resume=True, **keys)
    assert steps == list(range(14 if error is Stopped else 10, 32))
    assert run.summary["search"]["seconds"] == 2 * (32 + 8)
    assert_same_model(tmp_path, searched[0].run_dir)


def test_a_candidate_that_kills_the_process_twice_is_left_out(shop, tmp_path):
    with staged(STUCK, SOUND, on_step=at_step(1, kill)):
        for _ in range(2):
            with pytest.raises(Killed):
                auto(shop, tmp_path, epochs=1, resume=True)
        assert tried(auto(shop, tmp_path, epochs=1, resume=True)) == ["won", "failed"]


def test_a_search_does_not_take_over_another_run(shop, tmp_path):
    heddle.train(shop, run_dir=tmp_path, **QUICK | {"trainer.epochs": 1})
    before = (tmp_path / "config.yaml").read_text()
    with pytest.raises(HeddleError, match=r"model.kind was rgcn"):
        auto(shop, tmp_path, resume=True)
    assert (tmp_path / "config.yaml").read_text() == before


def test_the_users_keys_hold_for_every_candidate(shop, tmp_path):
    seen = set()

    def note(trainer):
        model = trainer.pipeline.settings.model
        seen.add((model.kind, model.norm, model.dropout, model.num_bases))

    other = Candidate("graphsage", {"model.dropout": 0.3})
    keys = {"model.norm": False, "model.dropout": 0.1, "model.num_bases": 2}
    with staged(Candidate("rgcn", {}), SOUND, other, on_step=note):
        run = auto(shop, tmp_path, epochs=1, **keys)
    assert seen == {("rgcn", False, 0.1, 2), ("graphsage", False, 0.1, None)}
    assert tried(run, "settings") == ["model=rgcn", "model=graphsage"]
    assert keys_in(["++a.b=c=d", *as_words(keys)]) == {"a.b", *keys}


def test_a_key_on_the_command_line_holds_even_at_its_default(shop, tmp_path):
    with staged(STUCK, SOUND):
        command("train", "model=auto", "model.norm=false", *quick(shop), f"run_dir={tmp_path}")
    assert tried(heddle.Run(tmp_path), "settings")[1] == "model=rgcn"


def test_a_sweep_compares_searches_whatever_their_winners(shop, searched, tmp_path):
    with staged(STUCK):
        auto(shop, tmp_path, seed=1)
    (row,) = compare([searched[0].run_dir, tmp_path], migrate.settings).splitlines()[1:]
    assert row.split()[2] == "2"


def test_the_dashboards_get_the_winners_curves(shop, tmp_path, monkeypatch):
    records = []
    board = SimpleNamespace(log=records.append, summarise=id, close=id)
    monkeypatch.setattr("heddle.reporting.trackers.TensorBoardTracker", lambda *_: board)
    with staged(STUCK, SOUND):
        auto(shop, tmp_path, epochs=2, tracking="tensorboard")
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert len(records) == 4 and records == list(map(json.loads, lines))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"trainer.budget_minutes": 1}, "this is for model=auto"),
        ({"model": "auto", "init_from": "runs/old"}, "init_from=runs/old"),
        ({"model": "auto", "trainer.evaluate": False}, "needs validation"),
    ],
)
def test_keys_that_cannot_go_together_are_refused(keys, message):
    with pytest.raises(HeddleError, match=message):
        compose(keys)


def test_data_without_validation_rows_is_refused(tmp_path):
    frames = shop_frames()
    frames["customers.csv"]["fold"] = ["train", "test"] * 150
    path = write_shop(tmp_path, frames, SPEC | {"predict": SPEC["predict"] | {"split": "fold"}})
    with pytest.raises(HeddleError, match="this data has none"):
        auto(path, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("merits", "hopeless"),
    [([1, 2], False), ([1, 2, 3], True), ([2, 4, 6], False), ([2, 8, 9, 9, 9, 9], True)],
)
def test_a_curve_is_hopeless_once_it_is_behind_and_flat(merits, hopeless):
    assert is_hopeless([(10 * (at + 1), own) for at, own in enumerate(merits)], 10) == hopeless
    assert not is_hopeless(list(enumerate(merits)), 10)


@pytest.mark.parametrize("recipe", [None, "forecast"])
@pytest.mark.parametrize("model", ["rgcn", "paths"])
def test_a_candidate_has_the_settings_that_its_command_would(model, recipe):
    composed = compose({"model": model, "trainer.lr": 0.5} | ({"recipe": recipe} if recipe else {}))
    own = settings_of(model, {"trainer.lr": 0.5}, recipe)
    assert replace(own, tracking=composed.tracking) == composed


# With the seed 3, links and edge labels have times. With 1, several relations are predicted.
@pytest.mark.slow
@pytest.mark.parametrize(("task", "seed"), [*((task, 3) for task in TASKS), ("link", 1)])
def test_every_candidate_of_every_task_trains(tmp_path, task, seed):
    with staged():
        run = auto(make_world(task, seed).graph(), tmp_path, **{"trainer.max_steps": 1})
    assert tried(run, "settings")[0] == "model=rgcn"
    assert len(tried(run)) > 1 and set(tried(run)) == {"won", "finished"}, tried(run, "note")
    assert run.predict().num_rows if task != "edge_label" else run.summary["test"]
