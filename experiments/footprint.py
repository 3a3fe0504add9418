"""A run's memory on one device of the current mesh: arrays from their shapes, and working memory from the compiler.

The models' programs are compiled in float32. In bfloat16, XLA's CPU compiler would count a float32 copy of the weights,
which no accelerator makes. As `python -m`, it reads a `Request` as JSON and prints the result.
"""

import dataclasses
import functools
import json
import math
import sys
from typing import Any, NamedTuple

import jax
import numpy as np

from esopt import noise, strategy, update
from esopt.core import target
from esopt.distributed import mesh
from esopt.experiments import algorithms
from esopt.experiments.config import GROUP_OF, Config
from esopt.experiments.configs import pinning
from esopt.experiments.loading import load_config
from esopt.models import decoder, decoding, generation, lanes, sharding
from esopt.models.architecture import Architecture
from esopt.models.decoder import Weights
from esopt.models.errors import UserError
from esopt.models.pretrained import Pretrained
from esopt.population import NoisyPopulation
from esopt.rl import chunking, seeds
from esopt.rl.gradients.grpo import GRPO
from esopt.rl.gradients.ppo import PPO


class Request(NamedTuple):
    settings: dict[str, Any]
    processes: int  # That the simulated devices stand for.
    memory: float  # Bytes on a device.


class _Training(NamedTuple):
    """What an algorithm adds to inference. Sizes are bytes on one device."""

    state: Any  # Abstract, with shardings.
    weight_copies: float
    members: int  # That a replica plays,
    episodes: int  # and the episodes of each.
    held: dict[str, float]  # Beside the state.
    update: dict[str, float]


def bytes_on_device(tree: Any) -> int:
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _working(program: jax.stages.Lowered) -> int:
    analysis: Any = program.compile().memory_analysis()
    return analysis.temp_size_in_bytes


def _in_float32(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.update(dtype=np.float32) if leaf.dtype == "bfloat16" else leaf, tree)


def _ints(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, np.int32)


def _keys(count: int) -> jax.Array:
    return jax.random.split(jax.random.key(0, impl=seeds.GENERATOR), count)


def _trained(config: Config, params: decoder.Params) -> dict[str, float]:
    return noise.tensor_scales(params, dataclasses.replace(config.es, scale="absolute"))  # type: ignore[arg-type]


def _evolution(config: Config, params: decoder.Params) -> _Training:
    es, scales = config.es, _trained(config, params)
    updater = update.Updater(es, 0, scales, {})
    state = sharding.abstract_outputs(updater.init, params)
    # With the decay, an optimiser's changes wait on the device while the tensors move one by one.
    changes = bool(es.optimizer and es.decay_to_start) * bytes_on_device(_in_float32([params[n] for n in scales]))
    costs = {"directions": float(changes), "working": max(map(_working, updater.lower(state, _keys(1)[0])))}
    return _Training(
        state, strategy.weight_copies(es), es.population // mesh.replicas(), config.tasks_per_step, {}, costs
    )


def _policy_gradients(config: Config, model: Pretrained, params: decoder.Params) -> _Training:
    algorithm, own = algorithms.make(config, model), getattr(config, GROUP_OF[config.algorithm])
    assert isinstance(algorithm, GRPO | PPO)
    state = algorithm.learner.abstract_state(params)
    groups = math.ceil(config.tasks_per_step / own.minibatches)
    program, totals, reference = algorithm.learner.backward.lower(
        _in_float32(state.parts), groups, config.rollout.max_context
    )
    held = {
        "reference": float(bytes_on_device(jax.tree.map(lambda leaf: leaf.update(dtype=config.model.dtype), reference)))
    }
    costs = {"gradients": float(bytes_on_device(totals)), "working": _working(program)}
    episodes = math.ceil(config.tasks_per_step / mesh.replicas()) * own.group_size
    return _Training(state, algorithm.weight_copies, 1, episodes, held, costs)


def _rollouts(
    config: Config, architecture: Architecture, params: decoder.Params, shape: tuple[int, int], perturbed: bool
) -> dict[str, float]:
    """Of a batch of `shape` = (P, B) whose contexts are all at their longest."""
    context, weights, noise_bytes = config.rollout.max_context, Weights(_in_float32(params)), 0.0
    if perturbed and config.es.rank == 0:
        sizes = [bytes_on_device(params[name]) for name in _trained(config, params)]
        noise_bytes = max(sizes) if config.es.host_center else sum(sizes)  # The centre visits a tensor at a time.
    elif perturbed:
        scales = _trained(config, params)
        drawn = NoisyPopulation(params, scales, _keys(1)[0], 1.0, config.es).lower(shape[0]).out_info
        perturbation = dict(zip(scales, drawn, strict=True))
        weights = weights._replace(perturbation=perturbation)
        noise_bytes = (
            4 * sum(leaf.size for leaf in jax.tree.leaves(perturbation)) / sharding.shards(sharding.POPULATION)
        )

    def empty_states(rows: tuple[int, int], size: int = -1) -> Any:
        empty = functools.partial(decoder.empty_cache, architecture, rows, capacities[size], config.model.dtype)
        return sharding.abstract_outputs(empty).layers

    capacities, (shards, rows) = generation.capacities(context), generation.by_shard(shape)
    held = bytes_on_device(empty_states((shards, rows)))
    # While the cache grows to its full size, the one before it is still there.
    growing = bytes_on_device(empty_states((shards, rows), -2)) if len(capacities) > 1 else 0
    rows = max(rows, 2)  # For one row, the CPU compiler copies the weights.
    states, reading = _in_float32(empty_states((shards, rows))), (shards, lanes.sizes().bulk.lanes)
    pieces = decoding.Pieces(_ints(*reading, lanes.sizes().bulk.piece), _ints(*reading), _ints(*reading))
    sampling = dataclasses.replace(config.sampling, max_new_tokens=config.sampling.max_new_tokens or context)
    mask = _ints(shards, rows, architecture.vocab_size).update(dtype=bool)
    decode = decoding.decode.lower(
        architecture,
        sampling,
        rows,
        weights,
        _ints(1, architecture.vocab_size),
        _keys(shards * rows),
        1,
        generation.no_drafts((shards, rows), sampling.max_new_tokens or context),
        decoding.Seen(mask if sampling.repetition_penalty != 1 else None, mask if sampling.presence_penalty else None),
        states,
    )
    prefill = jax.jit(decoding.prefill, static_argnums=0).lower(architecture, weights, pieces, states)
    return {
        "noise": noise_bytes,
        "cache": held,
        "working": max(_working(prefill), _working(decode), growing),
    }


def measure(config: Config, memory: float) -> dict[str, Any]:
    model = Pretrained.find(config.model)
    architecture, dtype, by_es = model.architecture, config.model.dtype, config.algorithm == "es"
    params = model.abstract_params
    training = _evolution(config, params) if by_es else _policy_gradients(config, model, params)
    chunk_size = config.rollout.chunk_size or chunking.fitting_chunk_size(
        architecture, config.rollout.max_context, dtype, training.weight_copies, memory
    )
    shares_params = not by_es or config.es.rank > 0
    shapes = [
        chunking.batch_shape(training.members, training.episodes, chunk_size, shares_params),
        chunking.batch_shape(1, math.ceil(config.eval_tasks / mesh.replicas()), chunk_size, True),
    ]
    evaluation = dataclasses.replace(config, sampling=config.eval_sampling)
    held = {
        "weights": bytes_on_device(params),
        "optimizer": bytes_on_device(training.state._replace(params=None)),
        **training.held,
    }
    phases = {
        "rollouts": _rollouts(config, architecture, params, shapes[0], perturbed=by_es),
        "evaluation": _rollouts(evaluation, architecture, params, shapes[1], perturbed=False),
        "update": training.update,
    }
    return {
        "peak_gb": _gigabytes(sum(held.values()) + max(sum(phase.values()) for phase in phases.values())),
        "always_gb": {name: _gigabytes(size) for name, size in held.items()},
        **{f"{phase}_gb": {name: _gigabytes(size) for name, size in sizes.items()} for phase, sizes in phases.items()},
        "episodes_at_once": math.prod(shapes[0]) // sharding.shards(sharding.POPULATION),
        "context": config.rollout.max_context,
        "parameters": sum(tensor.size for tensor in params.values()),
    }


def _gigabytes(size: float) -> float:
    return float(f"{round(size / 1e9, 6):.4g}")


def main() -> None:
    request = Request(*json.load(sys.stdin))
    lanes.CPU = lanes.ACCELERATOR  # Which the simulated devices stand for.
    try:
        with target.compiling_for(target.Target("gpu")):
            config = pinning.with_dtype(load_config(Config(), request.settings))
        with mesh.use(config.mesh.model, processes=request.processes):
            print(json.dumps(measure(config, request.memory)))
    except UserError as error:
        print(json.dumps({"error": str(error)}))


if __name__ == "__main__":
    main()
