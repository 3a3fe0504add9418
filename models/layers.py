"""Layers whose weights each member of a population may see perturbed.

A parameter's perturbation has the same path in the Linen collection `noise`: `LowRank` for a matrix, [P, ...] for any
other tensor, or `Own`. Without one, a layer is the plain layer. The P members divide the rows of an activation evenly
and in order, whatever its leading axes are.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from esopt.core import target
from esopt.models import sharding


class LowRank(NamedTuple):
    """Member p sees the matrix `W + rows[p].T @ columns[p]`, which is never formed."""

    rows: jax.Array  # [P, R, out] float32
    columns: jax.Array  # [P, R, in] float32


class Own(NamedTuple):
    """Each member has a tensor of its own in place of the shared one."""

    tensors: jax.Array  # [P, ...]


def matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    """Into float32. Without the precision, accelerators would round float32 inputs to fewer bits."""
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.matmul(left, right, precision=precision, preferred_element_type=jnp.float32)


def times_transpose(x: jax.Array, weight: jax.Array, shards: int = 1) -> jax.Array:
    """[..., N, in] x [..., out, in] -> [..., N, out], where N is split over so many `shards`."""
    if target.current().is_cpu and 1 < x.shape[-2] / shards <= max(64, weight.shape[-2] / 128):
        # The CPU kernel repacks its right operand at every call, which a few rows cannot pay for.
        # The barrier keeps XLA from swapping the operands back.
        return jax.lax.optimization_barrier(matmul(weight, x.mT)).mT
    return matmul(x, weight.mT)


class Perturbable(nn.Module):
    def noise(self, name: str) -> Any:
        return self.get_variable("noise", name)

    def of_members(self, name: str, tensor: jax.Array) -> jax.Array:
        """Float32 [P, ...], or [1, ...] without noise, for a `tensor` that is no matrix."""
        seen, noise = tensor.astype(jnp.float32)[None], self.noise(name)
        if noise is None:
            return seen
        return noise.tensors.astype(jnp.float32) if isinstance(noise, Own) else seen + noise

    def with_vector(
        self, combine: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, name: str, vector: jax.Array
    ) -> jax.Array:
        """Of float32 x [..., D] and each member's `vector` [D]."""
        seen = self.of_members(name, vector)
        return combine(x.reshape(len(seen), -1, len(vector)), seen[:, None]).reshape(x.shape)

    def perturbed_product(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        """x [..., in] times each member's `weight` [out, in]; float32 [..., out]."""
        width, noise = x.shape[-1], self.noise("weight")
        members = 1 if noise is None else len(noise[0])
        if isinstance(noise, Own):
            return matmul(x.reshape(members, -1, width), noise.tensors.mT).reshape(*x.shape[:-1], -1)
        if noise is not None:
            x = jax.lax.optimization_barrier(x)  # Or it would be computed once for each of the two products.
        # All members' rows go through one matmul, which is what makes ES cost what inference costs.
        y = times_transpose(x.reshape(-1, width), weight, sharding.shards(sharding.POPULATION))
        if noise is not None:
            projected = matmul(x.reshape(members, -1, width).astype(jnp.float32), noise.columns.mT)
            y = y.reshape(members, -1, weight.shape[0]) + matmul(projected, noise.rows)
        return y.reshape(*x.shape[:-1], weight.shape[0])


class Dense(Perturbable):
    """x [P, ..., in] -> float32 [P, ..., features]. The weight is [out, in], as on the hub."""

    features: int
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param("weight", nn.initializers.normal(0.02), (self.features, x.shape[-1]))
        y = self.perturbed_product(x.astype(weight.dtype), weight)
        if self.use_bias:
            y = self.with_vector(jnp.add, y, "bias", self.param("bias", nn.initializers.zeros, (self.features,)))
        return y


class Embedding(Perturbable):
    vocab_size: int
    width: int

    def setup(self) -> None:
        self.weight = self.param("weight", nn.initializers.normal(0.02), (self.vocab_size, self.width))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """tokens [P, B, T] -> float32 [P, B, T, D]."""
        noise = self.noise("weight")
        by_member = tokens.reshape(1 if noise is None else len(noise[0]), -1)
        if isinstance(noise, Own):
            x = jax.vmap(lambda weight, ids: weight[ids])(noise.tensors, by_member).astype(jnp.float32)
        else:
            x = self.weight[by_member].astype(jnp.float32)
        if isinstance(noise, LowRank):
            x += matmul(jax.vmap(lambda rows, ids: rows.T[ids])(noise.rows, by_member), noise.columns)
        return x.reshape(*tokens.shape, self.width)

    def attend(self, x: jax.Array) -> jax.Array:
        """The tied output head, under the same perturbation: [P, ..., D] -> float32 [P, ..., V]."""
        return self.perturbed_product(x.astype(self.weight.dtype), self.weight)


class RMSNorm(Perturbable):
    """Over the last axis of float32 x [P, ..., D]."""

    eps: float
    zero_centred: bool = False  # The gain is 1 + weight.

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param("weight", nn.initializers.ones, (x.shape[-1],))
        normed = x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps)
        scaled = self.with_vector(jnp.multiply, normed, "weight", weight)
        return normed + scaled if self.zero_centred else scaled
