"""Turns SIGTERM and Ctrl-C into a request to stop.

The episodes in flight are dropped, not finished: the same signal may have killed an environment's
subprocesses, and the rewards after that are wrong.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

STOPPED_STATUS = 75  # EX_TEMPFAIL, which schedulers take as "run me again".
LOST_CONTACT_STATUS = 69  # EX_UNAVAILABLE. Launchers start again after it, and not after 1.


_deferred = threading.Event()


class Stopped(KeyboardInterrupt):
    """Training stopped for a signal, after saving. The same call continues it."""

    def __str__(self) -> str:
        return "Stopped and saved. The same command continues."


def _defer(_number: int, _frame: object) -> None:
    _deferred.set()


def defer_sigterm() -> None:
    """For the rest of the process, a SIGTERM outside `stop_requests` waits for the next such block."""
    signal.signal(signal.SIGTERM, _defer)


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], None]]:
    """Yields a function that raises Stopped once a signal has come."""
    requested = _deferred if signal.getsignal(signal.SIGTERM) is _defer else threading.Event()

    def handle(number: int, _frame: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()
        # Not through sys.stderr, in the middle of whose write the signal may have come.
        with contextlib.suppress(OSError):
            os.write(2, b"\nStopping after saving. Another Ctrl-C stops at once.\n")

    def may_continue() -> None:
        if requested.is_set():
            raise Stopped

    # Only the main thread may set handlers.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield may_continue
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
