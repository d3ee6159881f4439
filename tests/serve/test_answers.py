"""The server says what `heddle-predict` says, and refuses a bad request by its field."""

import datetime
import json
import shutil

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import heddle
from heddle.predict.predictor import Predictor
from heddle.runtime.errors import HeddleError
from tests.commands import command
from tests.serving import serving, train_world

IDS = ["user3", "user1", "user3"]
ITEMS = [f"item{number}" for number in range(6)]
PAIRS = [
    {"s": "user1", "d": "item2", "t": 22, "f": 0.5, "kind": "a"},
    {"s": "user4", "d": "item0", "t": 9.5, "f": None, "kind": "b"},
]
JSON = {"Content-Type": "application/json"}


def by_command(run_dir, folder, body):
    keys = []
    for key, value in body.items():
        if key in ("pairs", "examples", "candidates", "exclude"):
            rows = value if isinstance(value[0], dict) else {"id": value}
            pd.DataFrame(rows).to_csv(value := folder / f"{key}.csv", index=False)
        keys.append(f"{key}={','.join(value) if isinstance(value, list) else value}")
    command("predict", f"run_dir={run_dir}", f"output={folder / 'out.parquet'}", *keys)
    return parquet.read_table(folder / "out.parquet").to_pylist()


def assert_same(answer, key, expected):
    assert answer.status_code == 200, answer.text
    assert expected and answer.json() == {key: [pytest.approx(row, abs=1e-6) for row in expected]}


@pytest.mark.parametrize(
    ("task", "body"),
    [
        ("node", {"ids": IDS}),
        ("forecast", {"ids": IDS}),
        ("forecast", {"ids": ["new", *IDS], "unknown": "cold"}),
        ("forecast", {"ids": IDS, "at": 17}),
        ("forecast", {"examples": [{"id": "user1", "time": 8}, {"id": "user2", "time": 20}]}),
        ("link", {"ids": IDS[:2], "top_k": 3}),
        ("link", {"pairs": PAIRS}),
        ("link_forecast", {"ids": IDS, "candidates": ITEMS, "exclude": ITEMS[:1]}),
        ("link_forecast", {"ids": IDS, "exclude": [{"src": "user1", "dst": i} for i in ITEMS]}),
        ("node", {"similar": ITEMS[:2], "top_k": 2, "candidates": ITEMS}),
        ("link_forecast", {"ids": IDS, "at": "20", "top_k": 2, "relation": "main"}),
        ("link_forecast", {"pairs": PAIRS}),
        ("edge_label", {"pairs": PAIRS}),
    ],
)
def test_an_answer_is_the_commands(run_of, client_of, tmp_path, task, body):
    answer = client_of(task).post("/predict", json=body)
    assert_same(answer, "predictions", by_command(run_of(task), tmp_path, body))


@pytest.mark.parametrize(
    ("task", "body"),
    [
        ("node", {"ids": IDS[:2]}),
        ("forecast", {"ids": IDS[:1], "at": 17, "top": 3}),
        ("link_forecast", {"ids": IDS[:1], "relation": "main"}),
        ("edge_label", {"pairs": PAIRS}),
    ],
)
def test_reasons_are_those_of_the_run(run_of, client_of, task, body):
    keys = body | ({"pairs": pd.DataFrame(body["pairs"])} if "pairs" in body else {})
    expected = heddle.Run(run_of(task)).explain(**keys).to_pylist()
    assert_same(client_of(task).post("/explain", json=body), "reasons", expected)


@pytest.mark.parametrize("task", ["node", "forecast", "link_forecast"])
def test_new_rows_count_for_their_request_only(run_of, client_of, tmp_path, task):
    client, asked = client_of(task), {"ids": ["user1", "user3"], "at": 24}
    rows = {"main": [pair | {"w": 1} for pair in PAIRS]}
    newer = shutil.copytree(run_of(task).parent / "data", tmp_path / "data")
    table = pd.concat([pd.read_csv(newer / "main.csv"), pd.DataFrame(rows["main"])])
    table.to_csv(newer / "main.csv", index=False)
    before, found, after = (
        client.post("/predict", json=asked | more) for more in ({}, {"rows": rows}, {})
    )
    assert_same(
        found, "predictions", by_command(run_of(task), tmp_path, asked | {"data.path": newer})
    )
    assert before.json() == after.json() != found.json()


def test_edge_labels_by_paths(tmp_path):
    run_dir, body = train_world("edge_label", tmp_path, model="paths"), {"pairs": PAIRS}
    with serving(run_dir) as client:
        answer = client.post("/predict", json=body)
    assert_same(answer, "predictions", by_command(run_dir, tmp_path, body))


def test_a_pair_may_be_a_list(client_of):
    named, *listed = (
        client_of("link_forecast").post("/predict", json={"pairs": [pair]}).json()
        for pair in (
            {"src": "user1", "dst": "item2"},
            ["user1", "item2"],
            ["user1", "main", "item2"],
        )
    )
    assert named["predictions"][0]["dst"] == "item2" and listed == [named, named]


@pytest.mark.parametrize(("task", "key"), [("forecast", "ids"), ("edge_label", "pairs")])
def test_an_empty_list_gives_no_rows(client_of, task, key):
    assert client_of(task).post("/predict", json={key: []}).json() == {"predictions": []}


def test_dates_are_iso_and_what_is_not_a_number_is_null(client_of, monkeypatch):
    table = pa.table({"time": [datetime.datetime(2024, 3, 25, 14, 30)], "score": [float("nan")]})
    client = client_of("forecast")
    monkeypatch.setattr(Predictor, "answer", lambda *_: [table])
    found = client.post("/predict", json={"ids": IDS}).json()
    assert found == {"predictions": [{"time": "2024-03-25T14:30:00", "score": None}]}


@pytest.mark.parametrize(
    ("task", "body", "start"),
    [
        ("forecast", {"ids": ["user1", "nobody"]}, "ids: the graph has no user 'nobody'"),
        ("forecast", {}, "ids: say what to score"),
        ("forecast", {"ids": "user1"}, "ids: Input should be a valid list"),
        ("forecast", {"ids": ["user1", True]}, "ids[1]: expected text or a number"),
        ("forecast", {"ids": [float("nan")]}, "ids[0]: expected"),
        ("forecast", {"ids": ["\ud800"]}, "ids[0]: expected"),
        ("forecast", {"ids": [" "]}, "ids: expected"),
        ("forecast", {"ids": IDS, "at": "soon"}, "at: "),
        ("forecast", {"ids": IDS, "top_k": 3}, "top_k: "),
        ("forecast", {"ids": IDS, "output": "x.csv"}, "output: Extra inputs"),
        ("forecast", [], "body: "),
        ("forecast", {"ids": IDS, "rows": {"mian": [{}]}}, "rows.mian: "),
        (
            "forecast",
            {"ids": IDS, "rows": {"main": [PAIRS[0] | {"t": "noon"}]}},
            "rows.main[0].t: ",
        ),
        (
            "forecast",
            {"ids": IDS, "rows": {"user": [{"id": "user1", "t": 1}]}},
            "rows.user[0].id: ",
        ),
        ("link", {"ids": IDS, "top_k": 0}, "top_k: "),
        ("link", {"ids": IDS, "relation": "mian"}, "relation"),
        ("link", {"pairs": [PAIRS[0], PAIRS[1] | {"d": 7}]}, "pairs, row 2, column 'd'"),
        ("link", {"pairs": [PAIRS[0], {"s": "user1"}]}, "pairs, row 2, column 'd'"),
        ("link", {"pairs": [PAIRS[0] | {"t": {"a": 1}}]}, "pairs[0].t: expected"),
        ("edge_label", {"pairs": [PAIRS[0] | {"t": "noon"}]}, "pairs, row 1, column 't'"),
    ],
)
def test_a_bad_field_is_named(run_of, client_of, task, body, start):
    answer = client_of(task).post("/predict", content=json.dumps(body), headers=JSON)
    assert answer.status_code == 422 and answer.json()["detail"].startswith(start), answer.text
    assert str(run_of(task).parents[1]) not in answer.text


def test_an_error_shows_no_folder_or_database(run_of, client_of, monkeypatch):
    def refuse(*_):
        raise HeddleError(f"See {file}, row 2, and postgresql://ann@db/shop, table 'a/b'.")

    client, file = client_of("forecast"), run_of("forecast").parent / "data" / "main.csv"
    monkeypatch.setattr(Predictor, "answer", refuse)
    detail = client.post("/predict", json={"ids": IDS}).json()["detail"]
    assert detail == "See main.csv, row 2, and table 'a/b'."


@pytest.mark.parametrize("content", [b'{"ids": [', b"[" * 100_000, b'{"ids": ["\xff"]}'])
def test_a_body_that_is_not_json(client_of, content):
    assert client_of("forecast").post("/predict", content=content, headers=JSON).status_code == 400


def test_a_new_node_gets_an_embedding(run_of, client_of):
    rows = {"user": [{"id": "new", "x": 2, "t": 1}]}
    body = {"ids": ["new", "gone", "user1"], "rows": rows, "unknown": "skip"}
    expected = heddle.Run(run_of("forecast")).embed("user", **body).to_pylist()
    answer = client_of("forecast").post("/embed", json=body | {"node_type": "user"})
    assert [row["id"] for row in expected] == ["new", "user1"]
    assert answer.json() == {"embeddings": expected}


def test_no_request_names_a_file(run_of, client_of):
    client, file = client_of("link"), str(run_of("link").parent / "data" / "main.csv")
    for route, body in [
        ("/predict", {"pairs": file}),
        ("/predict", {"pairs": [file]}),
        ("/predict", {"examples": file}),
        ("/predict", {"candidates": file, "ids": IDS}),
        ("/predict", {"exclude": file, "ids": IDS}),
        ("/predict", {"exclude": [file], "ids": IDS}),
        ("/predict", {"rows": file}),
        ("/predict", {"rows": {"main": file}}),
        ("/predict", {"rows": {"main": [file]}}),
        ("/explain", {"pairs": file}),
        ("/reload", {"run_dir": file}),
    ]:
        answer = client.post(route, json=body)
        assert answer.status_code == 422 and answer.json()["detail"].startswith((*body,)), body
    assert client.get(file).status_code == 404


def test_a_forecast_from_before_every_target_has_no_rows(client_of):
    answer = client_of("link_forecast").post("/predict", json={"ids": ["user1"], "at": -5})
    assert (answer.status_code, answer.json()) == (200, {"predictions": []})
