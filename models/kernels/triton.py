"""Attention for NVIDIA GPUs, in Pallas for Triton. A program holds one tile and loops over the other side's tiles.

Axes: N sequences, M rows of the cache, K key heads, Q queries of a key head, S slots, H head width.
"""

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from esopt.core import target
from esopt.models.kernels import splits, tiles
from esopt.models.kernels.tiles import Mask, Queries, Softmax, TileRange


def padded_shape(queries: int, slots: int, width: int) -> tuple[int, int, int]:
    """Tiles have sides that are powers of two, of at least 16."""
    tile = min(max(pl.next_power_of_2(queries), 16), 128)
    return pl.cdiv(queries, tile) * tile, pl.cdiv(slots, 64) * 64, max(pl.next_power_of_2(width), 16)


def _tile(array: jax.Array, kilobytes: int, most: int = 128) -> int:
    """The most rows of `array` [..., rows, H] that divide it and fit in so much shared memory."""
    return math.gcd(array.shape[-2], most, max(kilobytes * 1024 // (array.shape[-1] * array.dtype.itemsize), 16))


def _call(kernel: Any, warps: int = 4, **arguments: Any) -> Any:
    """On an H100, 8 warps take up to twice as long as 4, unless they are needed for their registers."""
    if target.current().is_cpu:
        return pl.pallas_call(kernel, interpret=True, **arguments)
    from jax.experimental.pallas import triton  # JAX 0.12.2 has none, but can still interpret the kernels.

    # Users need not act on this, since mosaic_gpu.py takes over. It is raised later, when the program is lowered.
    warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated", DeprecationWarning)
    return pl.pallas_call(kernel, compiler_params=triton.CompilerParams(num_warps=warps, num_stages=2), **arguments)


def _read(refs: Any, rows: Any = slice(None)) -> Any:
    return jax.tree.map(lambda ref: ref[rows, :], refs)


def _blocks(tree: Any, tile: int | None) -> Any:
    """For arrays [N, K, rows, .] and [N, rows, 1] on a grid of (tile, head, sequence). Without a `tile`, all rows."""

    def spec(array: jax.Array) -> pl.BlockSpec:
        block = (tile or array.shape[-2], array.shape[-1])
        if array.ndim == 3:
            return pl.BlockSpec((None, *block), lambda index, _, row: (row, index if tile else 0, 0))
        return pl.BlockSpec((None, None, *block), lambda index, head, row: (row, head, index if tile else 0, 0))

    return jax.tree.map(spec, tree)


def _whole(tree: Any) -> Any:
    return jax.tree.map(lambda _: pl.no_block_spec, tree)


def _seen(mask: Mask, key_tile: int) -> TileRange:
    """Inside a kernel, for the `mask` [Q, 1] of one tile of queries."""
    stop = pl.cdiv(mask.stop.max(), key_tile)
    if mask.start is None:
        return TileRange(None, stop)
    return TileRange(jnp.minimum(jax.lax.div(mask.first_slots().min(), key_tile), stop), stop)


def forward(
    queries: jax.Array, mask: Mask, keys: jax.Array, values: jax.Array, rows: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Outputs [N, K, Q, H] and their log-sum-exp [N, K, Q, 1]. Sequence n reads the cache's row `rows[n]`, or n."""
    sequences, heads, count, width = queries.shape
    query_tile, key_tile = _tile(queries, 32), _tile(keys, 16)
    split_count = splits.count(queries, query_tile, keys.shape[2])

    def kernel(queries: Any, mask: Any, keys: Any, values: Any, rows: Any, outputs: Any, log_sums: Any) -> None:
        head, row = pl.program_id(1), pl.program_id(2) if rows is None else rows[pl.program_id(2)]
        queries, mask = _read((queries, mask))

        def add_tile(index: jax.Array, so_far: Softmax) -> Softmax:
            slots = (row, head, pl.ds(index * key_tile, key_tile), slice(None))
            return tiles.attend(so_far, queries, mask, keys[slots], values[slots], index * key_tile)

        seen = _seen(mask, key_tile)
        first, stop = splits.key_tiles(pl.program_id(0), split_count, seen) if split_count > 1 else seen.bounds()
        output, log_sums[...] = jax.lax.fori_loop(first, stop, add_tile, Softmax.empty(query_tile, width)).finish()
        outputs[...] = output.astype(outputs.dtype)

    results = splits.partial_results(queries, split_count)
    outputs, log_sums = _call(
        kernel,
        name="attention",
        grid=(split_count * count // query_tile, heads, sequences),
        in_specs=[*_blocks((queries, mask), None if split_count > 1 else query_tile), *_whole((keys, values, rows))],
        out_specs=_blocks(results, query_tile),
        out_shape=results,
    )(queries, mask, keys, values, rows)
    return splits.merge(queries, outputs, log_sums)


def backward(by_query: Queries, keys: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gradients of the queries, keys and values. Two kernels avoid atomic sums, so results are deterministic."""
    queries = by_query.queries
    sequences, heads, count, width = queries.shape
    query_tile, key_tile = _tile(queries, 16, 64), _tile(keys, 16, 64)  # Scores pass through shared memory too.
    # The tile that a program holds. Hopper's fast products need 64 rows, and it has the shared memory for them.
    kilobytes = 32 if target.current().compute_capability == 9 else 16
    held_queries, held_keys = _tile(queries, kilobytes, 64), _tile(keys, kilobytes, 64)
    key_tiles = keys.shape[2] // held_keys

    def query_kernel(by_query: Any, keys: Any, values: Any, grads: Any) -> None:
        tile = _read(by_query)

        def add_tile(index: jax.Array, total: jax.Array) -> jax.Array:
            slots = pl.ds(index * key_tile, key_tile)
            return total + tiles.query_grads(tile, keys[slots, :], values[slots, :], index * key_tile)

        first, stop = _seen(tile.mask, key_tile)
        total = jax.lax.fori_loop(0 if first is None else first, stop, add_tile, jnp.zeros(grads.shape, jnp.float32))
        grads[...] = total.astype(grads.dtype)

    def key_kernel(by_query: Any, keys: Any, values: Any, bounds: Any, *grads: Any) -> None:
        place, (keys, values) = (pl.program_id(2), pl.program_id(0)), _read((keys, values))

        def add_tile(index: jax.Array, totals: Any) -> Any:
            tile = _read(by_query, pl.ds(index * query_tile, query_tile))
            return jax.tree.map(jnp.add, totals, tiles.key_value_grads(tile, keys, values, place[1] * held_keys))

        zeros = jnp.zeros(keys.shape, jnp.float32)
        totals = jax.lax.fori_loop(bounds[0][place], bounds[1][place], add_tile, (zeros, zeros))
        for ref, total in zip(grads, totals, strict=True):
            ref[...] = total.astype(ref.dtype)

    query_grads = _call(
        query_kernel,
        name="attention_query_grads",
        grid=(count // held_queries, heads, sequences),
        in_specs=[_blocks(by_query, held_queries), *_blocks((keys, values), None)],
        out_specs=_blocks(queries, held_queries),
        out_shape=jax.ShapeDtypeStruct(queries.shape, queries.dtype),
    )(by_query, keys, values)
    bounds = tiles.query_tiles_seeing(tiles.key_tiles_seen(by_query.mask, query_tile, held_keys), key_tiles)
    key_grads, value_grads = _call(
        key_kernel,
        warps=8 if held_keys * width > 64 * 128 else 4,
        name="attention_key_grads",
        grid=(key_tiles, heads, sequences),
        in_specs=[_blocks(by_query, None), *_blocks((keys, values), held_keys), _whole(bounds)],
        out_specs=_blocks((keys, values), held_keys),
        out_shape=(jax.ShapeDtypeStruct(keys.shape, keys.dtype),) * 2,
    )(by_query, keys, values, bounds)
    return query_grads, key_grads, value_grads
