"""Says what a long wait is for."""

import contextlib
import threading
from collections.abc import Iterator

from absl import logging

_PATIENCE_SECONDS = 5.0


@contextlib.contextmanager
def announced(what: str) -> Iterator[None]:
    """Logs `what` if the block is still running after a few seconds."""
    timer = threading.Timer(_PATIENCE_SECONDS, logging.warning, ("%s", what))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
