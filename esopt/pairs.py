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

_DOUBT_WEIGHT = 0.7  # Of a tie between failures, beside a pair whose rewards differ.
_FULL_LEAD = 0.5  # Nats, at which a tie between successes counts as much as such a pair.
_LEVELS = 8  # Of a lead. They are coarse, so that rounding errors rarely change one.
_ROUNDING = 1e-4  # Nats. A smaller difference of log-probabilities may come from the batch's shape.


class Slots(NamedTuple):
    """All [Q, B]. A slot with an excluded episode is none of these things."""

    tasks: np.ndarray
    differs: np.ndarray  # In its rewards.
    is_failed: np.ndarray  # By both members, equally.
    is_settled: np.ndarray  # Tied, and not known to have failed.
    is_stuck: np.ndarray  # Both members wrote the same, where another reply may be better.
    parts_at_once: np.ndarray  # Its members' first tokens differ.
    doubt: np.ndarray  # Where both wrote the same and failed: how much lower the first member's log-odds of it were.
    lead: np.ndarray  # Where both wrote the same and succeeded: how much surer the first member was, from -1 to 1.

    @property
    def is_telling(self) -> np.ndarray:
        """Unsolved, but one member did better, by its reward or by its doubt."""
        return self.differs | (self.doubt != 0)

    @property
    def is_open(self) -> np.ndarray:
        return self.differs | self.is_failed

    @property
    def need(self) -> float:
        """How much is left to learn from them: 1 if all are unsolved, and 0 if all are solved beyond doubt."""
        return self.share(self.is_open * self.is_telling.any() + self.lead**2)

    def share(self, marks: np.ndarray) -> float:
        """The mean of `marks` [Q, B] over the slots that were scored."""
        return float(marks.sum() / max(np.count_nonzero(self.is_open | self.is_settled), 1))


def compare(played: Groups, returns: np.ndarray, lowest: float, highest: float, breaks_ties: bool = True) -> Slots:
    """`played` and `returns` are [P, B]. The run's rewards have ranged from `lowest` to `highest`."""

    def sides(read: Callable[[Trajectory], Any]) -> np.ndarray:
        """[2, Q, B]"""
        table = np.array([list(map(read, member)) for member in played])
        return np.stack([table[::2], table[1::2]])

    first, second = returns[::2], returns[1::2]
    is_scored, is_tied = ~np.isnan(first + second), first == second
    is_same = is_tied & np.equal(*sides(lambda episode: episode.actions_checksum))
    # Unless the environment says so, 1 and 0 mean success and failure only on a scale from 0 to 1.
    is_stated = sides(lambda episode: episode.is_success_stated and episode.success is not None).all(axis=0)
    is_known = is_stated | (lowest >= 0 and highest <= 1)
    is_worst = (lowest < highest) & ~ties.differ(np.stack([first, np.full_like(first, lowest)], axis=-1))
    succeeded = is_known & sides(lambda episode: bool(episode.success)).all(axis=0)
    failed = (is_known & sides(lambda episode: episode.success is False).all(axis=0)) | (is_worst & ~is_stated)
    differs = is_scored & ~is_tied
    # Any other reward may be a task's best or a plateau. Only a generation that shows nothing is worth more noise.
    may_be_plateau = ~succeeded & (not differs.any())

    doubt, lead = np.zeros((2, *first.shape))
    if breaks_ties:
        blamed = sides(lambda episode: episode.worst_turns_logprob)
        has_doubt = is_same & failed & (abs(blamed[0] - blamed[1]) > _ROUNDING)
        doubt = np.where(has_doubt, _log_odds(blamed[1]) - _log_odds(blamed[0]), 0.0)
        surer = np.clip(np.subtract(*sides(lambda episode: episode.total_logprob)) / _FULL_LEAD, -1, 1)
        lead = np.where(is_same & succeeded, np.round(surer * _LEVELS) / _LEVELS, 0.0)
    return Slots(
        tasks=sides(lambda episode: episode.task_seed)[0],
        differs=differs,
        is_failed=is_tied & failed,
        is_settled=is_tied & ~failed,
        is_stuck=is_same & (failed | may_be_plateau),
        parts_at_once=is_scored & np.not_equal(*sides(lambda episode: episode.first_action)),
        doubt=doubt,
        lead=lead,
    )


def _log_odds(logprobs: np.ndarray) -> np.ndarray:
    """Unlike its log-probability, they still move when the model is sure of a reply."""
    return logprobs - np.log(-np.expm1(np.minimum(logprobs, -_ROUNDING)))


def fitness(returns: np.ndarray) -> np.ndarray:
    """Mean return [P] from `returns` [P, B], where each pair has its own tasks. Only a partner is a fair baseline."""
    by_pair = returns.reshape(-1, 2, returns.shape[1])
    means = np.array([shaping.fitness(pair) if (~np.isnan(pair)).any() else [np.nan] * 2 for pair in by_pair])
    return np.where(np.isnan(means).any(axis=1, keepdims=True), np.nan, means).ravel()


def against_partner(fitness: np.ndarray) -> np.ndarray:
    """`fitness` [P] less each pair's mean, which tells only how hard its tasks were."""
    by_pair = fitness.reshape(-1, 2)
    return (by_pair - by_pair.mean(axis=1, keepdims=True)).ravel()


def with_ties_broken(weights: np.ndarray, fitness: np.ndarray, slots: Slots) -> np.ndarray:
    """`weights` [P], where a pair of equal `fitness` [P] prefers doubt of a failure, and certainty of a success."""
    is_tied, earned = fitness[::2] == fitness[1::2], weights[::2] - weights[1::2]
    votes = _votes(is_tied * slots.doubt.sum(axis=1), earned)
    unsolved = np.count_nonzero(slots.is_open)
    unit = np.linalg.norm(earned + votes) / math.sqrt(unsolved) if (earned + votes).any() and unsolved else 1
    return weights + np.outer(votes + unit * is_tied * slots.lead.sum(axis=1), [0.5, -0.5]).ravel()


def _votes(doubt: np.ndarray, earned: np.ndarray) -> np.ndarray:
    """[Q] from `doubt` [Q] by rank, so rounding changes nothing. Together they never outweigh the `earned` gaps [Q]."""
    if not (count := np.count_nonzero(doubt)):
        return doubt
    ranks = np.sign(doubt) * (abs(doubt)[:, None] >= abs(doubt[doubt != 0])).sum(axis=1)
    size = _DOUBT_WEIGHT * math.sqrt(count)
    if earned.any():
        size = float(np.linalg.norm(earned)) * min(size / math.sqrt(np.count_nonzero(earned)), 1)
    return size * ranks / np.linalg.norm(ranks)
