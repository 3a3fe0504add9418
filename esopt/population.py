"""A generation's members, as the rollout engine sees them. The centre is only ever read."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from esopt import noise
from esopt.config import ESConfig
from esopt.models.decoder import Params, Weights


@functools.partial(jax.jit, donate_argnames="previous", keep_unused=True)
def _perturbed_copy(previous: jax.Array, centre: jax.Array, keys: jax.Array, sizes: jax.Array) -> jax.Array:
    """Overwrites the `previous` member's tensor. Subtracting its noise instead would leave rounding behind."""
    return (centre.astype(jnp.float32) + sizes[0] * noise.draw(keys[0], centre.shape)).astype(centre.dtype)


class NoisyPopulation:
    def __init__(
        self, centre: Params, scales: Mapping[str, float], key: jax.Array, sigma: float, config: ESConfig
    ) -> None:
        self.size = config.population
        self.shares_params = config.rank > 0
        self._centre, self._scales, self._key, self._sigma, self._config = centre, scales, key, sigma, config
        self._working_copy: Params = {}

    def weights(self, members: np.ndarray) -> Weights:
        """For the `members` [P]; under dense noise P is 1, and the previous member's weights are gone."""
        pairs, signs = noise.pairs_and_signs(members, self._config.antithetic)
        perturbation = {}
        for name, scale in self._scales.items():
            centre, keys = self._centre[name], noise.pair_keys(self._key, name, pairs)
            sizes = (signs * self._sigma * scale).astype(np.float32)
            if self.shares_params:
                perturbation[name] = noise.scaled_noise(keys, sizes, centre.shape, self._config.rank)
            else:
                previous = self._working_copy[name] if name in self._working_copy else jnp.empty_like(centre)
                self._working_copy[name] = _perturbed_copy(previous, centre, keys, sizes)
        return Weights(self._centre | self._working_copy, perturbation or None)
