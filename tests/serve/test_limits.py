"""Limits, who may ask, and what the server says of itself."""

import http.client
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urljoin

import pytest
from prometheus_client.parser import text_string_to_metric_families

from heddle.predict.predictor import Predictor
from tests.serving import serving

ONE = {"ids": ["user1"]}


@pytest.fixture(scope="module")
def client(run_of):
    limits = {
        "body_bytes": 500,
        "ids": 3,
        "explained": 2,
        "targets": 30,
        "scored": 30,
        "waiting": 2,
    }
    with serving(run_of("link_forecast"), **limits) as client:
        yield client


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(own.value for own in samples if (own.name, own.labels) == (name, labels))


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("size", "status"), [(500, 200), (501, 413)])
def test_the_size_of_a_body(client, chunked, size, status):
    body = b'{"ids": ["user1"]}'.ljust(size)
    content = iter([body[:300], body[300:]]) if chunked else body
    answer = client.post("/predict", content=content, headers={"Content-Type": "application/json"})
    assert answer.status_code == status


@pytest.mark.parametrize(
    ("header", "start"),
    [({"Content-Length": 10**9}, b""), ({"Transfer-Encoding": "chunked"}, b"fff\r\n" + b" " * 600)],
)
def test_a_large_body_is_refused_before_it_ends(client, header, start):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    connection.request("POST", "/predict", start, header)
    assert connection.getresponse().status == 413
    connection.close()


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("/predict", {"ids": ["user1"] * 4}, "ids"),
        ("/predict", {"pairs": [["user1", "item1"]] * 4}, "pairs"),
        ("/predict", {"ids": ["user1"] * 3, "top_k": 11}, "top_k"),
        ("/predict", {"ids": ["user1"] * 3, "candidates": ["item1"] * 11}, "candidates"),
        ("/explain", {"ids": ["user1"] * 3}, "ids"),
    ],
)
def test_too_much_in_one_request(client, route, body, field):
    answer = client.post(route, json=body)
    assert answer.status_code == 413 and answer.json()["detail"].startswith(field)


def test_as_much_as_the_limits_allow(client):
    assert client.post("/predict", json={"ids": ["user1"] * 3, "top_k": 10}).status_code == 200


def test_a_full_line_refuses_at_once_and_then_recovers(client, monkeypatch):
    go_on, answer = threading.Event(), Predictor.answer
    monkeypatch.setattr(Predictor, "answer", lambda *given: go_on.wait(60) and answer(*given))
    with ThreadPoolExecutor(3) as pool:
        held = [pool.submit(client.post, "/predict", json=ONE) for _ in range(3)]
        while metric(client, "heddle_waiting_requests") < 2:
            assert not any(request.done() for request in held)
            time.sleep(0.01)
        refused, health = client.post("/predict", json=ONE), client.get("/health")
        go_on.set()
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    assert health.json() == {"status": "ok", "task": "link_forecast", "version": 1}
    assert [request.result().status_code for request in held] == [200] * 3
    assert client.post("/predict", json=ONE).status_code == 200


@pytest.mark.parametrize(("error", "status"), [(MemoryError, 503), (KeyError, 500)])
def test_a_crash_shows_nothing_and_ends_nothing(client, monkeypatch, error, status):
    def crash(*_):
        raise error("/private/place")

    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "answer", crash)
        answer = client.post("/predict", json=ONE, headers={"Connection": "close"})
    assert answer.status_code == status and "private" not in answer.text
    assert metric(client, "heddle_requests_total", route="/predict", status=str(status)) >= 1
    assert client.post("/predict", json=ONE).status_code == 200


def test_metrics_count_requests_and_hold_no_text_of_theirs(client):
    def counts():
        return [
            metric(client, "heddle_requests_total", route="/predict", status="200"),
            metric(client, "heddle_requests_total", route="other", status="404"),
            metric(client, "heddle_request_seconds_count", route="/predict"),
        ]

    before = counts()
    for ids in (["user1"], ["nobody"]):
        client.post("/predict", json={"ids": ids})
    client.get("/nobody")
    assert [new - old for new, old in zip(counts(), before, strict=True)] == [1, 1, 2]
    assert "nobody" not in client.get("/metrics").text


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:80", "Origin": "http://localhost:80"}, 200),
        ({"Host": "site.invalid"}, 400),
        ({"Origin": "http://site.invalid"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ],
)
@pytest.mark.parametrize(("route", "body"), [("/predict", ONE), ("/reload", {})])
def test_a_page_of_another_site_cannot_ask(client_of, route, body, headers, status):
    assert client_of("forecast").post(route, json=body, headers=headers).status_code == status


def test_with_a_token_only_health_and_the_page_are_open(run_of):
    with serving(run_of("forecast"), "sesame") as client:
        for wrong in (b"", b"Bearer", b"Bearer sesam", b"Basic sesame", b"Bearer \xe9"):
            for method, path in [("GET", "/metrics"), ("POST", "/reload"), ("POST", "/predict")]:
                answer = client.request(method, path, json=ONE, headers={"Authorization": wrong})
                assert (answer.status_code, answer.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert client.post("/explain", json=ONE).status_code == 401
        assert client.get("/health").json()["version"] == 1
        assert client.get("/openapi.json").json()["paths"]["/predict"]["post"]["security"]
        right = {"Authorization": "Bearer sesame", "Host": "scores.invalid"}
        assert client.post("/predict", json=ONE, headers=right).status_code == 200


def test_the_page_takes_all_that_it_needs_from_the_server(client):
    page = client.get("/docs")
    needed = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", page.text)
    assert len(needed) == 4 and "//" not in "".join(needed)
    assert all(client.get(urljoin("/docs", link)).status_code == 200 for link in needed)
    assert "500 bytes, and 3 ids" in client.get("/openapi.json").json()["info"]["description"]
