"""Clients that leave, stall or ask for much do not keep the server from the others."""

import http.client
import json
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from heddle.predict.predictor import Predictor
from heddle.predict.serve import app
from tests.serving import serving

ONE, THREE = {"ids": ["user1"]}, {"ids": ["user1", "user2", "user3"]}
HEAD = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
STARTS = (b"", HEAD, HEAD + b"Content-Length: 100\r\n\r\n{")


@pytest.fixture
def work(monkeypatch):
    """`done` lists each prediction and each explained id. None starts until `go_on` is set."""

    class Work:
        done, begun, go_on = [], threading.Event(), threading.Event()

    def note(kind):
        Work.begun.set()
        assert Work.go_on.wait(60)
        Work.done.append(kind)

    def explain(*given):
        for explanation in explanations(*given):
            note("explain")
            yield explanation

    answer, explanations = Predictor.answer, app.explanations
    monkeypatch.setattr(Predictor, "answer", lambda *given: note("predict") or answer(*given))
    monkeypatch.setattr(app, "explanations", explain)
    yield Work
    Work.go_on.set()


@pytest.fixture(scope="module")
def client(run_of):
    with serving(run_of("forecast"), request_seconds=1) as client:
        yield client


def wait_for_line(client, length):
    for _ in range(6000):
        if client.service.questions.length == length:
            return
        time.sleep(0.01)
    pytest.fail(f"The line never had {length} requests.")


def connection_to(client):
    return closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60))


def test_work_for_clients_that_have_gone_is_dropped(client, work):
    with ExitStack() as stack:
        for route in ("/explain", "/explain", "/predict"):
            connection = stack.enter_context(connection_to(client))
            connection.request(
                "POST", route, json.dumps(THREE), {"Content-Type": "application/json"}
            )
            assert work.begun.wait(60)
        wait_for_line(client, 3)
    wait_for_line(client, 0)
    work.go_on.set()
    assert client.post("/predict", json=ONE).status_code == 200
    assert work.done == ["explain", "predict"]


def test_a_prediction_waits_for_one_explained_id_at_most(client, work):
    with ThreadPoolExecutor(3) as pool:
        long = [pool.submit(client.post, "/explain", json=THREE) for _ in range(2)]
        wait_for_line(client, 2)
        short = pool.submit(client.post, "/predict", json=ONE)
        wait_for_line(client, 3)
        work.go_on.set()
    assert work.done == ["explain", "predict", *["explain"] * 5]
    assert short.result().status_code == 200
    assert (
        long[0].result().json()
        == long[1].result().json()
        == client.post("/explain", json=THREE).json()
    )


def stalled(stack, client, start):
    connection = stack.enter_context(
        socket.create_connection(("127.0.0.1", client.base_url.port), 30)
    )
    connection.sendall(start)
    return connection


def test_stalled_requests_are_closed(client):
    with ExitStack() as stack:
        connections = [stalled(stack, client, start) for start in STARTS]
        reused = stack.enter_context(connection_to(client))
        reused.request("GET", "/health")
        reused.getresponse().read()
        reused.send(HEAD)
        assert [connection.recv(1) for connection in (*connections, reused.sock)] == [b""] * 4


@pytest.mark.parametrize("start", STARTS[1:])
def test_a_slow_drip_is_closed(client, start):
    with ExitStack() as stack:
        connection, sent = stalled(stack, client, start), 0
        while sent < 90 and not select.select([connection], [], [], 0.2)[0]:
            sent += connection.send(b"x")
    assert sent < 90


def test_the_deadline_spares_a_long_wait_and_a_pause_between_requests(client, work):
    with connection_to(client) as resting, ThreadPoolExecutor(1) as pool:
        resting.request("GET", "/health")
        resting.getresponse().read()
        waiting = pool.submit(client.post, "/predict", json=ONE)
        time.sleep(1.5)
        work.go_on.set()
        resting.request("GET", "/health")
        assert resting.getresponse().status == waiting.result().status_code == 200


def test_stalled_requests_do_not_hold_up_a_stop(run_of, caplog):
    with ExitStack() as stack:
        with serving(run_of("forecast"), request_seconds=600, stop_seconds=30) as client:
            connections = [stalled(stack, client, start) for start in STARTS]
            assert client.get("/health").status_code == 200
        assert [connection.recv(1) for connection in connections] == [b""] * 3
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
