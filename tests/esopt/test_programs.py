"""A chunk's noise and the update are one program each, and give what a loop over the tensors gives."""

import contextlib
import functools
import hashlib
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from esopt import seed_log
from esopt.algorithm import EvolutionStrategy
from esopt.config import ESConfig
from esopt.core import target
from esopt.core.errors import Diverged
from esopt.population import NoisyPopulation
from esopt.rl import trajectory
from esopt.rl.algorithm import RunContext, StepInfo
from esopt.rl.seeds import Stream, stream_key
from esopt.update import Updater
from tests.support import tiny

SEED, GENERATION = 7, 3
LAYER = {"up": (12, 8), "down": (8, 12), "norm": (8,), "conv": (6, 1, 4)}


def start(layers, dtype):
    """The embedding holds two of the other matrices, so those make several stacks."""
    shapes = {"embedding": (25, 8)} | {f"{n}.{name}": shape for n in range(layers) for name, shape in LAYER.items()}
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=shape).astype(jnp.dtype(dtype)) for name, shape in shapes.items()}


def scales(tensors):
    return {name: 1 + place / 8 for place, name in enumerate(tensors)}


def slow_key(stream, name, *pair):
    """As docs/formats.md has it."""
    words = np.frombuffer(hashlib.blake2b(name.encode(), digest_size=8).digest(), "<u4")
    path = (int(stream), GENERATION, *words, *pair)
    return functools.reduce(jax.random.fold_in, path, jax.random.key(SEED, impl="threefry4x32"))


def slow_noise(name, shape, pair, rank):
    key = slow_key(Stream.NOISE, name, pair)
    if not rank or len(shape) != 2:
        return np.asarray(jax.random.normal(key, shape), np.float64)
    factors = np.asarray(jax.random.normal(key, (rank, sum(shape))), np.float64)
    return factors[:, : shape[0]].T @ factors[:, shape[0] :] / np.sqrt(rank)


def updated(tensors, config, weights, all_scales):
    updater = Updater(config, SEED, {name: all_scales[name] for name in tensors}, tensors)
    return jax.device_get(updater.apply(updater.init(jax.tree.map(jnp.array, tensors)), GENERATION, weights).params)


@pytest.mark.parametrize("rank", [0, 2])
def test_members_see_the_noise_at_each_tensors_address(rank):
    tensors, key = start(3, "float32"), stream_key(SEED, Stream.NOISE, GENERATION)
    population = NoisyPopulation(jax.tree.map(jnp.array, tensors), scales(tensors), key, 0.5, ESConfig(rank=rank))
    for member in (2, 3, 5):
        seen = tiny.member_params(population.weights(np.array([member])), 0)
        for name, scale in scales(tensors).items():
            noise = (-1) ** member * 0.5 * scale * slow_noise(name, tensors[name].shape, member // 2, rank)
            np.testing.assert_allclose(seen[name], tensors[name] + noise, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "rank", "population"), [("float32", 1, 4), ("bfloat16", 1, 4), ("bfloat16", 0, 4), ("bfloat16", 4, 12)]
)
def test_the_update_equals_a_loop_over_tensors_and_any_subset_gets_the_same_bytes(dtype, rank, population):
    tensors, weights = start(3, dtype), np.sin(np.arange(population))
    config = ESConfig(population=population, rank=rank, step_size=0.1)
    moved, differing = updated(tensors, config, weights, scales(tensors)), []
    for name, scale in scales(tensors).items():
        shape = tensors[name].shape
        terms = (
            (-1) ** member * weight * slow_noise(name, shape, member // 2, rank)
            for member, weight in enumerate(weights)
        )
        slow = (tensors[name].astype(np.float64) + 0.1 * scale * sum(terms) / population).astype(np.float32)
        if dtype == "float32":
            np.testing.assert_allclose(moved[name], slow, atol=1e-6)
            continue
        bits = slow.view(np.uint32) + np.asarray(jax.random.bits(slow_key(Stream.ROUNDING, name), shape, np.uint16))
        differing.extend((moved[name].view(np.uint16) != bits >> 16).ravel())
    assert sum(differing) <= 1  # float32's own rounding can tip a weight. Other random bits would tip a third.
    subset = {name: tensors[name] for name in ("2.up", "0.down", "2.down", "1.norm")}
    tiny.assert_identical(updated(subset, config, weights, scales(tensors)), {name: moved[name] for name in subset})


@pytest.mark.parametrize("rank", [0, 1])
def test_the_padding_of_an_accelerator_changes_no_update(rank):
    tensors, config = start(2, "bfloat16"), ESConfig(population=4, rank=rank, step_size=0.1)
    plain = updated(tensors, config, np.arange(4) ** 2, scales(tensors))
    with target.compiling_for(target.Target("gpu", 9)):
        tiny.assert_identical(updated(tensors, config, np.arange(4) ** 2, scales(tensors)), plain)


def test_the_tensor_that_diverged_is_named():
    tensors = start(3, "float32")
    with pytest.raises(Diverged, match=r"made 1\.down NaN"):
        updated(tensors, ESConfig(population=4, step_size=0.1), np.arange(4), scales(tensors) | {"1.down": np.inf})


@contextlib.contextmanager
def executions(folder):
    """Gets an entry for each program that the runtime executes, as its profiler saw them."""
    seen, options = [], jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(folder, profiler_options=options):
        yield seen
    profile = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
    events = (event for plane in profile.planes for line in plane.lines for event in line.events)
    seen.extend(event.name for event in events if event.name.endswith("Executable::ExecutePrepare"))


def test_executions_are_counted(tmp_path):
    x = jnp.ones(3)
    with executions(tmp_path) as seen:
        for _ in range(12):
            x = jnp.sin(x).block_until_ready()
    assert len(seen) == 12


@pytest.mark.parametrize(
    ("rank", "dtype", "optimizer"),
    [(1, "bfloat16", None), (1, "float32", "adam"), (0, "float32", None), (0, "bfloat16", "adam")],
)
def test_a_generation_takes_under_10_dispatches_at_any_depth(tmp_path, monkeypatch, rank, dtype, optimizer):
    config, counts = ESConfig(population=16 if rank else 2, rank=rank, optimizer=optimizer), []
    chunks = [np.arange(16)] if rank else [np.array([0]), np.array([1])]
    monkeypatch.setattr(seed_log, "header", lambda *_: None)

    def rollout_fn(population, tasks):
        for members in chunks:
            population.weights(members)
        return [[trajectory.single_turn(0, "", "", member / 2, None)] for member in range(population.size)]

    for layers in (1, 4):
        tensors = start(layers, dtype)
        strategy = EvolutionStrategy(noise=config, optimizer=optimizer)
        strategy.setup(RunContext(types.SimpleNamespace(weights=tensors), SEED))
        state = strategy.init(jax.tree.map(jnp.array, tensors))
        state, _ = strategy.step(state, StepInfo(0, 2), rollout_fn)
        with executions(tmp_path / str(layers)) as seen:
            state, _ = jax.block_until_ready(strategy.step(state, StepInfo(1, 2), rollout_fn))
        assert state.tied == 0
        counts.append(len(seen))
    assert 2 <= counts[0] == counts[1] < 10
