"""Layers whose weights each member of a population may see perturbed.

A parameter's perturbation has the same path in the Linen collection `noise`: `LowRank` for a matrix, [P, ...] for any
other tensor, or `PerMember`. Without one, a layer is the plain layer. The P members divide the rows of an activation
evenly and in order, whatever its leading axes are.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from esopt.core import target
from esopt.distributed import sharding


class LowRank(NamedTuple):
    """Member p sees the matrix `W + rows[p].T @ columns[p]`, which is never formed."""

    rows: jax.Array  # [P, R, out] float32
    columns: jax.Array  # [P, R, in] float32


class PerMember(NamedTuple):
    """Each member has a tensor of its own in place of the shared one."""

    tensors: jax.Array  # [P, ...]


def matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    """Into float32. Without the precision, accelerators would round float32 inputs to fewer bits."""
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.matmul(left, right, precision=precision, preferred_element_type=jnp.float32)


def times_transpose(x: jax.Array, weight: jax.Array, shards: int = 1) -> jax.Array:
    """[..., N, in] x [..., out, in] -> [..., N, out], where N is split over so many `shards`."""
    if target.current().is_cpu and 1 < x.shape[-2] / shards <= max(64, weight.shape[-2] / 128):
        # The CPU kernel repacks its right operand at every call, which is not worth it for a few rows.
        # The barrier keeps XLA from swapping the operands back.
        return jax.lax.optimization_barrier(matmul(weight, x.mT)).mT
    return _in_half_precision(x, weight) if weight.dtype == jnp.bfloat16 else matmul(x, weight.mT)


@jax.custom_vjp
def _in_half_precision(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Its float32 gradient is rounded first. Otherwise the backward products run in float32, at half the rate."""
    return matmul(x, weight.mT)


def _half_precision_grads(saved: tuple[jax.Array, jax.Array], grads: jax.Array) -> tuple[jax.Array, jax.Array]:
    (x, weight), rounded = saved, grads.astype(jnp.bfloat16)
    return matmul(rounded, weight).astype(x.dtype), matmul(rounded.mT, x).astype(weight.dtype)


_in_half_precision.defvjp(lambda *operands: (_in_half_precision(*operands), operands), _half_precision_grads)


class Perturbable(nn.Module):
    def noise(self, name: str) -> Any:
        return self.get_variable("noise", name)

    def of_members(self, name: str, tensor: jax.Array) -> jax.Array:
        """Float32 [P, ...], or [1, ...] without noise, for a `tensor` that is no matrix."""
        seen, noise = tensor.astype(jnp.float32)[None], self.noise(name)
        if noise is None:
            return seen
        return noise.tensors.astype(jnp.float32) if isinstance(noise, PerMember) else seen + noise

    def with_vector(
        self, combine: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, name: str, vector: jax.Array
    ) -> jax.Array:
        """Of float32 x [P, B, T, ..., D] and each member's `vector` [D]."""
        seen = self.of_members(name, vector)
        by_member = x.reshape(len(seen), -1, *x.shape[3:])
        return combine(by_member, jnp.expand_dims(seen, range(1, by_member.ndim - 1))).reshape(x.shape)

    def perturbed_product(
        self, x: jax.Array, weight: jax.Array, features: tuple[int, ...], shares_input: bool = True
    ) -> jax.Array:
        """x [..., in] times each member's `weight` [out, in]; float32 [..., *features], whose product is `out`."""
        width, noise, shape = x.shape[-1], self.noise("weight"), (*x.shape[:-1], *features)
        if isinstance(noise, PerMember):
            return matmul(x.reshape(len(noise.tensors), -1, width), noise.tensors.mT).reshape(shape)
        # Without the barrier, x is computed again for each product. An accelerator's compiler avoids that by itself if
        # there is only one projection, which it then fuses into the kernel that makes x.
        if noise is not None and (shares_input or target.current().is_cpu):
            x = jax.lax.optimization_barrier(x)
        # All members' rows go through one matmul, which is what makes ES cost what inference costs.
        y = times_transpose(x.reshape(-1, width), weight, sharding.shards(sharding.POPULATION))
        if noise is None:
            return y.reshape(shape)
        members, rank, _ = noise.rows.shape
        projected = matmul(x.reshape(members, -1, width).astype(jnp.float32), noise.columns.mT)
        if rank == 1:  # In the result's own shape, so that it fuses with what comes next.
            change = projected.reshape(members, -1, *[1] * len(features)) * noise.rows.reshape(members, 1, *features)
        else:
            change = matmul(projected, noise.rows).reshape(members, -1, *features)
        return (y.reshape(change.shape) + change).reshape(shape)


class Dense(Perturbable):
    """x [P, ..., in] -> float32 [P, ..., features], or [P, ..., heads, features]. The weight is [out, in]."""

    features: int
    use_bias: bool = False
    heads: int | None = None
    shares_input: bool = True  # With other layers. It only guides the compiler.

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        out = self.features * (self.heads or 1)
        weight = self.param("weight", nn.initializers.normal(0.02), (out, x.shape[-1]))
        features = (self.heads, self.features) if self.heads else (out,)
        y = self.perturbed_product(x.astype(weight.dtype), weight, features, self.shares_input)
        if not self.use_bias:
            return y
        bias = self.param("bias", nn.initializers.zeros, (out,))
        return self.with_vector(jnp.add, y.reshape(*x.shape[:-1], out), "bias", bias).reshape(y.shape)


@jax.custom_jvp
def _look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table[ids].astype(jnp.float32)


# Widened first, so that a token's gradients are summed in float32. In bfloat16 a frequent token's sum stalls.
_look_up.defjvps(lambda change, _rows, _table, ids: change.astype(jnp.float32)[ids], None)


class Embedding(Perturbable):
    vocab_size: int
    width: int

    def setup(self) -> None:
        self.weight = self.param("weight", nn.initializers.normal(0.02), (self.vocab_size, self.width))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """tokens [P, B, T] -> float32 [P, B, T, D]."""
        noise = self.noise("weight")
        by_member = tokens.reshape(1 if noise is None else len(noise[0]), -1)
        if isinstance(noise, PerMember):
            x = jax.vmap(lambda weight, ids: weight[ids])(noise.tensors, by_member).astype(jnp.float32)
        else:
            x = _look_up(self.weight, by_member)
        if isinstance(noise, LowRank):
            x += matmul(jax.vmap(lambda rows, ids: rows.T[ids])(noise.rows, by_member), noise.columns)
        return x.reshape(*tokens.shape, self.width)

    def attend(self, x: jax.Array) -> jax.Array:
        """The tied output head, under the same perturbation: [P, ..., D] -> float32 [P, ..., V]."""
        return self.perturbed_product(x.astype(self.weight.dtype), self.weight, (self.vocab_size,))


class RMSNorm(Perturbable):
    """Over the last axis of float32 x [P, ..., D]."""

    eps: float
    zero_centred: bool = False  # The gain is 1 + weight.

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param("weight", nn.initializers.ones, (x.shape[-1],))

        def normalise(x: jax.Array, weight: jax.Array) -> jax.Array:
            normed = x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps)
            return normed * (1 + weight if self.zero_centred else weight)

        return self.with_vector(normalise, x, "weight", weight)
