"""What ES chooses for itself from its pairs: σ, the step size, and which tasks to play again.

The constants were chosen on the development half of `esopt bench learn`. Axes as in `pairs`.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from esopt.pairs import Slots
from esopt.rl import seeds

NO_TASK = -1
_MOST_STUCK, _MOST_PARTED = 3 / 4, 7 / 8  # Shares of the slots, beyond which σ is too small or too large.
_SIGMA_RATE = 2**0.25  # In a generation.
_WIDEST = 8.0  # σ stays within this factor of its schedule.
_PAIR_STEP = 0.12  # In units of σ, along one pair's noise.
_WHOLE_STEP = 2.0  # The same, summed over the pairs. More overshoots in the directions that all tasks share.
_PATIENCE = 12  # Updates, after which the step begins to fall.
_RETRIES = 2  # Slots that one task may take in the next generation.
_MOST_RETURNS = 6  # Generations in a row, since a task may have no answer.


def sigma_factor(factor: float, slots: Slots) -> float:
    """The next generation's `factor` on σ. It rises while noise changes no reply, and falls while it scrambles all."""
    direction = int(slots.share(slots.is_stuck) > _MOST_STUCK) - int(slots.share(slots.parts_at_once) > _MOST_PARTED)
    return min(max(factor * _SIGMA_RATE**direction, 1 / _WIDEST), _WIDEST)


def step_size(sigma: float, coefficients: np.ndarray, need: float, updates: int) -> float:
    """α for the pairs' `coefficients` [Q], when the slots have that `need`, after so many `updates`.

    Every update also adds noise to the weights. So its length, whatever the rewards' unit, falls as less is left to
    gain, and later as 1 / √updates, so that the sum of that noise grows only as √log(updates).
    """
    pairs, norm = len(coefficients), float(np.linalg.norm(coefficients.astype(np.float64)))
    each = sigma * min(_PAIR_STEP, _WHOLE_STEP / pairs) / math.sqrt(max(updates / _PATIENCE, 1))
    return each * math.sqrt(pairs * need) / norm if norm else 0.0


def retries(slots: Slots, was_retried: np.ndarray, step: int, room: int) -> np.ndarray:
    """[room] tasks for the next generation, padded with NO_TASK. They take as many slots as were settled.

    An unsolved task comes back while it tells its members apart. Its seed sets the `step` in which it must leave.
    """
    may_stay = (slots.tasks + step) % _MOST_RETURNS > 0
    wanted = [*slots.tasks[slots.is_telling & ~was_retried], *slots.tasks[slots.is_telling & was_retried & may_stay]]
    chosen = (list(dict.fromkeys(wanted)) * _RETRIES)[: min(slots.is_settled.sum(), room)]
    return np.array(chosen + [NO_TASK] * (room - len(chosen)), np.int32)


def tasks(seed: int, step: int, shape: tuple[int, int], waiting: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The step's tasks [Q, B], and which of them are retries from `waiting`."""
    table, again = np.array(seeds.training_tasks(seed, step, math.prod(shape))), np.asarray(waiting)
    again = again[again != NO_TASK]
    # At random, or the same tasks of a list might give way in every pass. RandomState is the same in every NumPy.
    places = np.random.RandomState([seed, step]).permutation(len(table))[: len(again)]
    table[places] = again
    return table.reshape(shape), np.isin(np.arange(len(table)), places).reshape(shape)
