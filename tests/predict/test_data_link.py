"""A run that was trained through a symbolic link scores what the link leads to now."""

import pytest

import heddle
from heddle.runtime.files import absolute_with_links
from tests.predict.growing_shop import SEGMENT, TABLES, spec_of, write

QUICK = {"model.hidden_channels": 4, "trainer.epochs": 1, "trainer.evaluate": False}


@pytest.mark.parametrize("as_setting", [True, False])
def test_a_run_follows_a_link_that_is_moved(tmp_path, monkeypatch, as_setting):
    write(tmp_path / "november", spec_of(SEGMENT), TABLES)
    write(tmp_path / "december", spec_of(SEGMENT), TABLES, {"customer": [{"customer": "new"}]})
    (link := tmp_path / "current").symlink_to("november")
    monkeypatch.chdir(tmp_path)
    path, keys = "current/graph.yaml", QUICK | {"run_dir": tmp_path / "run"}
    if as_setting:
        run = heddle.train(data="tables", **keys | {"data.path": path})
    else:
        run = heddle.train(path, **keys)
    monkeypatch.chdir(run.run_dir)
    assert "new" not in run.predict()["id"].to_pylist()
    link.unlink()
    link.symlink_to("december")
    for opened in (run, heddle.Run(run.run_dir)):
        assert "new" in opened.predict()["id"].to_pylist()


def test_two_dots_leave_the_folder_that_a_link_leads_to(tmp_path):
    (tmp_path / "exports" / "may").mkdir(parents=True)
    (tmp_path / "link").symlink_to("exports/may")
    (tmp_path / "exports" / "current").symlink_to("may")
    found = absolute_with_links(tmp_path / "link" / ".." / "current")
    assert found == tmp_path.resolve() / "exports" / "current"
