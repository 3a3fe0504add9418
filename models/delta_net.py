"""Gated DeltaNet, the recurrent layer of Qwen3.5 (arXiv 2412.06464).

Each head keeps a matrix S. A token with query q, key k, value v, log-decay g and strength b does

    S <- exp(g) S;   u = b (v - S.T k);   S <- S + k u.T;   output S.T q.

Axes: P members, B rows, T tokens, C channels, H value heads, K key width, V value width, N chunks of L tokens.
"""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from esopt.core import target
from esopt.distributed import sharding
from esopt.models.architecture import Architecture, DeltaNetSizes
from esopt.models.attention import Positions
from esopt.models.layers import Dense, Perturbable, RMSNorm, matmul
from esopt.models.recurrent_rows import update_rows

_CHUNK = 64
_SEGMENT = 2048  # Tokens whose chunks are held at once. A backward pass computes each segment again.
# By the weights' type. "high" is TensorFloat-32 on a GPU, which is finer than the products that make q, k and v.
_PRECISION = {"float32": "highest", "bfloat16": "high"}


class Memory(NamedTuple):
    """All that a row keeps of its tokens, in float32. It cannot be rewound to an earlier token."""

    matrices: jax.Array  # [P, B, H, V, K], S.T. A GPU sums along the last axis, and would copy S to transpose it.
    recent: jax.Array  # [P, B, kernel - 1, C], the convolution's last inputs.

    def sharded(self) -> "Memory":
        axes = sharding.model_axes(self.matrices.shape[2:], (0, 1))
        return Memory(sharding.by_rows(self.matrices, axes), sharding.by_rows(self.recent))


def empty_memory(sizes: DeltaNetSizes, rows: tuple[int, int]) -> Memory:
    matrices = jnp.zeros((*rows, sizes.value_heads, sizes.value_width, sizes.key_width))
    return Memory(matrices, jnp.zeros((*rows, sizes.kernel - 1, sizes.channels))).sharded()


def _shift_in(recent: jax.Array, token: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The new `recent` inputs after one `token` (its input and whether it is valid), and the convolution's window."""
    line = jnp.concatenate([recent, token[0]], axis=2)
    return jnp.where(token[1][..., None], line[:, :, 1:], recent), line


class CausalConvolution(Perturbable):
    """Over each channel's valid tokens, and then SiLU."""

    kernel: int

    @nn.compact
    def __call__(self, x: jax.Array, positions: Positions, recent: jax.Array) -> tuple[jax.Array, jax.Array]:
        """x [P, B, T, C] -> [P, B, T, C], and the new `recent` inputs."""
        (tokens, channels), valid = x.shape[2:], positions.valid
        taps = self.of_members("weight", self.param("weight", nn.initializers.normal(0.02), (channels, 1, self.kernel)))

        def window(line: jax.Array, start: jax.Array) -> jax.Array:
            places = start[..., None, None] + jnp.arange(self.kernel - 1).reshape(1, 1, -1, 1)
            return jnp.take_along_axis(line, places, axis=2, mode="clip")

        def append(recent: jax.Array, tail: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            return window(jnp.concatenate([recent, tail[0]], axis=2), tail[1]), recent

        def convolve(line: jax.Array) -> jax.Array:
            line = line.reshape(len(taps), -1, *line.shape[2:])
            y = sum(line[:, :, tap : tap + tokens] * taps[:, None, None, :, 0, tap] for tap in range(self.kernel))
            return jax.nn.silu(jnp.reshape(y, x.shape))

        if tokens == 1:  # Decoding needs no gathers.
            recent, line = update_rows(_shift_in, recent, (x, valid), positions)
            return jax.lax.optimization_barrier(convolve(line)), recent  # Or each reader would compute it again.
        valid_first = jnp.take_along_axis(x, jnp.argsort(~valid, axis=-1, stable=True)[..., None], axis=2)
        kept = jnp.minimum(valid.sum(-1), self.kernel - 1)
        recent, before = update_rows(append, recent, (window(valid_first, valid.sum(-1) - kept), kept), positions)
        line = jnp.concatenate([before, valid_first], axis=2)
        places = (positions.slot - positions.slot[..., :1])[..., None]
        return jnp.take_along_axis(convolve(line), places, axis=2), recent


class _Chunks(NamedTuple):
    """What can be computed without S, so for all chunks at once. Leaves are [P, B, N, H, ...]."""

    solver: jax.Array  # [L, L], from the tokens' errors under the S before the chunk to their u.
    values: jax.Array  # [L, V]
    probes: jax.Array  # [2 L, K], the keys and then the queries, decayed from the chunk's start.
    attention: jax.Array  # [L, L], from the u to the outputs.
    keys: jax.Array  # [L, K], decayed to the chunk's end.
    decay: jax.Array  # [1, 1], over the whole chunk.


@jax.custom_jvp
def _unit_lower_inverse(matrix: jax.Array) -> jax.Array:
    """Inverts I + the strictly lower triangle of `matrix` [..., L, L]."""
    size, leading = matrix.shape[-1], range(matrix.ndim - 2)
    inverse = jnp.broadcast_to(jnp.eye(size), matrix.shape)
    if target.current().platform == "gpu":  # cuBLAS solves a batch in one kernel.
        return jax.lax.linalg.triangular_solve(matrix, inverse, left_side=True, lower=True, unit_diagonal=True)
    for level in range((size - 1).bit_length()):  # Diagonal blocks that double in size.
        row, column = np.indices((size, size)) >> level
        corners = jnp.where(np.expand_dims((row % 2 == 1) & (column == row - 1), tuple(leading)), matrix, 0)
        inverse -= matmul(matmul(inverse, corners), inverse)
    return inverse


@_unit_lower_inverse.defjvp
def _inverse_and_change(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Takes two products. Differentiating through the doubling would take 24, and keep every level."""
    inverse = _unit_lower_inverse(*primals)
    return inverse, -matmul(matmul(inverse, jnp.tril(tangents[0], -1)), inverse)


def _chunks(*per_token: jax.Array) -> _Chunks:
    """From q, k, v, g and b, each [P, B, T, H, .]."""
    members, rows, tokens, heads, _ = per_token[0].shape
    length = min(tokens, _CHUNK)
    padding = [(0, 0), (0, 0), (0, -tokens % length), (0, 0), (0, 0)]
    queries, keys, values, log_decay, strength = (
        jnp.pad(each, padding).reshape(members, rows, -1, length, heads, each.shape[-1]).swapaxes(3, 4)
        for each in per_token
    )
    since_start = jnp.cumsum(log_decay, axis=-2)
    whole, causal = since_start[..., -1:, :], np.tri(length, dtype=bool).reshape(1, 1, 1, 1, length, length)
    between = jnp.exp(jnp.where(causal, since_start - since_start.mT, -jnp.inf))
    return _Chunks(
        solver=_unit_lower_inverse(strength * between * (keys @ keys.mT)) * strength.mT,
        values=values,
        probes=jnp.concatenate([keys * jnp.exp(since_start), queries * jnp.exp(since_start)], axis=-2),
        attention=between * (queries @ keys.mT),
        keys=keys * jnp.exp(whole - since_start),
        decay=jnp.exp(whole),
    )


def _read_chunks(matrices: jax.Array, chunks: _Chunks) -> tuple[jax.Array, jax.Array]:
    """The new `matrices`, and outputs [P, B, N * L, H, V]."""

    def read(matrices: jax.Array, chunk: _Chunks) -> tuple[jax.Array, jax.Array]:
        expected, recalled = jnp.split(chunk.probes @ matrices.mT, 2, axis=-2)
        updates = chunk.solver @ (chunk.values - expected)
        return chunk.decay * matrices + updates.mT @ chunk.keys, recalled + chunk.attention @ updates

    matrices, outputs = jax.lax.scan(read, matrices, jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 2, 0), chunks))
    _, members, rows, heads, _, width = outputs.shape
    return matrices, outputs.transpose(1, 2, 0, 4, 3, 5).reshape(members, rows, -1, heads, width)


def _read_token(matrices: jax.Array, token: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    """The rule itself, in two passes over S: one reads it, and one updates it in place."""
    query, key, value, log_decay, strength = (each[:, :, 0] for each in token)
    decay = jnp.exp(log_decay)
    # One reduction with two results. A second reduction could run after the update and force a copy of S.
    products = [probe[..., None, :] * matrices for probe in (key, query)]
    reads = jax.lax.reduce(products, [0.0, 0.0], functools.partial(jax.tree.map, jnp.add), [4])
    expected, recalled = (decay * read for read in jax.lax.optimization_barrier(reads))
    update = strength * (value - expected)
    output = recalled + jnp.sum(query * key, axis=-1, keepdims=True) * update
    return decay[..., None] * matrices + update[..., None] * key[..., None, :], output[:, :, None]


def _delta_rule(matrices: jax.Array, per_token: tuple[jax.Array, ...], positions: Positions) -> tuple[jax.Array, ...]:
    """The new `matrices` and the outputs [P, B, T or more, H, V], from q, k, v, g and b, each [P, B, T, H, .]."""
    members, rows, tokens = positions.valid.shape
    if tokens == 1:
        return update_rows(_read_token, matrices, per_token, positions)
    if tokens <= _SEGMENT:
        return update_rows(_read_chunks, matrices, _chunks(*per_token), positions)

    def in_segments(each: jax.Array) -> jax.Array:
        padded = jnp.pad(each, [(0, 0), (0, 0), (0, -tokens % _SEGMENT), (0, 0), (0, 0)])
        return jnp.moveaxis(padded.reshape(members, rows, -1, _SEGMENT, *each.shape[3:]), 2, 0)

    def read_segments(matrices: jax.Array, per_token: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        read = jax.checkpoint(lambda matrices, segment: _read_chunks(matrices, _chunks(*segment)))
        matrices, outputs = jax.lax.scan(read, matrices, tuple(map(in_segments, per_token)))
        return matrices, jnp.moveaxis(outputs, 0, 2).reshape(members, rows, -1, *outputs.shape[4:])

    assert positions.rows is None, "Prefill chunks are shorter than a segment."
    return update_rows(read_segments, matrices, per_token, positions)


class DeltaNet(Perturbable):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: jax.Array, positions: Positions, memory: Memory) -> tuple[jax.Array, Memory]:
        """x [P, B, T, D] -> [P, B, T, D], and the memory after the new tokens."""
        arch, sizes, tokens = self.architecture, self.architecture.delta_net, x.shape[:3]
        assert sizes is not None
        heads, key_channels = sizes.value_heads, sizes.key_heads * sizes.key_width

        def unit_heads(flat: jax.Array) -> jax.Array:
            split = flat.reshape(*tokens, sizes.key_heads, -1)
            unit = split * jax.lax.rsqrt(jnp.sum(split * split, axis=-1, keepdims=True) + 1e-6)
            return jnp.repeat(unit, heads // sizes.key_heads, axis=3)

        projected = Dense(sizes.channels, name="in_proj_qkv")(x)
        convolved, recent = CausalConvolution(sizes.kernel, name="conv1d")(projected, positions, memory.recent)
        queries, keys, values = jnp.split(convolved, [key_channels, 2 * key_channels], axis=-1)
        # With no decay and no strength, padding leaves S as it is.
        gates = jnp.where(positions.valid[..., None], self._gates(x, heads), 0)[..., None]
        per_token = (unit_heads(queries) * sizes.key_width**-0.5, unit_heads(keys), values.reshape(*tokens, heads, -1))
        with jax.default_matmul_precision(_PRECISION[self.get_variable("params", "A_log").dtype.name]):
            matrices, outputs = _delta_rule(memory.matrices, (*per_token, *gates), positions)
        normed = RMSNorm(arch.norm_eps, name="norm")(outputs[:, :, : tokens[2]]).reshape(*tokens, -1)
        gated = normed * jax.nn.silu(Dense(normed.shape[-1], name="in_proj_z")(x))
        return Dense(arch.width, shares_input=False, name="out_proj")(gated), Memory(matrices, recent).sharded()

    def _gates(self, x: jax.Array, heads: int) -> jax.Array:
        """g and b, as one [2, P, B, T, H] so that a GPU computes both in one kernel."""
        bias, log_rate = (self.param(name, nn.initializers.zeros, (heads,)) for name in ("dt_bias", "A_log"))
        duration = jax.nn.softplus(self.with_vector(jnp.add, Dense(heads, name="in_proj_a")(x), "dt_bias", bias))
        log_decay = self.with_vector(
            lambda duration, log_rate: -duration * jnp.exp(log_rate), duration, "A_log", log_rate
        )
        return jnp.stack([log_decay, jax.nn.sigmoid(Dense(heads, name="in_proj_b")(x))])
