"""Whether a ceiling or a floor hides the differences between a horizon's methods.

A curve is [points, 2]: what was spent, and the score.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from esopt.experiments.sweep.statistics import Estimate

CEILING, FLOOR = "at a ceiling", "at a floor"
REMEDIES_FOR_SCORES = {
    CEILING: "The best two have levelled off together. Make the task harder or the budget smaller.",
    FLOOR: "None has clearly learned. Make the task easier or the budget larger or, if they fell, the steps smaller.",
}
REMEDIES_FOR_COSTS = {
    CEILING: "Two are on target by their first evaluation. Raise the target, or evaluate more often.",
    FLOOR: "Each misses the target on half of its seeds or more. Lower it, or raise the budget.",
}
_NEARLY_ALL = 0.95  # Of success.
_LEVEL = 0.05  # A curve has levelled off if its last third moved it by no more than this share of its gain.


def of_scores(ends: Mapping[str, Estimate], curves: Mapping[str, Sequence[np.ndarray]], is_success: bool) -> str | None:
    """From each method's final score, and its runs' curves."""
    best = sorted(ends, key=lambda method: ends[method].median)[-2:]
    if is_success and all(ends[method].median >= _NEARLY_ALL for method in best):
        return CEILING
    gains = {method: _gain(curves[method], since=0) for method in ends}
    learned = [method for method, end in ends.items() if gains[method] > (end.high - end.low) / 2]
    if not learned:
        return FLOOR
    level = [method for method in learned if abs(_gain(curves[method], since=2 / 3)) <= _LEVEL * gains[method]]
    return CEILING if set(best) <= set(level) else None


def of_costs(costs: Mapping[str, Estimate], curves: Mapping[str, Sequence[np.ndarray]]) -> str | None:
    """From each method's cost of reaching a target."""
    if all(cost.is_a_lower_bound for cost in costs.values()):
        return FLOOR
    reaching = (method for method, cost in costs.items() if not cost.is_a_lower_bound)
    at_once = sum(np.median([len(curve) for curve in curves[method]]) <= 2 for method in reaching)
    return CEILING if at_once > 1 else None


def _gain(curves: Sequence[np.ndarray], since: float) -> float:
    """The median rise after this share of the run."""
    return float(np.median([curve[-1, 1] - np.interp(since * curve[-1, 0], *curve.T) for curve in curves]))
