"""Control characters in users' names are shown, and not obeyed."""

import json
import logging

import pytest
import yaml

import heddle
from heddle.engine import migrate
from heddle.reporting.compare import compare
from heddle.runtime.terminal import printable
from tests.helpers import ROOT, python
from tests.shop import write_shop

NAME, SHOWN = "a\x1b[2J\x07\r\x9b\u202eb", r"a\x1b[2J\x07\r\x9b\u202eb"


def test_ordinary_text_is_left_alone():
    text = "Café 東京 Auf\u200clage C:\\new 100%\nnext line"
    assert printable(text) == text and printable(NAME) == printable(SHOWN) == SHOWN


def test_the_librarys_log_and_errors(tmp_path, caplog):
    path = write_shop(tmp_path)
    spec = yaml.safe_load(path.read_text())
    spec["edges"][NAME] = spec["edges"].popitem()[1]
    path.write_text(yaml.safe_dump(spec))
    settings = {"tracking": "none", "trainer.max_steps": 1, "trainer.evaluate": False}
    with caplog.at_level(logging.INFO, "heddle"):
        heddle.train(path, run_dir=tmp_path / "run", **settings)
    assert SHOWN in caplog.text and "\x1b" not in "".join(caplog.messages)
    with pytest.raises(heddle.HeddleError) as refused:
        heddle.train(path, run_dir=tmp_path / "other", **settings, **{"data.drop_relations": ["?"]})
    assert SHOWN in str(refused.value)


def test_other_loggers_are_left_alone(caplog):
    logging.getLogger("heddles").warning("%s", NAME)
    assert caplog.messages == [NAME]


def test_a_commands_error(tmp_path):
    result = python(ROOT / "train.py", f"model='{NAME}'", cwd=tmp_path)
    assert result.returncode == 2 and SHOWN in result.stderr, result.stderr


def test_the_table_of_runs(tmp_path):
    runs = [tmp_path / f"{NAME}{number}" for number in range(4)]
    for run in runs:
        run.mkdir()
    summary = {"metric": "mrr", "lower_is_better": False, "valid": {"mrr": 0.5}, "test": {}}
    for run, config in zip(runs, [{NAME: NAME}, {NAME: "plain"}], strict=False):
        (run / "config.yaml").write_text(yaml.safe_dump(config))
        (run / "summary.json").write_text(json.dumps(summary))
    (runs[2] / "failure.txt").write_text(NAME, encoding="utf-8")
    header, *rows = compare(runs, migrate.settings).split("\n")
    assert len(rows) == 4 and all(row.isprintable() and SHOWN in row for row in rows)
    assert rows[0].index("mrr") == rows[1].index("mrr") == header.index("metric")
