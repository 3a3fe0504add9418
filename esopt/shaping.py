"""From episode returns to each member's weight in the update. On the host, in float64.

Axes: P members, B tasks. NaN marks what is excluded.
"""

from collections.abc import Callable

import numpy as np

from esopt.rl import ties


def fitness(returns: np.ndarray) -> np.ndarray:
    """Mean return [P] from `returns` [P, B]; NaN for a member with no scored episode.

    An excluded episode counts as the other members' mean on its task. Dropping it would reward a member
    for failing on a hard task.
    """
    scored = ~np.isnan(returns)
    tasks = scored.any(axis=0)
    returns, scored = returns[:, tasks], scored[:, tasks]
    filled = np.where(scored, returns, np.nanmean(returns, axis=0))
    return ties.merged(np.where(scored.any(axis=1), filled.mean(axis=1), np.nan), abs(filled).mean(axis=1))


def member_weights(fitness: np.ndarray, shaping: str, antithetic: bool = False) -> np.ndarray:
    """[P] weights: 0 for an excluded member, and exactly 0 for all if all are tied."""
    weights, scored = np.zeros(len(fitness)), ~np.isnan(fitness)
    if antithetic and shaping == "none":  # Weights that are not centred cancel only within a whole pair.
        scored = scored.reshape(-1, 2).all(axis=1).repeat(2)
    if scored.any() and np.ptp(rewards := ties.merged(fitness[scored])) > 0:
        weights[scored] = _RULES[shaping](rewards)
    return weights


def _zscores(rewards: np.ndarray) -> np.ndarray:
    return (rewards - rewards.mean()) / (rewards.std() + 1e-8)


def _centred_ranks(rewards: np.ndarray) -> np.ndarray:
    """From -0.5 to 0.5. Tied members share the mean of their ranks."""
    ordered = np.sort(rewards)
    ranks = (np.searchsorted(ordered, rewards, "left") + np.searchsorted(ordered, rewards, "right") - 1) / 2
    return ranks / (len(rewards) - 1) - 0.5


_RULES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "zscore": _zscores,
    "centered_rank": _centred_ranks,
    "centered": lambda rewards: rewards - rewards.mean(),
    "none": np.copy,
}
