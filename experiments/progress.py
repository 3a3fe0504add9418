"""Progress bars on standard error."""

import contextlib
import sys
from typing import Any

import tqdm

from esopt.models import hosts


class _Stream:
    """Standard error, except that a closed pipe or a full log file does not end the run. One process shows it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.write(text if hosts.is_first() else "")
            sys.stderr.flush()

    def flush(self) -> None:
        self.write("")


def bar(*arguments: Any, **options: Any) -> tqdm.tqdm:
    seconds = 0.1 if sys.stderr.isatty() else 5  # A log file keeps every redrawing.
    return tqdm.tqdm(*arguments, unit="step", mininterval=seconds, dynamic_ncols=True, file=_Stream(), **options)


def say(line: str) -> None:
    """Above the bar, if there is one."""
    tqdm.tqdm.write(line, file=_Stream())
