"""An optax optimiser by its name in a config."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from esopt.models.errors import UserError, did_you_mean


def named(name: str, learning_rate: float, arguments: Mapping[str, Any], group: str) -> optax.GradientTransformation:
    """`group` is that of the config fields, for messages."""
    if not hasattr(optax, name.lower()):
        hint = did_you_mean(name, optax.__all__)
        raise UserError(f"{group}.optimizer: optax has no {name!r}.{hint} Try sgd, adam or adamw.")
    try:
        optimizer = getattr(optax, name.lower())(learning_rate=learning_rate, **arguments)
        probe = {"tensor": jnp.ones(2)}
        jax.eval_shape(lambda: optimizer.update(probe, optimizer.init(probe), probe))
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{group}.optimizer: optax.{name} does not work here ({error}). It must take a learning_rate "
            f"and need only gradients; check {group}.optimizer_args too."
        ) from error
    return optimizer


def initial_state(optimizer: optax.GradientTransformation, params: Any) -> optax.OptState:
    """Copied, because an optimiser may put one array in two places and donation needs them apart."""
    return jax.tree.map(jnp.copy, optimizer.init(params))
