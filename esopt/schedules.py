"""σ over the generations of a run, as in Agentic ESOpt."""

import math

from esopt.config import ESConfig


def sigma_at(generation: int, generations: int, config: ESConfig) -> float:
    """σ of the zero-based `generation`. Warm-up holds the start value; the last generation has the end value."""
    last = generations - 1
    if config.schedule == "constant" or last <= 0:
        return config.sigma_start
    if generation >= last:
        return config.sigma_end
    warmup = min(config.warmup_steps, last)
    progress = max(generation - warmup, 0) / max(last - warmup, 1)
    if config.schedule == "cosine":
        progress = (1 - math.cos(math.pi * progress)) / 2
    return config.sigma_start + (config.sigma_end - config.sigma_start) * progress
