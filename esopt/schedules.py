"""Schedules: functions from (step, total steps) to a number, such as σ or a factor on the learning rate."""

import dataclasses
import math
from collections.abc import Callable

__all__ = ["cosine", "cosine_decay", "linear"]

Schedule = Callable[[int, int], float]


@dataclasses.dataclass(frozen=True)
class Anneal:
    """σ as in Agentic ESOpt. It stays at `start` during the warm-up, and is at `end` in the last step."""

    start: float
    end: float
    shape: str = "cosine"  # Or linear, or constant.
    warmup_steps: int = 0

    def __call__(self, step: int, total_steps: int) -> float:
        last = total_steps - 1
        if self.shape == "constant" or last <= 0:
            return self.start
        if step >= last:
            return self.end
        warmup = min(self.warmup_steps, last)
        progress = max(step - warmup, 0) / max(last - warmup, 1)
        if self.shape == "cosine":
            progress = (1 - math.cos(math.pi * progress)) / 2
        return self.start + (self.end - self.start) * progress


class Adapted(Anneal):
    """Only a shape: ES multiplies it by a factor that the run finds."""


def cosine(start: float, end: float, warmup_steps: int = 0) -> Schedule:
    """From `start` in the first step to `end` in the last, along half a cosine."""
    return Anneal(start, end, "cosine", warmup_steps)


def linear(start: float, end: float, warmup_steps: int = 0) -> Schedule:
    """From `start` in the first step to `end` in the last, along a line."""
    return Anneal(start, end, "linear", warmup_steps)


def cosine_decay(step: int, total_steps: int) -> float:
    """A factor on a learning rate. It starts at 1, and would reach 0 in the step after the last."""
    return (1 + math.cos(math.pi * step / total_steps)) / 2
