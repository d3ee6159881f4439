"""Prometheus metrics. Their labels never hold a request's own text."""

import time
from collections.abc import Collection

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from heddle.predict.serve.service import Service

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


def registry_of(service: Service) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    version = Gauge("heddle_version", "1, plus the reloads that succeeded.", registry=registry)
    version.set_function(lambda: service.current.number)
    waiting = Gauge("heddle_waiting_requests", "Requests that wait their turn.", registry=registry)
    waiting.set_function(lambda: max(0, service.questions.length - 1))
    return registry


class Measured:
    """Counts and times requests. Paths outside `routes` count as `other`."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry, routes: Collection[str]) -> None:
        self.app, self.routes = app, routes
        self.requests = Counter(
            "heddle_requests", "Requests answered.", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "heddle_request_seconds",
            "Time to answer, with the wait.",
            ["route"],
            buckets=SECONDS,
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        route = scope["path"] if scope["path"] in self.routes else "other"
        status, begun = 500, time.perf_counter()

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, noting_status)
        finally:
            self.requests.labels(route, status).inc()
            self.seconds.labels(route).observe(time.perf_counter() - begun)
