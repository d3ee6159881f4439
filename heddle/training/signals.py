"""The signals that ask a run to save its state, and what happens once it has.

submitit warns a job of preemption or of its time limit with SIGUSR2, and requeues the job from its
handler of that signal. It ignores the SIGTERM that SLURM sends before the warning.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from heddle.runtime.launcher import submitit_job


def _warning() -> int:
    return signal.Signals["SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")]


class Signals:
    """Holds signals back until a step has ended."""

    def __init__(self) -> None:
        self.pending: list[int] = []

    def take(self) -> int:
        """The oldest signal that has not been acted on, or 0."""
        return self.pending.pop(0) if self.pending else 0

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """A second SIGINT acts at once. A second SIGTERM does not, because a scheduler sends one
        and `torchrun` passes on its own."""
        main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM, _warning()) if main else ()
        usual = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}

        def note(number: int, _: Any) -> None:
            self.pending.append(number)
            signal.signal(signal.SIGINT, usual[signal.SIGINT])

        for number in usual:
            signal.signal(number, note)
        try:
            yield
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)


def stops_the_run(number: int) -> bool:
    """A job of submitit's must outlive SIGTERM, or it would miss the warning that requeues it."""
    return number in (signal.SIGINT, _warning()) or not submitit_job()


def hand_to_submitit(number: int) -> None:
    """After the state is saved, let submitit requeue its job. That ends the process."""
    if number == _warning() and submitit_job():
        signal.raise_signal(number)
