"""Confidence intervals over seeds, and the verdicts that follow from them.

Results over seeds are often skewed, split into runs that learn and runs that do not, or cut off by a budget. No
interval for the mean of a few such values has its stated coverage. One for their median does, for any distribution.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats

Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)
FEWEST_SEEDS = 5  # The range of four holds the median only 87.5% of the time.
_TAIL = 0.025


class Estimate(NamedTuple):
    median: float
    low: float  # With too few seeds for an interval, `low` and `high` are the range of the values.
    high: float
    seeds: int
    censored: int = 0  # Seeds that never reached the target, whose true cost is above the one counted.

    @property
    def has_interval(self) -> bool:
        return self.seeds >= FEWEST_SEEDS

    @property
    def is_a_lower_bound(self) -> bool:
        return 2 * self.censored >= self.seeds


def estimate(values: Sequence[float], missed: Sequence[bool] = (), bounds: Bounds = UNBOUNDED) -> Estimate:
    """The median and its 95% interval, from order statistics. Values marked in `missed` are only lower bounds.

    The range of five seeds covers only 93.75%, so it is widened to include Student's interval, within the `bounds`.
    """
    count, lows = len(values), np.sort(values)
    highs = np.sort(np.where(missed, np.inf, values)) if len(missed) else lows
    outside = int(scipy.stats.binom.ppf(_TAIL, count, 0.5)) - 1  # Values that the interval leaves out at each end.
    low, high = lows[max(outside, 0)], highs[-1 - max(outside, 0)]
    if count == FEWEST_SEEDS:
        margin = scipy.stats.t.isf(_TAIL, count - 1) * scipy.stats.sem(lows)
        low, high = np.clip([min(low, lows.mean() - margin), max(high, lows.mean() + margin)], *bounds)
    return Estimate(float(np.median(lows)), float(low), float(high), count, sum(missed))


def band(curves: Sequence[np.ndarray], bounds: Bounds = UNBOUNDED) -> np.ndarray:
    """[points, 4]: the place, median and interval of `curves`, each [., 2], at the points of the shortest."""
    places = min(curves, key=lambda curve: curve[-1, 0])[:, 0]
    values = np.array([np.interp(places, *curve.T) for curve in curves])
    return np.column_stack([places, [estimate(column, bounds=bounds)[:3] for column in values.T]])


def beats(one: Estimate, other: Estimate, lower_is_better: bool) -> bool:
    if not (one.has_interval and other.has_interval):
        return False
    return one.high < other.low if lower_is_better else one.low > other.high


def beaten_by_each(estimates: Mapping[str, Estimate], lower_is_better: bool) -> dict[str, list[str]]:
    return {
        method: [rival for rival, other in estimates.items() if beats(estimate, other, lower_is_better)]
        for method, estimate in estimates.items()
    }


def winner(estimates: Mapping[str, Estimate], lower_is_better: bool) -> str | None:
    """The method whose interval is better than all others and overlaps none, if there is one."""
    beaten = beaten_by_each(estimates, lower_is_better)
    return next((method for method, rivals in beaten.items() if rivals and len(rivals) == len(estimates) - 1), None)
