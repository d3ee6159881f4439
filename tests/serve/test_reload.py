"""A reload is whole or not at all."""

import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import heddle
from heddle.engine.checkpoint import BEST
from heddle.predict.serve import service
from tests.serving import serving, train_world

ASKED = {"ids": [f"user{number}" for number in range(6)], "at": 23}


class Files:
    """A run and its tables, which go from one version to the other: both weights and edges."""

    def __init__(self, folder):
        self.run_dir = train_world("forecast", folder)
        other = train_world(
            "forecast",
            folder / "other",
            seed=1,
            run_dir=folder / "second",
            **{"data.path": folder / "data" / "graph.yaml"},
        )
        self.best, self.edges = self.run_dir / BEST, folder / "data" / "main.csv"
        lines = self.edges.read_text().splitlines(keepends=True)
        self.versions = [(self.best.read_bytes(), lines), ((other / BEST).read_bytes(), lines[:-9])]
        self.answers = []
        for version in (0, 1):
            self.switch(version)
            self.answers.append(heddle.Run(self.run_dir).predict(**ASKED).to_pylist())
        assert self.answers[0] != self.answers[1]

    def switch(self, version):
        weights, lines = self.versions[version]
        self.best.write_bytes(weights)
        self.edges.write_text("".join(lines))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("reloads"))


@pytest.fixture
def client(files):
    files.switch(0)
    with serving(files.run_dir) as client:
        yield client


def ask(client):
    answer = client.post("/predict", json=ASKED)
    assert answer.status_code == 200, answer.text
    return int(answer.headers["Heddle-Version"]), answer.json()["predictions"]


def test_files_count_only_from_the_reload_on(files, client):
    old = weakref.ref(client.service.current.predictor)
    files.switch(1)
    assert ask(client) == (1, files.answers[0])
    assert client.post("/reload").json() == client.get("/health").json()
    assert ask(client) == (2, files.answers[1])
    assert old() is None


def test_every_answer_under_reloads_is_of_one_version(files, client):
    done = threading.Event()

    def keep_asking():
        seen = [ask(client)]
        while not done.is_set():
            seen.append(ask(client))
        return seen

    with ThreadPoolExecutor(3) as pool:
        askers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            for number in range(2, 6):
                files.switch((number - 1) % 2)
                assert client.post("/reload").json()["version"] == number == ask(client)[0]
        finally:
            done.set()
    seen = [answer for asker in askers for answer in asker.result()]
    assert len({number for number, _ in seen}) > 1
    assert all(rows == files.answers[(number - 1) % 2] for number, rows in seen)


def test_requests_are_answered_while_a_reload_loads(files, client, monkeypatch):
    loading, go_on, snapshot = threading.Event(), threading.Event(), service.snapshot

    def slowly(*arguments):
        loaded = snapshot(*arguments)
        loading.set()
        assert go_on.wait(60)
        return loaded

    monkeypatch.setattr(service, "snapshot", slowly)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(client.post, "/reload")
        assert loading.wait(60)
        files.switch(1)  # Too late for the first reload, so the second must load for itself.
        second = pool.submit(client.post, "/reload")
        assert ask(client) == (1, files.answers[0])
        go_on.set()
    assert first.result().status_code == second.result().status_code == 200
    assert ask(client) == (3, files.answers[1])


@pytest.mark.parametrize(
    "damage",
    [
        lambda files: files.best.write_bytes(files.best.read_bytes()[:999]),
        lambda files: files.best.unlink(),
        lambda files: files.edges.write_text("other,columns\n1,2\n"),
        lambda files: files.edges.unlink(),
    ],
)
def test_a_bad_reload_leaves_the_old_one_serving(files, client, damage, caplog):
    damage(files)
    answer, folder = client.post("/reload"), files.run_dir.parent.name
    assert answer.status_code == 409 and folder not in answer.text and folder in caplog.text
    assert ask(client) == (1, files.answers[0])
    files.switch(1)
    assert client.post("/reload").status_code == 200 and ask(client) == (2, files.answers[1])


def test_an_unfinished_run_is_never_loaded(files, tmp_path, caplog):
    killed, link = shutil.copytree(files.run_dir, tmp_path / "killed"), tmp_path / "live"
    (killed / "summary.json").unlink()
    with pytest.raises(heddle.HeddleError, match="has not finished"), serving(killed):
        pass
    files.switch(0)
    link.symlink_to(files.run_dir)
    with serving(link) as client:
        link.unlink()
        link.symlink_to(killed)
        assert client.post("/reload").status_code == 409 and "has not finished" in caplog.text
        assert ask(client) == (1, files.answers[0])
        (killed / "metrics.jsonl").unlink()  # What is left is a model that was copied by itself.
        assert client.post("/reload").status_code == 200


def test_a_version_that_cannot_answer_is_not_taken(files, client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(service.Predictor, "answer", lambda *_: 1 / 0)
        assert client.post("/reload").status_code == 409
    assert ask(client) == (1, files.answers[0])


def test_no_request_reads_the_files(files, client, caplog):
    rows = {"main": [{"s": "user1", "d": "new", "t": 22, "w": 1, "kind": "a"}]}
    run = heddle.Run(files.run_dir)
    expected = run.predict(**ASKED, rows=rows).to_pylist(), run.explain("user1").to_pylist()
    for path in (files.best, files.edges):
        path.unlink()
    assert ask(client) == (1, files.answers[0])
    with_rows = client.post("/predict", json=ASKED | {"rows": rows}).json()["predictions"]
    reasons = client.post("/explain", json={"ids": ["user1"]}).json()["reasons"]
    assert (with_rows, reasons) == expected and "worked back" not in caplog.text
