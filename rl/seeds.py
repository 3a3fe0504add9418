"""Which tasks and which randomness a step gets. Nothing here has state, so a resume cannot change it."""

import enum
import math
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from esopt.core import target
from esopt.distributed import sharding

GENERATOR = "threefry4x32"  # Exact under vmap and sharding, and the fastest such generator on a CPU.
FIRST_TRAINING_SEED = 1_000_000  # Evaluation uses the seeds below it.
FIRST_VALIDATION_SEED = 2**31 - 1_000_000  # Beyond the reach of training.

_FOLDS_AT_ONCE = 1024


@jax.jit
def fold_each(keys: jax.Array, numbers: jax.Array) -> jax.Array:
    """`jax.random.fold_in` for [N] of both. XLA's CPU code for the vectorised form is 80 times slower than a loop."""
    if target.current().is_cpu:
        return jax.lax.map(lambda pair: jax.random.fold_in(*pair), (keys, numbers))
    return jax.vmap(jax.random.fold_in)(keys, numbers)


def fold_paths(key: jax.Array, paths: jax.Array) -> jax.Array:
    """[...] keys: `key`, with the K numbers of each of the `paths` [..., K] folded in. For use inside `jit`."""
    steps = paths.reshape(-1, paths.shape[-1]).T
    start = jnp.broadcast_to(key, steps.shape[1:])
    keys, _ = jax.lax.scan(lambda keys, numbers: (fold_each(keys, numbers), None), start, steps)
    return keys.reshape(paths.shape[:-1])


def fold(keys: jax.Array, *numbers: ArrayLike) -> jax.Array:
    """`jax.random.fold_in` of each of the `numbers` in turn, all broadcast with the `keys`.

    It works in blocks of one size, since each new shape would take a second to compile, and far longer if fused.
    """
    words: Any = np.asarray(jax.random.key_data(keys))
    generator = jax.random.key_impl(keys)
    for number in numbers:
        shape = np.broadcast_shapes(words.shape[:-1], np.shape(number))
        flat: Any = np.broadcast_to(words, (*shape, words.shape[-1])).reshape(-1, words.shape[-1])
        data = np.broadcast_to(np.asarray(number, np.uint32), shape).ravel()
        blocks = np.resize(np.arange(len(data)), (math.ceil(len(data) / _FOLDS_AT_ONCE), _FOLDS_AT_ONCE))
        folded = [fold_each(jax.random.wrap_key_data(flat[block], impl=generator), data[block]) for block in blocks]
        words = np.concatenate([jax.random.key_data(block) for block in folded])[: len(data)].reshape(*shape, -1)
    return jax.random.wrap_key_data(words, impl=generator)


class Stream(enum.IntEnum):
    """The independent uses of a run's seed. Seed logs rely on these numbers."""

    NOISE = 0
    ROUNDING = 1
    TRAINING_SAMPLES = 2
    EVALUATION_SAMPLES = 3
    PROBE_SAMPLES = 4
    CALIBRATION = 5
    WRITING = 6
    ALGORITHM = 7


def stream_key(run_seed: int, stream: Stream, step: int) -> jax.Array:
    return _key_at(np.asarray(run_seed, np.int64), np.array([stream, step], np.uint32))


@jax.jit
def _key_at(seed: jax.Array, path: jax.Array) -> jax.Array:
    return fold_paths(jax.random.key(seed, impl=GENERATOR), path)


def abstract_keys(*shape: int) -> Any:
    dtype = jax.eval_shape(lambda: jax.random.key(0, impl=GENERATOR)).dtype
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding.placement())


def training_tasks(run_seed: int, step: int, count: int, draw: int = 0) -> range:
    """Task seeds of the zero-based `step`. They are consecutive, so `seed % n` cycles through a list of n tasks.

    A step that needs more tasks asks for further `draw`s, each of which starts from another seed.
    """
    label = f"{run_seed} {draw}" if draw else str(run_seed)
    first = FIRST_TRAINING_SEED + zlib.crc32(label.encode()) % 2**30 + step * count
    return range(first, first + count)


def evaluation_tasks(
    count: int, available: int | None, split: str = "eval", is_shuffled: bool = False
) -> Sequence[int]:
    """The same for every step and run seed. If more tasks are `available`, it samples, since files may be sorted."""
    first = {"eval": 0, "train": FIRST_TRAINING_SEED, "validation": FIRST_VALIDATION_SEED}[split]
    if available is None or count >= available or is_shuffled:
        return range(first, first + min(count, available or count))
    # RandomState gives the same numbers in every NumPy version. A larger sample contains a smaller one.
    return sorted((first + np.random.RandomState(0).permutation(min(available, FIRST_TRAINING_SEED))[:count]).tolist())
