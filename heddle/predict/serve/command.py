"""The `heddle-serve` command: where it listens, and how it starts and stops."""

import gc
import ipaddress
import os
import signal
import socket
from functools import partial
from typing import Any

import uvicorn

from heddle.predict.serve.app import build_app
from heddle.predict.serve.connection import TimedConnection
from heddle.predict.serve.service import Service
from heddle.predict.serve.settings import TOKEN_VARIABLE, ServeSettings
from heddle.runtime.errors import HeddleError


def run_server(settings: ServeSettings) -> None:
    """Serve until a signal. The port is claimed first, because loading may take minutes."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    with bound_socket(settings, token) as listener:
        gc.freeze()  # A collection stops all requests, and need not visit the libraries' objects.
        with Service(settings) as service:
            server = make_server(service, token)
            # Once it has stopped, uvicorn raises the signal again, which would kill the process.
            signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
            listener.listen()
            host, port = listener.getsockname()[:2]
            print(f"http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
            server.run([listener])


def make_server(service: Service, token: str) -> uvicorn.Server:
    limits = service.settings.limits
    config = uvicorn.Config(
        build_app(service, token),
        log_config=None,
        access_log=False,
        http=partial(TimedConnection, seconds=limits.request_seconds),  # type: ignore[arg-type]
        ws="none",
        timeout_keep_alive=75,  # Longer than load balancers keep an idle connection, often 60 s.
        timeout_graceful_shutdown=limits.stop_seconds,
    )
    return uvicorn.Server(config)


def allowed_address(settings: ServeSettings, token: str) -> tuple[Any, ...]:
    """An entry of `getaddrinfo`. What a name resolves to decides whether it is loopback."""
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise settings.error("host", f"this is no address or known name: {error}") from error
    entry = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not token and not ipaddress.ip_address(entry[-1][0]).is_loopback:
        raise settings.error(
            "host",
            f"other machines can reach this address. Put a long secret in {TOKEN_VARIABLE}, which "
            "clients then send as `Authorization: Bearer SECRET`.",
        )
    return entry


def bound_socket(settings: ServeSettings, token: str) -> socket.socket:
    family, kind, protocol, _, address = allowed_address(settings, token)
    # asyncio turns off Nagle's delay, 40 ms an answer, only on a socket that names its protocol.
    listener = socket.socket(family, kind, protocol)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise HeddleError(
            f"Cannot listen on host={settings.host} port={settings.port}: {error.strerror}. "
            "Choose another, or port=0 for any free port."
        ) from error
    return listener
