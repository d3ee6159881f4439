"""Starting and stopping `heddle-serve`. Nothing here listens anywhere but on loopback."""

import http.client
import json
import os
import socket
import subprocess
import sys
import time

import httpx
import pytest

from heddle.predict.serve.command import allowed_address
from heddle.predict.serve.settings import TOKEN_VARIABLE, ServeSettings
from tests.commands import command
from tests.helpers import ROOT
from tests.serving import serving, train_world


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1"])
def test_another_address_needs_a_token(monkeypatch, host):
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("It tried to listen."))
    monkeypatch.setenv(TOKEN_VARIABLE, " ")
    assert TOKEN_VARIABLE in command("serve", "run_dir=none", f"host={host}", status=2).stderr
    assert allowed_address(ServeSettings("none", host=host), "sesame")[-1][1] == 8000


@pytest.mark.parametrize("host", [ServeSettings.host, "localhost", "::1"])
def test_loopback_needs_none(host):
    assert allowed_address(ServeSettings("none", host=host), "")[-1][0] in ("127.0.0.1", "::1")


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = f"port={other.getsockname()[1]}"
        errors = command("serve", "run_dir=none", port, status=2).stderr
    assert f"{port}: Address already in use" in errors


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install '.[serve]'" in command("serve", "run_dir=none", "port=0", status=2).stderr


def test_a_run_without_predictions(tmp_path):
    run_dir = train_world("node", tmp_path, task="unsupervised")
    with serving(run_dir) as client:
        assert "only embeddings" in client.post("/predict", json={"ids": ["user1"]}).text
        answer = client.post("/embed", json={"node_type": "user", "ids": ["user1"]})
    assert len(answer.json()["embeddings"][0]["embedding"]) == 8


@pytest.mark.slow
def test_sigterm_lets_a_request_finish(run_of):
    program = "from heddle.cli import serve; serve()"
    with subprocess.Popen(
        [sys.executable, "-c", program, f"run_dir={run_of('forecast')}", "port=0"],
        cwd=ROOT,
        env=os.environ | {TOKEN_VARIABLE: "sesame"},
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            address = httpx.URL(server.stdout.readline().strip())
            assert address.host == "127.0.0.1"
            body = b'{"ids": ["user1"]}'
            headers = {"Authorization": "Bearer sesame", "Content-Type": "application/json"}
            begun = http.client.HTTPConnection(address.host, address.port, timeout=60)
            begun.request("POST", "/predict", body[:5], headers | {"Content-Length": len(body)})
            assert httpx.get(address.join("/metrics"), trust_env=False).status_code == 401
            server.terminate()
            with pytest.raises(ConnectionError):
                for _ in range(1000):
                    socket.create_connection((address.host, address.port)).close()
                    time.sleep(0.05)
            begun.send(body[5:])
            assert json.load(begun.getresponse())["predictions"][0]["id"] == "user1"
            assert server.wait(60) == 0
        finally:
            server.kill()
