"""How `es.calibrate` chooses σ for one-sided members, which have no pairs to adapt it by, and in release 0.1's runs."""

from collections.abc import Callable

import numpy as np

from esopt import shaping

FACTORS = (1 / 8, 1 / 4, 1 / 2, 1.0, 2.0, 4.0)


def best_factor(returns_at: Callable[[float], np.ndarray]) -> float:
    """The factor on σ whose best quarter of members earns most. `returns_at` plays a generation, and gives [P, B].

    Of equals the smallest wins, and one whose members are all tied cannot.
    """
    elite = {}
    for factor in FACTORS:
        fitness = shaping.fitness(returns_at(factor))
        if shaping.member_weights(fitness, shaping.zscore).any():
            scored = np.sort(fitness[~np.isnan(fitness)])
            elite[factor] = scored[-max(len(scored) // 4, 1) :].mean()
    return max(elite, key=elite.__getitem__, default=1.0)
