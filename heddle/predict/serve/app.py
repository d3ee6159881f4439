"""The routes, and the status of each refusal."""

import asyncio
from collections.abc import Awaitable, Iterator
from typing import Any

import pyarrow as pa
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from pydantic_core import to_json

from heddle.engine.out_of_memory import OutOfMemory
from heddle.predict.explain.table import as_table, explanations
from heddle.predict.predictor import Predictor
from heddle.predict.serve import bodies, pages
from heddle.predict.serve.guard import OriginGuard, TokenGuard
from heddle.predict.serve.metrics import Measured, registry_of
from heddle.predict.serve.service import Busy, Service, Version
from heddle.predict.serve.settings import Limits
from heddle.runtime.errors import HeddleError
from heddle.tasks.base import PredictionRequest

ROUTES = ("/health", "/predict", "/embed", "/explain", "/reload", "/metrics")
CLIENT_GONE = 499  # As nginx logs it. Only the metrics show it.
STATUSES = {
    400: "The body or the Host header cannot be read.",
    409: "The new version could not be loaded, and the old one is still serving.",
    413: "The request is past a limit.",
    415: "The body is not sent as application/json.",
    422: "A field is wrong, or names an unknown id.",
    503: "Too many requests are waiting, or memory ran out.",
}


def build_app(service: Service, token: str) -> FastAPI:
    """Without a `token`, it trusts this machine's programs, but not the pages in its browsers."""
    limits, registry = service.settings.limits, registry_of(service)
    app = FastAPI(
        title="Heddle",
        description=_description(limits),
        docs_url=None,
        redoc_url=None,
        max_body_size=limits.body_bytes,
        exception_handlers={
            RequestValidationError: _bad_body,
            HeddleError: _bad_question,
            OutOfMemory: _no_memory,
            Busy: _busy,
        },
    )

    @app.get("/health")
    async def health() -> bodies.Health:
        """Answers at once, however many requests are waiting."""
        return _health(service.current)

    # This only gives the page its Authorize button. The guard does the checking.
    scheme = [Depends(HTTPBearer(auto_error=False))] if token else []
    app.include_router(_routes(service, registry), dependencies=scheme)
    pages.add_pages(app)
    if token:
        app.add_middleware(TokenGuard, token=token, public=("/health", *pages.PATHS))
    else:
        # A site can point its own name at loopback. Its requests then carry that name as Host.
        host = service.settings.host
        names = ["localhost", "127.0.0.1", "[::1]", f"[{host}]" if ":" in host else host]
        app.add_middleware(OriginGuard)
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=names)
    app.add_middleware(Measured, registry=registry, routes=ROUTES)
    return app


def _routes(service: Service, registry: CollectorRegistry) -> APIRouter:
    router, limits = APIRouter(), service.settings.limits
    refusals = _documented(400, 413, 415, 422, 503)

    @router.post("/predict", response_model=bodies.Predictions, responses=refusals)
    async def predict(body: bodies.PredictBody, request: Request) -> Response:
        """What `heddle-predict` writes for the same keys."""
        count = body.count(limits.ids, "ids", "pairs", "examples", "similar")
        if body.top_k and count * body.top_k > limits.targets:
            detail = f"top_k: ids times top_k is more than the limit of {limits.targets:,}."
            raise HTTPException(413, detail)
        for key in ("candidates", "exclude"):
            listed = sum(not isinstance(item, dict) for item in getattr(body, key) or ())
            if count * listed > limits.scored:
                detail = f"{key}: ids times these is more than the limit of {limits.scored:,}."
                raise HTTPException(413, detail)

        def predictions(model: Predictor) -> list[bytes]:
            if not count:
                return []
            tables = model.answer(body.asked(), body.rows, body.threshold, body.unknown)
            return list(map(_json_rows, tables))

        return await _answer(request, "predictions", service.ask(predictions))

    @router.post("/embed", response_model=bodies.Embeddings, responses=refusals)
    async def embed(body: bodies.EmbedBody, request: Request) -> Response:
        """Vectors like those that `heddle-predict embeddings=TYPE` writes, also for new rows."""
        body.count(limits.ids, "ids")

        def embeddings(model: Predictor) -> list[bytes]:
            asked = PredictionRequest(body.ids, body.at)
            tables = model.embeddings(body.node_type, asked, body.rows, body.unknown)
            return list(map(_json_rows, tables))

        return await _answer(request, "embeddings", service.ask(embeddings))

    @router.post("/explain", response_model=bodies.Reasons, responses=refusals)
    async def explain(body: bodies.ExplainBody, request: Request) -> Response:
        """The edges and columns that moved each score most, largest first."""
        count = body.count(limits.explained, "ids", "pairs")

        def reasons(model: Predictor) -> Iterator[bytes]:
            for explanation in explanations(model, body.asked(), body.top) if count else ():
                yield _json_rows(as_table([explanation]))

        return await _answer(request, "reasons", service.ask_in_steps(reasons))

    @router.post("/reload", responses=refusals | _documented(409))
    async def reload(body: bodies.Body | None = None) -> bodies.Health:
        """Read the checkpoint and the data again, from where they were at the start."""
        if not await service.reload():
            # The reason names the server's files, and may quote their cells.
            raise HTTPException(409, f"{STATUSES[409]} The server's log says why.")
        return _health(service.current)

    @router.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return router


def _json_rows(table: pa.Table) -> bytes:
    """Without brackets, to be joined with those of other tables."""
    return to_json(table.to_pylist(), inf_nan_mode="null")[1:-1]


async def _answer(request: Request, key: str, work: Awaitable[tuple[int, list[bytes]]]) -> Response:
    """Drops the work if its client goes, which is all that can be received after the body."""
    working, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((working, gone), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            return Response(status_code=CLIENT_GONE)
        version, rows = working.result()
    finally:
        working.cancel()
        gone.cancel()
    content = b'{"%s":[%s]}' % (key.encode(), b",".join(filter(None, rows)))
    headers = {"Heddle-Version": str(version)}
    return Response(content, headers=headers, media_type="application/json")


def _health(version: Version) -> bodies.Health:
    return bodies.Health(task=version.predictor.description.task.name, version=version.number)


def _description(limits: Limits) -> str:
    return (
        f"Predictions of a trained run, and their reasons. A request may hold {limits.body_bytes:,}"
        f" bytes, and {limits.ids:,} ids to predict or {limits.explained:,} to explain. Ids times "
        f"`top_k` may be {limits.targets:,}, and ids times `candidates` {limits.scored:,}. "
        f"Up to {limits.waiting:,} requests wait their turn. "
        f"A request must arrive within {limits.request_seconds} seconds."
    )


def _documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": bodies.Problem, "description": STATUSES[code]} for code in statuses}


async def _bad_body(request: Request, error: RequestValidationError) -> Response:
    """FastAPI's own answer repeats the input, which may be large, or not valid in JSON."""
    if isinstance(error.body, bytes):
        return JSONResponse({"detail": "Content-Type: send the body as application/json."}, 415)
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        detail = f"body: not JSON at character {first['loc'][1]}: {first['ctx']['error']}."
        return JSONResponse({"detail": detail}, 400)
    steps = (f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in first["loc"][1:])
    field = "".join(steps).removeprefix(".") or "body"
    return JSONResponse({"detail": f"{field}: {first['msg']}."}, 422)


async def _bad_question(request: Request, error: HeddleError) -> Response:
    return JSONResponse({"detail": str(error)}, 422)


async def _no_memory(request: Request, error: OutOfMemory) -> Response:
    return JSONResponse({"detail": str(error)}, 503)


async def _busy(request: Request, error: Busy) -> Response:
    return JSONResponse({"detail": "Too many requests are waiting."}, 503, {"Retry-After": "1"})
