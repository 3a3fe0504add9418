"""Noise is never stored. It is drawn again from its address: (run seed, generation, pair, tensor name).

Rollouts and the update both draw through this module, so no batching can change a draw. Seed logs are
replayed with it: a change to any draw is a new version of their format.

Noise has unit variance in every entry. A matrix's low-rank noise is `rows.T @ columns / sqrt(rank)`, as in
EGGROLL; other tensors, and all tensors at rank 0, get independent normal entries.

One program draws a chunk of members and another makes the update, so a generation of one chunk takes under 10
dispatches at any depth. Each further chunk adds one, and under dense noise each member is a chunk. `es.host_center`
takes one for each tensor and member, and one more for each tensor.
"""

import dataclasses
import functools
import hashlib
import math
import re
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from esopt import stacking
from esopt.config import Noise
from esopt.core.errors import UserError
from esopt.distributed import jit, sharding
from esopt.distributed.sharding import Axes
from esopt.models.layers import LowRank, matmul
from esopt.rl.seeds import fold_paths
from esopt.stacking import Layout

RMS_FLOOR = 0.01  # So that a tensor which starts at zero is still trained.
_OUTSIDE_ATTENTION = 0.25  # Noise there harms what the model knows more than it changes what the model does.
# Pairs x rank. With more terms, a bfloat16 update needs a float32 copy of one tensor, as dense noise always does.
_MOST_FUSED_TERMS = 16
_SHORT = 2**13  # Entries. Any draw may be padded to this length.
LONGEST_PADDED = 2**15  # Entries. Up to here, padding a draw costs less than compiling it for one more shape.


def tensor_scales(start: Mapping[str, np.ndarray], config: Noise) -> dict[str, float]:
    """The unit of σ and of the step size, for each tensor that is trained."""
    try:
        names = list(filter(re.compile(config.trainable).search, start))
    except re.error as error:
        raise UserError(f"es.trainable is not a regular expression ({error}). Try self_attn or 'mlp|norm'.") from error
    if not names:
        raise UserError(
            f"es.trainable={config.trainable!r} matches no tensor. Their names look like {', '.join(list(start)[:3])}."
        )
    if config.scale == "absolute":
        return dict.fromkeys(names, 1.0)
    favoured = {name for name in names if config.scale == "attention" and "_attn." in name and start[name].ndim == 2}
    shares = {name: _OUTSIDE_ATTENTION if favoured and name not in favoured else 1 for name in names}
    return {name: float(np.float32(max(_rms(start[name]), RMS_FLOOR))) * share for name, share in shares.items()}


def _rms(tensor: np.ndarray) -> float:
    return math.sqrt(np.square(tensor, dtype=np.float32).mean(dtype=np.float64))


def name_hashes(names: Iterable[str]) -> np.ndarray:
    """[N, 2] uint32: the part of an address that a tensor's name gives. It is the same in every process."""
    digests = b"".join(hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names)
    return np.frombuffer(digests, "<u4").reshape(-1, 2)


def pair_keys(key: jax.Array, hashes: jax.Array, pairs: jax.Array) -> jax.Array:
    """[N, P] keys: a generation's `key`, folded with each tensor's `hashes` [N, 2] and each of the `pairs` [P]."""
    grid = (len(hashes), len(pairs))
    parts = jnp.broadcast_to(hashes[:, None], (*grid, 2)), jnp.broadcast_to(pairs[None, :, None], (*grid, 1))
    return fold_paths(key, jnp.concatenate(parts, axis=-1, dtype=jnp.uint32))


def pairs_and_signs(members: np.ndarray, antithetic: bool) -> tuple[np.ndarray, np.ndarray]:
    """Members 2j and 2j + 1 are pair j, with signs +1 and -1. One-sided, each member is a pair by itself."""
    if antithetic:
        return members // 2, 1.0 - 2 * (members % 2)
    return members, np.ones(len(members))


def coefficients(weights: np.ndarray, antithetic: bool) -> np.ndarray:
    """The coefficient of each pair's noise in the update's direction, from the members' `weights` [P]."""
    pairs, signs = pairs_and_signs(np.arange(len(weights)), antithetic)
    return (np.bincount(pairs, signs * weights) / len(weights)).astype(np.float32)


def is_factored(shape: tuple[int, ...], rank: int) -> bool:
    return rank > 0 and len(shape) == 2


def draw(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Always float32: bfloat16 normals are coarse and biased."""
    return jax.random.normal(key, shape, jnp.float32)


def _drawn_shape(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return (rank, sum(shape)) if is_factored(shape, rank) else shape


def scaled_noise(
    keys: jax.Array, sizes: jax.Array, shape: tuple[int, ...], rank: int, axes: Axes
) -> LowRank | jax.Array:
    """One tensor's noise for `keys` [P], each times its entry of `sizes` [P]. `axes` are those of [P, *shape]."""
    return _scaled(jax.vmap(lambda key: draw(key, _drawn_shape(shape, rank)))(keys), sizes, shape, rank, axes)


def _scaled(normals: jax.Array, sizes: jax.Array, shape: tuple[int, ...], rank: int, axes: Axes) -> LowRank | jax.Array:
    if not is_factored(shape, rank):
        return sharding.constrain(jax.vmap(jnp.multiply)(sizes, normals), axes)
    # Each model shard draws both factors whole, so that nothing has to be sent.
    rows, columns = (sharding.constrain(factor, axes[:1]) for factor in jnp.split(normals, shape[:1], axis=-1))
    columns *= (sizes / math.sqrt(rank))[:, None, None]
    members, by_row, by_column = axes
    # Of the two factors, only the one on the weight's sharded axis is sharded.
    return LowRank(
        sharding.constrain(rows, (members, None, by_row)), sharding.constrain(columns, (members, None, by_column))
    )


@jit.program(static_argnums=(0, 1))
def draw_members(
    layouts: tuple[Layout, ...], rank: int, key: jax.Array, hashes: jax.Array, pairs: jax.Array, sizes: jax.Array
) -> list[LowRank | jax.Array]:
    """Each tensor's `scaled_noise` for the `pairs` [P] and its `sizes` [N, P]. `key` is the generation's.

    A shorter draw is the start of a longer one from the same key, so draws of similar lengths share one loop.
    """
    keys, members = pair_keys(key, hashes, pairs), sharding.member_axis(len(pairs))
    lengths = _shared_lengths([math.prod(_drawn_shape(layout.shape, rank)) for layout in layouts])

    def make(flat: Layout, index: jax.Array) -> jax.Array:
        return sharding.constrain(jax.vmap(lambda key: draw(key, flat.shape))(keys[index]), (members,))

    @functools.partial(jax.jit, static_argnums=0)  # So that tensors which are alike share one trace.
    def cut(layout: Layout, index: jax.Array, normals: jax.Array, sizes: jax.Array) -> LowRank | jax.Array:
        drawn = _drawn_shape(layout.shape, rank)
        # Whole on each model shard. A sharded bias would otherwise shard the stack, and every cut would cross devices.
        normals = sharding.constrain(normals[:, : math.prod(drawn)].reshape(len(pairs), *drawn), (members,))
        return _scaled(normals, sizes[index], layout.shape, rank, (members, *layout.axes))

    def finish(place: int, index: jax.Array, normals: jax.Array) -> LowRank | jax.Array:
        return cut(layouts[place], index, normals, sizes)

    flat = [Layout((length,), np.dtype(np.float32), ()) for length in lengths]
    return stacking.generate(make, finish, flat, entry_bytes=0 if rank else 4)


def _shared_lengths(lengths: list[int]) -> list[int]:
    """Rounds each length up to one of a few. A long draw is not padded, and a medium one by 4 times at most."""
    rounded, longest = {}, math.inf
    for length in sorted(set(lengths), reverse=True):
        if longest > min(max(4 * length, _SHORT), LONGEST_PADDED):
            longest = length
        rounded[length] = int(longest)
    return [rounded[length] for length in lengths]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LazySum:
    """A matrix's `weighted_sum` over more pairs than are held at once."""

    keys: jax.Array  # [P]
    coefficients: jax.Array  # [P]
    rank: int = dataclasses.field(metadata={"static": True})


Sum = LowRank | LazySum | jax.Array


def weighted_sum(keys: jax.Array, coefficients: jax.Array, shape: tuple[int, ...], rank: int, axes: Axes) -> Sum:
    """The sum over pairs j of `coefficients[j]` times the noise of `keys[j]`, for `add` to write out.

    Every population shard draws all low-rank noise itself. Dense draws are split among them and all-reduced.
    """
    if is_factored(shape, rank):
        if len(keys) > _pairs_at_once(rank):
            return LazySum(keys, coefficients, rank)
        # With few pairs, XLA would draw the factors again for every entry of their product.
        return stacking.unfused(scaled_noise(keys, coefficients, shape, rank, (None, *axes)), math.prod(shape))
    shards = 1 if rank else sharding.shards(sharding.POPULATION)
    zeros = sharding.constrain(jnp.zeros((shards, *shape)), (sharding.member_axis(shards), *axes))
    return sharding.constrain(_add_in_chunks(zeros, keys, coefficients, rank, axes).sum(axis=0), axes)


def add(tensor: jax.Array, size: jax.typing.ArrayLike, total: Sum, axes: Axes) -> jax.Array:
    """The float32 `tensor` plus `size` times `total`. Low-rank noise needs no second tensor for it."""
    if isinstance(total, LazySum):
        return _add_in_chunks(tensor[None], total.keys, jnp.multiply(size, total.coefficients), total.rank, axes)[0]
    return tensor + size * expand(total)


def _pairs_at_once(rank: int) -> int:
    return max(_MOST_FUSED_TERMS // rank, 1)


def _add_in_chunks(totals: jax.Array, keys: jax.Array, coefficients: jax.Array, rank: int, axes: Axes) -> jax.Array:
    """Adds to `totals` [shards, *shape] a few pairs at a time, so that memory does not grow with the population."""
    shards, shape = len(totals), totals.shape[1:]
    at_once = min(_pairs_at_once(rank), len(keys)) if rank else shards
    chunks = -(-len(keys) // at_once)
    padded = jnp.pad(coefficients, (0, chunks * at_once - len(keys)))

    def add_pairs(chunk: jax.Array, totals: jax.Array) -> jax.Array:
        pairs = chunk * at_once + jnp.arange(at_once)
        drawn = scaled_noise(keys[pairs % len(keys)], padded[pairs], shape, rank, (sharding.member_axis(shards), *axes))
        if isinstance(drawn, LowRank):
            return totals + expand(drawn)[None]
        return totals + drawn.reshape(shards, -1, *shape).sum(axis=1)

    return jax.lax.fori_loop(0, chunks, add_pairs, totals)


def expand(total: LowRank | jax.Array) -> jax.Array:
    """As a float32 tensor, summed over the pairs."""
    if not isinstance(total, LowRank):
        return total
    rows, columns = (factor.reshape(-1, factor.shape[-1]) for factor in total)
    if len(rows) > _MOST_FUSED_TERMS:
        return matmul(rows.T, columns)
    # Unlike a matmul, this fuses with what uses it, so an update needs no second copy of the tensor.
    return functools.reduce(jnp.add, map(jnp.outer, rows, columns))
