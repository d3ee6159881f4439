"""A deadline for a request to arrive. uvicorn has one only for the pause between requests."""

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

SECONDS_AT_STOP = 2  # A request that is on its way as the server stops may still be answered.


class TimedConnection(H11Protocol):
    """Closes unless the headers and body have all come within `seconds`, counted from the opening
    of the connection or from the first byte of a later request."""

    def __init__(self, *, seconds: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._seconds = seconds
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_in(self._seconds)

    def handle_events(self) -> None:
        super().handle_events()
        arriving = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        if arriving and not self.timeout_keep_alive_task:
            self._close_in(self._seconds)
        else:
            self._cancel_timer()

    def shutdown(self) -> None:
        super().shutdown()
        if self._timer:
            self._close_in(SECONDS_AT_STOP)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        super().connection_lost(exc)

    def _close_in(self, seconds: float) -> None:
        """An earlier deadline stays, so that a slow drip of bytes gains nothing."""
        deadline = self.loop.time() + seconds
        if not self._timer or deadline < self._timer.when():
            self._cancel_timer()
            self._timer = self.loop.call_at(deadline, self.transport.abort)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
