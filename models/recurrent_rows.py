"""Applies a recurrent layer's update to the rows of its cache that the batch slots continue.

Axes: P members, B batch slots, M rows of the cache, W slots that are updated at once.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint

from esopt.core import target
from esopt.distributed import sharding
from esopt.models.attention import Positions

Update = Callable[[jax.Array, Any], tuple[jax.Array, jax.Array]]  # (states, inputs) -> (states, outputs)

_AT_ONCE = 16  # On an accelerator, the kernels of a single slot are too short to pay for their launch.


def update_rows(update: Update, held: jax.Array, inputs: Any, positions: Positions) -> tuple[jax.Array, jax.Array]:
    """The new states `held` [P, M, ...], and the outputs [P, B, ...] for the `inputs` [P, B, ...]."""

    def continue_or_begin(states: jax.Array, given: tuple[Any, jax.Array]) -> tuple[jax.Array, jax.Array]:
        inputs, begins = given
        return update(jnp.where(jnp.expand_dims(begins, range(2, states.ndim)), 0, states), inputs)

    given = inputs, (positions.valid & (positions.slot == 0)).any(-1)  # The row may have held another context.
    if positions.rows is None:
        return continue_or_begin(held, given)
    if positions.valid.shape[2] == 1:
        return _of_distinct_rows(continue_or_begin, held, positions.rows, given)
    return _in_order(continue_or_begin, held, positions.rows, given, positions.valid.any(-1))


def _put(array: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
    """Writes to a place out of range are dropped."""
    return jax.vmap(lambda shard, at, new: shard.at[at].set(new, mode="drop"))(array, places, values)


def _of_distinct_rows(update: Update, held: jax.Array, rows: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
    if target.current().platform == "gpu":  # Or all rows are transposed before a loop, and back after it.
        held = with_layout_constraint(held, Layout(tuple(range(held.ndim))))
    states, outputs = update(sharding.take_rows(held, rows), inputs)
    return _put(held, rows, states), outputs


def _in_order(
    update: Update, held: jax.Array, rows: jax.Array, inputs: Any, has_work: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A slot waits for the earlier slots of its row. One without work gets zeros."""
    slots = rows.shape[1]
    waits_for = (rows[:, :, None] == rows[:, None, :]) & np.tri(slots, k=-1, dtype=bool)[None]

    def ready(pending: jax.Array) -> jax.Array:
        return pending & ~(waits_for & pending[:, None, :]).any(-1)

    def is_worth_it(width: int, loop: tuple[jax.Array, ...]) -> jax.Array:
        return ready(loop[0]).sum(axis=1).max() > width // 4

    def advance(width: int, loop: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        pending, held, outputs = loop
        chosen = jnp.sort(jnp.where(ready(pending), jnp.arange(slots)[None], slots))[:, :width]
        chosen_rows = jnp.where(chosen < slots, sharding.take_rows(rows, chosen), held.shape[1])
        held, new = _of_distinct_rows(update, held, chosen_rows, sharding.take_rows(inputs, chosen))
        return _put(pending, chosen, jnp.zeros(chosen.shape, bool)), held, _put(outputs, chosen, new)

    like = jax.eval_shape(functools.partial(_of_distinct_rows, update), held, rows, inputs)[1]
    loop: tuple[jax.Array, ...] = (has_work, held, jnp.zeros_like(like))
    for width in (1,) if target.current().is_cpu else (_AT_ONCE, 1):
        loop = jax.lax.while_loop(functools.partial(is_worth_it, width), functools.partial(advance, width), loop)
    return loop[1], loop[2]
