"""The ES update, a function of the member weights alone, so that a seed log can repeat it.

With G members of weight w_i and unit noise e_i, and for a tensor of scale s:

    direction = sum_i w_i e_i / G
    tensor += s * step_size * direction - decay_to_start * (tensor - start)

This is Agentic ESOpt's rule, with no division by σ. An optax optimiser takes the place of the product with
the step size, and sees each tensor in units of s.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from esopt import noise
from esopt.config import ESConfig
from esopt.models import sharding
from esopt.models.decoder import Params
from esopt.models.errors import Diverged
from esopt.models.layers import LowRank
from esopt.models.sharding import Axes
from esopt.rl import optimizers
from esopt.rl.seeds import Stream, stream_key


class ESState(NamedTuple):
    params: Params  # The centre.
    optimizer: optax.OptState  # Empty for the stateless update.
    tied: jax.Array  # [] int32, generations so far that gave no signal.
    calibration: jax.Array  # [] float32, the factor on σ and on the step size.


def round_stochastically(value: jax.Array, key: jax.Array) -> jax.Array:
    """float32 to bfloat16 without bias, so that updates far below bfloat16's spacing add up."""
    bits = jax.lax.bitcast_convert_type(value, jnp.uint32) + jax.random.bits(key, value.shape, jnp.uint16)
    return jax.lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)


@functools.partial(jax.jit, static_argnames="axes", donate_argnames="tensor")
def move(
    tensor: jax.Array,
    delta: noise.Sum,
    size: float,
    start: jax.Array | None,
    decay: float,
    key: jax.Array | None,
    axes: Axes,
) -> tuple[jax.Array, jax.Array]:
    """With a `key`, for a bfloat16 tensor. Also says whether the result is finite."""
    value = tensor.astype(jnp.float32)
    if start is not None:
        value -= decay * (value - start.astype(jnp.float32))
    value = noise.add(value, size, delta, axes)
    moved = sharding.constrain(value if key is None else round_stochastically(value, key), axes)
    return moved, jnp.isfinite(moved.sum(dtype=jnp.float32))


class Updater:
    """`scales` names the tensors that are trained. `start` is read, a tensor at a time, only for the decay."""

    def __init__(
        self,
        config: ESConfig,
        seed: int,
        scales: Mapping[str, float],
        start: Mapping[str, np.ndarray],
    ) -> None:
        self._config, self._seed, self._scales, self._start = config, seed, scales, start
        self._optimizer = None
        if config.optimizer is not None:
            self._optimizer = optimizers.named(config.optimizer, config.step_size, config.optimizer_args, "es")
        self._optimise = jax.jit(self._optimise_all, donate_argnames="state")

    def init(self, params: Params) -> ESState:
        state: optax.OptState = ()
        if self._optimizer is not None:
            state = optimizers.initial_state(self._optimizer, self._in_units(params), sharding.weight_axes)
        return ESState(params, state, jnp.int32(0), jnp.float32(1))

    def apply(self, state: ESState, generation: int, weights: np.ndarray) -> ESState:
        """Consumes `state`. Without a signal nothing moves: no decay, and no step on old momentum."""
        config, coefficients = self._config, noise.coefficients(weights, self._config.antithetic)
        if not coefficients.any():
            return state._replace(tied=state.tied + 1)
        noise_key = stream_key(self._seed, Stream.NOISE, generation)
        params = dict(state.params)
        axes = {name: sharding.weight_axes(name, params[name].shape) for name in self._scales}
        pairs = np.arange(len(coefficients))

        keys = noise.tensor_keys(noise_key, self._scales, pairs)
        rounded = [name for name in self._scales if params[name].dtype == jnp.bfloat16]
        rounding = noise.tensor_keys(stream_key(self._seed, Stream.ROUNDING, generation), rounded)

        def direction(name: str) -> noise.Sum:
            terms = (keys[name], coefficients[pairs], params[name].shape, config.rank)
            if self._optimizer is not None and noise.is_factored(params[name].shape, config.rank):
                return noise.scaled_noise(*terms, (None, *axes[name]))  # All are held at once, so they stay factored.
            return noise.weighted_sum(*terms, axes[name])

        deltas, optimizer_state, finite = None, state.optimizer, {}
        if self._optimizer is not None:
            directions = {name: sharding.paced(direction(name)) for name in self._scales}
            deltas, optimizer_state = self._optimise(directions, optimizer_state, params)
        size = float(state.calibration) * (config.step_size if deltas is None else 1)
        for name, scale in self._scales.items():
            delta = direction(name) if deltas is None else deltas.pop(name)
            start = None
            if config.decay_to_start:
                start = sharding.put_weight(name, params[name].shape, self._start[name].__getitem__)
            params[name], finite[name] = sharding.paced(
                move(params[name], delta, scale * size, start, config.decay_to_start, rounding.get(name), axes[name])
            )
            if start is not None or (not isinstance(delta, LowRank) and params[name].ndim > 1):
                params[name].block_until_ready()  # So that few whole matrices are in flight.
        if broken := [name for name, is_finite in jax.device_get(finite).items() if not is_finite]:
            raise Diverged(
                f"The update of step {generation + 1} made {broken[0]} NaN or infinite, and was not saved. "
                "Start a new run with a smaller es.step_size, or check es.optimizer_args."
            )
        return state._replace(params=params, optimizer=optimizer_state)

    def _in_units(self, params: Params) -> Params:
        return {name: params[name].astype(jnp.float32) / scale for name, scale in self._scales.items()}

    def _optimise_all(
        self, directions: dict[str, Any], state: optax.OptState, params: Params
    ) -> tuple[Any, optax.OptState]:
        assert self._optimizer is not None
        descent = {name: -noise.expand(total) for name, total in directions.items()}  # We maximise; optax minimises.
        return sharding.by_name(sharding.weight_axes, self._optimizer.update(descent, state, self._in_units(params)))
