"""What a generation's antithetic pairs show, beyond the difference of their rewards. On the host.

Axes: Q pairs, P = 2 Q members, B tasks of each pair. A slot is one task of one pair.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from esopt import shaping
from esopt.rl import ties
from esopt.rl.trajectory import Groups, Trajectory

_TIE_WEIGHT = 0.7  # Of a broken tie, beside a pair whose rewards differ.
_ROUNDING = 1e-4  # Nats. A smaller difference of log-probabilities may come from the batch's shape.


class Slots(NamedTuple):
    """All [Q, B]. A slot with an excluded episode is none of these things."""

    tasks: np.ndarray
    differs: np.ndarray  # In its rewards.
    is_solved: np.ndarray  # By both members, equally well.
    is_stuck: np.ndarray  # Unsolved, and both members wrote the same.
    parts_at_once: np.ndarray  # Its members' first tokens differ.
    doubt: np.ndarray  # Where both wrote the same and failed: how many nats less sure of it the first member was.


def compare(played: Groups, returns: np.ndarray, lowest: float, highest: float) -> Slots:
    """`played` and `returns` are [P, B]. The run's rewards have ranged from `lowest` to `highest`."""

    def sides(read: Callable[[Trajectory], Any]) -> tuple[np.ndarray, np.ndarray]:
        table = np.array([list(map(read, member)) for member in played])
        return table[::2], table[1::2]

    first, second = returns[::2], returns[1::2]
    is_scored, is_tied = ~np.isnan(first + second), first == second
    # An environment that does not report success may pay 0 at best, or 0.9.
    is_best = (lowest < highest) & ~ties.differ(np.stack([first, np.full_like(first, highest)], axis=-1))
    is_refuted = np.logical_or(*sides(lambda episode: episode.is_success_stated and not episode.success))
    is_solved = is_tied & (np.logical_and(*sides(lambda episode: bool(episode.success))) | is_best & ~is_refuted)
    is_stuck = is_tied & ~is_solved & np.equal(*sides(lambda episode: episode.actions_checksum))
    failed = is_stuck & np.logical_and(*sides(lambda episode: episode.success is False))
    doubt = -np.subtract(*sides(lambda episode: episode.total_logprob))
    return Slots(
        tasks=sides(lambda episode: episode.task_seed)[0],
        differs=is_scored & ~is_tied,
        is_solved=is_solved,
        is_stuck=is_stuck,
        parts_at_once=is_scored & np.not_equal(*sides(lambda episode: episode.first_action)),
        doubt=np.where(failed & (abs(doubt) > _ROUNDING), doubt, 0.0),
    )


def fitness(returns: np.ndarray) -> np.ndarray:
    """Mean return [P] from `returns` [P, B], where each pair has its own tasks. Only a partner is a fair baseline."""
    by_pair = returns.reshape(-1, 2, returns.shape[1])
    means = np.array([shaping.fitness(pair) if (~np.isnan(pair)).any() else [np.nan] * 2 for pair in by_pair])
    return np.where(np.isnan(means).any(axis=1, keepdims=True), np.nan, means).ravel()


def with_ties_broken(fitness: np.ndarray, slots: Slots) -> np.ndarray:
    """`fitness` [P], in which a tied pair prefers the member that was less sure of the failed replies.

    Doubts count by rank, so rounding changes nothing. Together they never outweigh the rewards' own differences.
    """
    gaps = fitness[::2] - fitness[1::2]
    doubt = np.where(gaps == 0, slots.doubt.sum(axis=1), 0.0)
    if not (count := np.count_nonzero(doubt)):
        return fitness
    votes = np.sign(doubt) * (abs(doubt)[:, None] >= abs(doubt[doubt != 0])).sum(axis=1)
    size = _TIE_WEIGHT * math.sqrt(count)
    if len(earned := gaps[np.nan_to_num(gaps) != 0]):
        size = float(np.linalg.norm(earned)) * min(size / math.sqrt(len(earned)), 1)
    return fitness + np.outer(size * votes / np.linalg.norm(votes), [0.5, -0.5]).ravel()
