import statistics

import pytest
import yaml

from heddle.engine import migrate
from heddle.reporting.compare import compare, find_runs
from tests.helpers import ROOT, python, settings_from
from tests.shop import write_shop


def sweep(folder, *overrides):
    data = (
        "data=tables",
        f"data.path={write_shop(folder)}",
        "trainer.epochs=4",
        "report.enabled=false",
    )
    return python(ROOT / "train.py", "-m", *data, "run_dir=my sweep", *overrides, cwd=folder)


def stored(folder, name):
    return [
        yaml.safe_load((run / name).read_text())
        for run in find_runs([folder / "my sweep"])
        if (run / name).exists()
    ]


@pytest.mark.slow
def test_a_sweep_records_failures_and_ends_with_a_ranked_table(tmp_path):
    result = sweep(tmp_path, "model=mlp,rgcn", "trainer.metric=rmse,accuracy", "seed=0,1")
    assert result.returncode == 2 and "Traceback" not in result.stderr
    header, best, worst, *failed = result.stdout.splitlines()
    assert (
        header.split()[:2] == ["settings", "runs"]
        and len(failed) == 4
        and "no such metric" in failed[0]
    )
    values = [summary["valid"]["accuracy"] for summary in stored(tmp_path, "summary.json")[:2]]
    assert best.split()[:2] == ["model=rgcn", "2"] and worst.split()[0] == "model=mlp"
    assert f"{statistics.mean(values):.4f} +- {statistics.stdev(values):.4f}" in worst
    assert {config["tracking"]["group"] for config in stored(tmp_path, "config.yaml")} == {
        "my sweep"
    }
    assert len({path.name for path in tmp_path.glob("my sweep/*/wandb/offline-*/*.wandb")}) == 4
    table = compare(find_runs([tmp_path / "my sweep"]), migrate.settings)
    assert table.splitlines()[:3] == [header, best, worst]
    assert "holds a sweep already" in sweep(tmp_path, "seed=0,1").stderr


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_jobs_in_other_processes_report_back(tmp_path, launcher):
    jobs = f"hydra/launcher={launcher}", "tracking=none", "trainer.epochs=1", "model.dropout=0,2"
    result = sweep(tmp_path, *jobs)
    assert result.returncode == 2 and "Traceback" not in result.stderr, result.stderr
    _, finished, failed = result.stdout.splitlines()
    assert f"{stored(tmp_path, 'summary.json')[0]['valid']['accuracy']:.4f}" in finished
    assert failed.startswith("Failed: my sweep/1: model.dropout=2")
    assert not list(tmp_path.glob("my sweep/.jobs*"))
    if launcher == "joblib":  # submitit keeps each job's log in a file.
        assert "Job 0: " in result.stderr


@pytest.mark.slow
def test_a_resumed_sweep_reports_only_its_own_jobs(tmp_path):
    (tmp_path / "my sweep" / "7").mkdir(parents=True)
    (tmp_path / "my sweep" / "7" / "failure.txt").write_text("From an earlier, longer sweep.")
    result = sweep(tmp_path, "resume=true", "model.dropout=2,3", "--config-dir", tmp_path)
    assert result.returncode == 2, result.stderr
    assert [line[:18] for line in result.stdout.splitlines()] == [
        "Failed: my sweep/0",
        "Failed: my sweep/1",
    ]


@pytest.mark.slow
def test_the_optuna_sweep_maximises_the_validation_metric(tmp_path):
    result = sweep(
        tmp_path, "sweep=optuna", "hydra.sweeper.n_trials=3", "tracking=none", "trainer.metric=loss"
    )
    assert result.returncode == 0, result.stderr
    assert len({config["trainer"]["lr"] for config in stored(tmp_path, "config.yaml")}) == 3
    found = yaml.safe_load((tmp_path / "my sweep" / "optimization_results.yaml").read_text())
    assert found["best_value"] == -min(s["valid"]["loss"] for s in stored(tmp_path, "summary.json"))


def test_the_wandb_sweep_file_gives_valid_settings():
    parameters = yaml.safe_load((ROOT / "scripts" / "wandb_sweep.yaml").read_text())["parameters"]
    chosen = {
        key: options.get("values", [options.get("max")])[0] for key, options in parameters.items()
    }
    settings = settings_from(*(f"{key}={value}" for key, value in chosen.items()))
    assert (settings.model.num_bases, settings.trainer.lr) == (None, 0.03)
