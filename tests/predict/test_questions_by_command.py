"""The questions that `heddle-predict` takes, and the recipes of `heddle-train`, end to end."""

import json
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
import yaml

from heddle import config, overrides
from tests.commands import command, quick
from tests.helpers import ROOT, python
from tests.training.test_resume import assert_same_run

IDS = ["007", "7", "Ann Lee", "a,b", "${x}", "1e3", "true", "O'Neil", *(f"c{n}" for n in range(22))]
RECIPE = overrides.recipe_values("forecast")


def write_graph(folder, predict, date_format="%Y-%m-%d", **edge):
    random = np.random.default_rng(0)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(120, size=400), "D")
    sales = {"customer": random.choice(IDS, 400), "product": random.integers(9, size=400)}
    pd.DataFrame(sales | {"day": days.strftime(date_format)}).to_csv(
        folder / "sales.csv", index=False
    )
    ends = {"src": "customer", "dst": "product"}
    edge |= {end: {"type": name, "column": name} for end, name in ends.items()}
    spec = {"edges": {"bought": {"file": "sales.csv", "time": "day", **edge}}, "predict": predict}
    (folder / "graph.yaml").write_text(yaml.safe_dump(spec))
    return folder / "graph.yaml"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    predict = {
        "node": "customer",
        "forecast": {"of": "bought", "aggregate": "any"},
        "horizon": "1w",
        "split": {"by": "time", "valid": "2024-03-20", "test": "2024-04-03"},
    }
    return write_graph(tmp_path_factory.mktemp("forecast"), predict)


@pytest.fixture(scope="module")
def run(path):
    own = "trainer.max_steps=4", "trainer.lr=0.01", "sampler.batch_size=64"
    command("train", *quick(path), *own, "run_dir=run", cwd=path.parent)
    return path.parent / "run"


@pytest.fixture
def ask(run, tmp_path):
    def answer(*keys, run=run):
        output = "output=out.parquet", "overwrite=true"
        command("predict", f"run_dir={run}", *keys, *output, cwd=tmp_path)
        return pd.read_parquet(tmp_path / "out.parquet")

    return answer


@pytest.mark.parametrize(
    ("typed", "ids"),
    [
        ("[007,7]", ["007", "7"]),
        ("007", ["007"]),
        ("Ann Lee", ["Ann Lee"]),
        ("[true, Ann Lee, 1e3,${x}]", ["true", "Ann Lee", "1e3", "${x}"]),
        ("['a,b',007,1e3, \"7\"]", ["a,b", "007", "1e3", "7"]),
        ("'a,b'", ["a,b"]),
        ("[O'Neil,'O\\'Neil']", ["O'Neil", "O'Neil"]),
    ],
)
def test_ids_are_text_as_typed(ask, typed, ids):
    assert ask(f"ids={typed}").id.tolist() == ids


def test_a_time_and_a_table_of_examples_give_the_scores_of_training(ask, run, tmp_path):
    written = pd.read_parquet(run / "predictions.parquet").query("split == 'test'")
    day = pd.Timestamp(written.time.iloc[0])
    written = written[written.time == written.time.iloc[0]]
    written[["id", "time"]][::-1].to_csv(tmp_path / "asked.csv", index=False)
    for key in (f"at={day:%Y-%m-%d}", f"at={day:%Y-%m-%d %H:%M:%S}", "examples=asked.csv"):
        found = ask(key).set_index("id").loc[written.id]
        np.testing.assert_allclose(found.probability, written.probability, atol=1e-6)
        assert found.label.tolist() == written.label.tolist()
    assert pd.Timestamp(ask().time.iloc[0]) > day


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("ids=[07]", "no customer '07'"),
        ("at=soon", "soon"),
        ("examples=none.csv", "none.csv"),
        ("model.layer=my.Layer", "only with a run of model=custom"),
    ],
)
def test_a_bad_question_is_named(run, key, message):
    assert message in command("predict", f"run_dir={run}", key, status=2).stderr
    assert len(list(run.glob("*.parquet"))) == 1


def test_evaluate_prints_only_the_metrics(run):
    printed = json.loads(command("predict", f"run_dir={run}", "evaluate=true").stdout)
    summary = json.loads((run / "summary.json").read_text())
    assert printed == {split: pytest.approx(summary[split]) for split in ("valid", "test")}


def test_the_graph_is_built_once_for_each_state_of_its_tables(run, path, tmp_path):
    shutil.copy(path, tmp_path)
    sales = (path.parent / "sales.csv").read_text()
    keys = f"run_dir={run}", "data.path=graph.yaml", "output=out.csv"
    for more in ("", "new,1,2024-04-01\n"):
        (tmp_path / "sales.csv").write_text(sales + more)
        logs = [command("predict", *keys, cwd=tmp_path).stderr for _ in range(2)]
        assert ["Building the graph" in log for log in logs] == [True, False]
        assert len(pd.read_csv(tmp_path / "out.csv")) == len(IDS) + bool(more)


def test_pairs_are_read_on_the_clock_of_training(ask, tmp_path):
    path = write_graph(tmp_path, {"edge": "bought"}, "%d/%m/%Y", date_order="day_first")
    command("train", *quick(path), "run_dir=links", cwd=tmp_path)

    def score(day):
        (tmp_path / "pairs.csv").write_text(f"customer,product,day\n007,1,{day}\n")
        return ask("pairs=pairs.csv", run="links").score[0]

    spreadsheet_day = 45296
    assert score("05/01/2024") == score(spreadsheet_day) == score("2024-01-05")
    assert score("2024-01-05") != score("2024-05-01")


def test_a_link_forecast_has_its_recipe_and_replaces_its_outputs(ask, tmp_path):
    split = {"by": "time", "valid": "2024-03-20", "test": "2024-04-03"}
    path = write_graph(
        tmp_path, {"edge": "bought", "horizon": "1w", "repeats": True, "split": split}
    )
    command("train", *quick(path), "run_dir=links", cwd=tmp_path)
    assert stored(tmp_path / "links")["model.history"]
    (tmp_path / "pairs.csv").write_text("customer,product\n007,1\n")
    questions = "ids=007 top_k=3 at=2024-03-01", "pairs=pairs.csv", "ids=[007,7] top_k=1"
    assert [len(ask(*keys.split(), run="links")) for keys in questions] == [3, 1, 2]


def test_a_users_layer_is_imported_only_when_it_is_named_again(ask, path, tmp_path):
    (tmp_path / "named_again.py").write_text("from torch_geometric.nn import SAGEConv as Mine")
    layer = "model.layer=named_again.Mine"
    own = "model=custom", layer, "model.ages=false", "run_dir=own"
    command("train", *quick(path), *own, cwd=tmp_path)
    assert "name it again" in command("predict", "run_dir=own", cwd=tmp_path, status=2).stderr
    assert len(ask(layer, run="own")) == len(ask())


def stored(folder):
    groups = yaml.safe_load((folder / "config.yaml").read_text())
    return {key: groups[key.split(".")[0]][key.split(".")[1]] for key in RECIPE}


def test_a_forecast_has_its_recipe_under_the_users_keys(run):
    assert RECIPE["trainer.lr"] != config.Settings().trainer.lr == 0.01
    assert stored(run) == RECIPE | {"trainer.lr": 0.01, "sampler.batch_size": 64}


def test_the_stored_command_is_short_and_repeats_the_run_in_parts(run, tmp_path):
    words = shlex.split(json.loads((run / "summary.json").read_text())["command"])[1:]
    assert {word.partition("=")[0] for word in words} == {
        *("model", "data", "data.path", "report.enabled"),
        *("sampler.batch_size", "trainer.max_steps", "trainer.lr"),
    }
    again = *words, "tracking=none", f"run_dir={tmp_path}"
    command("train", *again)
    assert_same_run(run, tmp_path)
    command("train", *again, "resume=true", "trainer.max_steps=5")
    assert json.loads((tmp_path / "summary.json").read_text())["steps"] == 5


def test_a_users_configs_go_on_top_of_the_recipe_in_a_sweep(path, tmp_path):
    (tmp_path / "mine" / "experiment").mkdir(parents=True)
    for name, text in {
        "own": "model: {dropout: 0.5}",
        "plain": "defaults: [{override /recipe: none}]",
    }.items():
        (tmp_path / "mine" / "experiment" / f"{name}.yaml").write_text(
            f"# @package _global_\n{text}"
        )
    jobs = "experiment=own,plain", "run_dir=${sweep}"
    command("train", "-m", "--config-dir", "mine", *quick(path), *jobs, cwd=tmp_path)
    own, plain = (tmp_path / "${sweep}" / job for job in "01")
    assert stored(own) == RECIPE | {"model.dropout": 0.5}
    assert stored(plain)["trainer.lr"] == 0.01
    assert "recipe=none" in json.loads((plain / "summary.json").read_text())["command"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_job_in_another_process_has_the_recipe(path, tmp_path, launcher):
    jobs = f"hydra/launcher={launcher}", "run_dir=sweep"
    result = python(ROOT / "train.py", "-m", *quick(path), *jobs, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert stored(tmp_path / "sweep" / "0") == RECIPE
