"""Which tasks and which randomness a step gets. Nothing here has state, so a resume cannot change it."""

import enum
import zlib

import jax
import numpy as np

GENERATOR = "threefry4x32"  # Exact under vmap and sharding, and the fastest such generator on a CPU.
FIRST_TRAINING_SEED = 1_000_000  # Evaluation uses the seeds below it.

# Programs of their own: fused with one another or with a draw, they take XLA many seconds to compile.
fold = jax.jit(jax.random.fold_in)
fold_each = jax.jit(jax.vmap(jax.random.fold_in, (None, 0)))


class Stream(enum.IntEnum):
    """The independent uses of a run's seed. Seed logs rely on these numbers."""

    NOISE = 0
    ROUNDING = 1
    TRAINING_SAMPLES = 2
    EVALUATION_SAMPLES = 3


def stream_key(run_seed: int, stream: Stream, step: int) -> jax.Array:
    return fold(fold(jax.random.key(run_seed, impl=GENERATOR), np.uint32(stream)), np.uint32(step))


def sampling_keys(key: jax.Array, turn: int, tasks: np.ndarray) -> jax.Array:
    """[B] keys from a step's `key`, addressed by the task seeds [B] and not by their place in the batch."""
    return fold_each(fold(key, np.uint32(turn)), tasks)


def training_tasks(run_seed: int, step: int, count: int) -> range:
    """Task seeds of the zero-based `step`. They are consecutive, so `seed % n` walks a list of n cyclically."""
    first = FIRST_TRAINING_SEED + zlib.crc32(str(run_seed).encode()) % 2**30 + step * count
    return range(first, first + count)


def evaluation_tasks(count: int, available: int | None) -> range:
    """The same for every step and every run seed."""
    return range(min(count, available or count))
