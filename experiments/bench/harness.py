"""Measures the time and peak memory of a benchmark's sides: ours, and the peers that it is compared with.

Each side runs in a separate process, to keep their memory apart. They take turns, one repeat at a time, so that a
machine whose speed drifts slows them all alike.
"""

import concurrent.futures
import contextlib
import importlib
import importlib.metadata
import importlib.util
import multiprocessing
import os
import re
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import tqdm

from esopt.core import machine
from esopt.core.errors import UserError
from esopt.core.timing import stopwatch
from esopt.experiments.run import memory

Counts = dict[str, float]  # What one repeat has done.
Job = Callable[[], Counts]


class Side(NamedTuple):
    """`module.prepare(*arguments)` returns the `Job` to time."""

    module: str  # In this package. The memory of its imports is not counted.
    prepare: str
    arguments: tuple[Any, ...]


class Learner(NamedTuple):
    step: Callable[[int], int]  # Takes the zero-based step, and returns the episodes that it played.
    evaluate: Callable[[], dict[str, float]]  # `trajectory.summarise` of the held-out episodes.


class _Reading(NamedTuple):
    seconds: float
    compile_seconds: float
    peak_bytes: int | None
    counts: Counts
    device: str


def enter(module: str) -> tuple[ModuleType, str]:
    """Sets up a side's process. Returns the imported `module` of this package, and the name of the device."""
    os.dup2(2, 1)  # What peers print must stay out of the JSON on standard output.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The sides share the accelerator.
    jax.config.update("jax_enable_compilation_cache", False)  # So that the warm-up shows compile time.
    imported = importlib.import_module(f"{__package__}.{module}")
    if torch := sys.modules.get("torch"):
        return imported, torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    return imported, jax.devices()[0].device_kind


def check_alike(devices: Mapping[str, str]) -> None:
    if len({device == "cpu" for device in devices.values()}) > 1:
        listed = ", ".join(f"{name} on {device}" for name, device in devices.items())
        raise UserError(
            f"The sides are on different devices: {listed}. "
            "Install builds of JAX and PyTorch for the same one, or set CUDA_VISIBLE_DEVICES= and JAX_PLATFORMS=cpu."
        )


class _Worker:
    """The prepared job of a side. Its process keeps one, as `_worker`."""

    def __init__(self, side: Side) -> None:
        module, self._device = enter(side.module)
        torch = sys.modules.get("torch")
        self._accelerator_peak = torch.cuda.max_memory_allocated if torch else memory.peak_bytes
        memory.reset_host_peak()
        self._idle = memory.host_peak()
        self._job: Job = getattr(module, side.prepare)(*side.arguments)

    def measure(self) -> _Reading:
        with stopwatch() as read:
            counts = self._job()
            seconds, work = read().values()
        peak = memory.host_peak()
        memory.reset_host_peak()
        above_idle = peak - self._idle if peak and self._idle else None
        used = above_idle if self._device == "cpu" else self._accelerator_peak()
        return _Reading(work, seconds - work, used, counts, self._device)


_worker: _Worker | None = None


def _measure(side: Side) -> _Reading:
    global _worker
    _worker = _worker or _Worker(side)
    return _worker.measure()


def _summarise(readings: list[_Reading]) -> dict[str, Any]:
    warmup, *timed = readings

    def megabytes(of: list[_Reading]) -> int | None:
        return round(statistics.median(reading.peak_bytes or 0 for reading in of) / 1e6) or None

    return {
        "device": warmup.device,
        "seconds": round(statistics.median(reading.seconds for reading in timed), 4),
        "all_seconds": [round(reading.seconds, 4) for reading in timed],
        "compile_seconds": round(sum(reading.compile_seconds for reading in readings), 1),
        "peak_memory_mb": megabytes(timed),
        "warmup_peak_memory_mb": megabytes([warmup]),
        **{name: statistics.median(reading.counts[name] for reading in timed) for name in warmup.counts},
    }


@contextlib.contextmanager
def new_process() -> Iterator[concurrent.futures.Executor]:
    try:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            yield process
    except concurrent.futures.BrokenExecutor as error:
        raise UserError(
            "The process of one side died, most likely for lack of memory. Name a smaller --model, or --dtype=bfloat16."
        ) from error


def race(sides: Mapping[str, Side], repeats: int, **expected: float) -> dict[str, dict[str, Any]]:
    """Medians by side over the `repeats`, after a warm-up. A side that reports an `expected` count must match it."""
    readings: dict[str, list[_Reading]] = {name: [] for name in sides}
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(new_process()) for name in sides}
        for name in tqdm.tqdm(list(sides) * (1 + repeats), unit="run"):
            reading = workers[name].submit(_measure, sides[name]).result()
            if any(reading.counts.get(key, count) != count for key, count in expected.items()):
                raise RuntimeError(f"{name} did other work than the rest: {reading.counts}, not {expected}.")
            readings[name].append(reading)
            check_alike({name: taken[0].device for name, taken in readings.items() if taken})
    return {name: _summarise(taken) for name, taken in readings.items()}


def quotient(above: float | None, below: float | None) -> float | None:
    return round(above / below, 3) if above and below else None


def ratio(sides: Mapping[str, Mapping[str, Any]], above: str, below: str, key: str = "seconds") -> float | None:
    return quotient(sides[above][key], sides[below][key])


def require(*peers: str) -> None:
    if missing := [name for name in peers if not importlib.util.find_spec(name)]:
        raise UserError(f'This benchmark needs {" and ".join(missing)}. In a clone, run: pip install ".[peers]"')


def setting(*peers: str) -> dict[str, Any]:
    description = Path("/proc/cpuinfo")
    named = dict(re.findall(r"(?m)^(.+?)\s*: (.*)", description.read_text())) if description.exists() else {}
    return {
        "processor": " ".join(named[key] for key in ("model name", "cpu family", "model") if key in named) or None,
        "cores": machine.cores(),
        "versions": {name: importlib.metadata.version(name) for name in ("jax", *peers)},
    }
