"""A new ES variant: only the sign of each pair's difference counts, and Lion takes the step.

This compares it with the default ES in one sweep, in which both get the same tuning:

esopt sweep --config=sudoku_small --workdir=runs/sign --config.sweep.methods=es,examples/sign_es.py:sign_es
"""

import dataclasses

import numpy as np
import optax

import esopt


def pair_signs(rewards: np.ndarray) -> np.ndarray:
    """From `rewards` [P] to weights [P]. Members 2j and 2j + 1 have opposite noise."""
    better = np.sign(rewards[::2] - rewards[1::2])
    return np.column_stack([better, -better]).ravel()


def sign_es(config: esopt.Config, learning_rate: float = 0.003) -> esopt.Algorithm:
    return dataclasses.replace(
        esopt.algorithms.es(config),
        shaping_fn=pair_signs,
        optimizer=optax.lion(learning_rate, weight_decay=0.0),
        step_size_setting=("algorithm_args.learning_rate", learning_rate),
    )
