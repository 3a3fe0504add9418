"""Intervals over seeds, and what they allow one to say."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats

FEWEST_SEEDS = 3


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float
    seeds: int
    censored: int = 0  # Seeds that never reached the target, whose true cost is above the one counted.


def bootstrap(values: Sequence[float]) -> Estimate:
    """The mean and its 95% interval, by the expanded percentile bootstrap.

    Plain percentiles are too narrow for a few seeds. These are moved outward as far as Student's t calls for, though
    they can never pass the lowest and the highest seed.
    """
    count, mean = len(values), float(np.mean(values))
    if min(values) == max(values):
        return Estimate(mean, mean, mean, count)
    tail = scipy.stats.norm.cdf(math.sqrt(count / (count - 1)) * scipy.stats.t.ppf(0.025, count - 1))
    means = np.random.default_rng(0).choice(np.sort(values), (10_000, count)).mean(axis=1)
    low, high = np.quantile(means, [tail, 1 - tail])
    return Estimate(mean, float(low), float(high), count)


def beats(one: Estimate, other: Estimate, lower_is_better: bool) -> bool:
    if min(one.seeds, other.seeds) < FEWEST_SEEDS or one.censored:
        return False
    return one.high < other.low if lower_is_better else one.low > other.high


def winner(estimates: Mapping[str, Estimate], lower_is_better: bool) -> str | None:
    """The method whose interval is clear of all the others', if there is one."""
    for method, own in estimates.items():
        rivals = [other for name, other in estimates.items() if name != method]
        if rivals and all(beats(own, other, lower_is_better) for other in rivals):
            return method
    return None


def crossings(
    by_horizon: Mapping[int | None, Mapping[str, Estimate]], lower_is_better: bool
) -> Iterator[tuple[str, str, int | None, int | None]]:
    """(method, rival, a horizon where it is clearly behind, the next one with a clear order, where it is ahead)."""
    methods = dict.fromkeys(method for estimates in by_horizon.values() for method in estimates)
    for pair in itertools.combinations(methods, 2):
        clear = [
            (horizon, ahead, behind)
            for horizon, estimates in by_horizon.items()
            for ahead, behind in (pair, pair[::-1])
            if ahead in estimates
            and behind in estimates
            and beats(estimates[ahead], estimates[behind], lower_is_better)
        ]
        for (before, was_ahead, _), (after, ahead, behind) in itertools.pairwise(clear):
            if ahead != was_ahead:
                yield ahead, behind, before, after
