"""Slots that are updated together, against a loop over one slot after another."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from esopt.core import target
from esopt.models import recurrent_rows
from esopt.models.attention import Positions

SLOTS, ROWS = 40, 48


def update(states, inputs):
    """Both results depend on the order of a row's slots."""
    return states / 2 + inputs, states - inputs


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("distinct", [(1, 1), (1, 40), (5, 2), (40, 40)])
def test_a_slot_continues_from_the_last_slot_of_its_row(platform, distinct):
    rng = np.random.default_rng(0)
    rows = np.array([rng.permutation(ROWS)[rng.integers(count, size=SLOTS)] for count in distinct])
    held, inputs = (rng.normal(size=(2, count, 3)).astype(np.float32) for count in (ROWS, SLOTS))
    has_work, starts = rng.random((2, SLOTS)) < 0.8, rng.integers(4, size=(2, SLOTS))
    valid, slots = np.stack([has_work] * 2, -1), np.stack([starts, starts + 1], -1)
    with target.compiling_for(target.Target(platform)):
        positions = Positions(slots, valid, (), rows=rows)
        ours = jax.jit(recurrent_rows.update_rows, static_argnums=0)(update, jnp.array(held), inputs, positions)

    outputs = np.zeros_like(inputs)
    for member, slot in np.argwhere(has_work):
        row = (member, rows[member, slot])
        held[row], outputs[member, slot] = update(held[row] * (starts[member, slot] > 0), inputs[member, slot])
    np.testing.assert_allclose(ours[0], held, atol=1e-6)
    np.testing.assert_allclose(ours[1], outputs, atol=1e-6)
