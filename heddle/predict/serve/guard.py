"""Who may ask. This is settled from the headers, before any body is read."""

import secrets
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from heddle.predict.serve.settings import TOKEN_VARIABLE


class TokenGuard:
    """Asks for the bearer token on every path but the `public` ones."""

    def __init__(self, app: ASGIApp, token: str, public: Collection[str]) -> None:
        self.app, self.token, self.public = app, token.encode(errors="surrogateescape"), public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self.app
        if scope["type"] == "http" and scope["path"] not in self.public:
            scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
            matches = secrets.compare_digest(given.strip(" ").encode("latin-1"), self.token)
            if not matches or scheme.lower() != "bearer":
                detail = f"Authorization: send `Bearer` and the server's {TOKEN_VARIABLE}."
                answer = JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        await answer(scope, receive, send)


class OriginGuard:
    """Refuses what a browser sends for a page of another site.

    Any page may post a form to loopback, and /reload needs no body to act.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self.app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            if headers.get("origin") not in (None, f"http://{headers.get('host')}"):
                answer = JSONResponse({"detail": "Origin: other sites may not call this."}, 403)
        await answer(scope, receive, send)
