"""The error that reports a user's mistake, and the exit status of each way to end."""

import difflib
from collections.abc import Iterable
from signal import SIGINT

from heddle.runtime.terminal import printable


class HeddleError(Exception):
    """A mistake in a setting or an input file. The message names the place and the fix."""

    def __str__(self) -> str:
        return printable(super().__str__())


class SuspectDataError(HeddleError):
    """Data that can be read, but would mislead. A run that has begun on it may still resume."""


class Misleading(str):
    """A warning that stops a new run. One that has begun, and a trained model, only show it."""


def suggest(name: object, options: Iterable[str], limit: int = 12) -> str:
    """A sentence that offers the option closest to `name`, or else lists the options."""
    options = list(options)
    close = difflib.get_close_matches(str(name), options, n=1)
    if close:
        return f"Did you mean '{close[0]}'?"
    if not options:
        return "There are none."
    more = f" and {len(options) - limit} more" if len(options) > limit else ""
    return f"Choose from: {', '.join(options[:limit])}{more}."


class Stopped(KeyboardInterrupt):
    """A run has saved its state and ended, on a signal."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def exit_status(error: BaseException) -> int:
    """2 for a user's mistake, 128 plus its number for a signal, and 1 for a crash."""
    if isinstance(error, KeyboardInterrupt):
        return 128 + getattr(error, "signal", SIGINT)
    return 2 if isinstance(error, HeddleError | OSError) else 1
