"""Where along the horizon one method overtakes another."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from esopt.experiments.sweep.statistics import Estimate, beaten_by_each


class Crossing(NamedTuple):
    ahead: str  # After the crossing.
    behind: str
    horizon: float  # Where the medians last meet.
    low: float  # From here to `high`, the methods' intervals overlap.
    high: float


def find(by_horizon: Mapping[int, Mapping[str, Estimate]], are_costs: bool) -> Iterator[Crossing]:
    """Each place where a method goes from clearly behind a rival to clearly ahead."""
    methods = dict.fromkeys(method for estimates in by_horizon.values() for method in estimates)
    beaten = {horizon: beaten_by_each(estimates, are_costs) for horizon, estimates in by_horizon.items()}
    for pair in itertools.combinations(methods, 2):
        clear = [
            (horizon, ahead, behind)
            for horizon, by_method in beaten.items()
            for ahead, behind in (pair, pair[::-1])
            if behind in by_method.get(ahead, ())
        ]
        for (before, was_ahead, _), (after, ahead, behind) in itertools.pairwise(clear):
            if ahead != was_ahead:
                between = {horizon: row for horizon, row in by_horizon.items() if before <= horizon <= after}
                leads = [_leads(row[ahead], row[behind], are_costs) for row in between.values()]
                at_best, of_medians, at_worst = (_rises(list(between), lead) for lead in zip(*leads, strict=True))
                places = of_medians[-1], at_best[0], at_worst[-1]
                yield Crossing(ahead, behind, *np.expm1(places).tolist())


def _leads(one: Estimate, other: Estimate, are_costs: bool) -> tuple[float, float, float]:
    """How far `one` is ahead: at best, by the medians and at worst. Costs are compared by their ratio."""
    if not are_costs:
        return one.high - other.low, one.median - other.median, one.low - other.high
    pairs = (other.high, one.low), (other.median, one.median), (other.low, one.high)
    at_best, of_medians, at_worst = (math.log1p(theirs) - math.log1p(ours) for theirs, ours in pairs)
    return at_best, of_medians, at_worst


def _rises(horizons: Sequence[int], leads: Sequence[float]) -> list[float]:
    """The values of log(1 + horizon) at which the interpolated `leads` stop being negative."""
    return [
        right if math.isinf(before) else left + (right - left) * before / (before - after)
        for (left, before), (right, after) in itertools.pairwise(zip(np.log1p(horizons), leads, strict=True))
        if before < 0 <= after
    ]
