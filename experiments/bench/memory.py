"""The peak resident memory of this process, where Linux reports it."""

import contextlib
import ctypes
import gc
import re
from pathlib import Path

_STATUS = Path("/proc/self/status")


def host_peak() -> int | None:
    """Since the last `reset_host_peak`."""
    found = _STATUS.exists() and re.search(r"VmHWM:\s*(\d+) kB", _STATUS.read_text())
    return int(found[1]) * 1024 if found else None


def reset_host_peak() -> None:
    """Also returns freed memory to the system, or what the compiler once used would pad every side alike."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
