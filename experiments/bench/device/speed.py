"""What is timed, on one device. Each figure is a median after a warm-up, and leaves out compiling."""

import functools
import itertools
import statistics
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import esopt
from esopt.core import machine
from esopt.core.timing import stopwatch
from esopt.experiments.bench import costs, jax_sides, workload
from esopt.experiments.bench.device import model_checks, random_model
from esopt.experiments.bench.device.parts import Results, rounded
from esopt.experiments.bench.device.sizes import Description, Device, Work
from esopt.experiments.build import factory
from esopt.experiments.configs.schema import Config
from esopt.experiments.memory_plan import footprint
from esopt.experiments.run import memory
from esopt.models import dtypes, layers
from esopt.models.architecture import Architecture
from esopt.models.config import AUTO, SamplingConfig
from esopt.models.decoder import Weights
from esopt.models.sampler.scheduler import Batch, Row, Sampler
from esopt.rl.algorithm import RolloutFn
from esopt.rl.config import EnvConfig
from esopt.rl.envs.pool import EnvPool
from esopt.rl.rollout.engine import Unperturbed
from esopt.rl.trajectory import Groups

_CALLS = 16  # Calls of a short program in one timing, so that the latency of a call counts for little.


def describe() -> Results:
    device = jax.local_devices()[0]
    described = Device(
        device.platform, device.device_kind, jax.device_count(), machine.device_memory(), dtypes.resolve(AUTO)
    )
    yield described._asdict()


def hardware(work: Work, repeats: int) -> Results:
    """What the device sustains on a plain sum and on a large matmul."""
    numbers, total = random_model.normal(0, 0.0, 1.0, (work.read_bytes // 4096, 1024), "float32"), jax.jit(jnp.sum)
    seconds = _median_seconds(lambda: [total(numbers) for _ in range(_CALLS)], repeats)
    yield {"gb_per_second": rounded(_CALLS * work.read_bytes / seconds / 1e9)}

    # Random, since a device draws less power on constants, and then runs faster.
    width = work.matmul_width
    square = random_model.normal(0, 0.0, width**-0.5, (width, width), work.dtype)
    product = jax.jit(lambda left, right: layers.matmul(left, right.T).astype(left.dtype))
    seconds = _median_seconds(lambda: functools.reduce(product, [square] * (1 + _CALLS)), repeats)
    yield {"tflops": rounded(_CALLS * 2 * width**3 / seconds / 1e12)}


def inference(description: Description, work: Work, repeats: int) -> Results:
    """Decoding, prefill, and the episodes of an ES generation without noise. They share their programs."""
    architecture = random_model.architecture(description)
    params, shape = random_model.params(architecture, work.dtype), (work.members, work.tasks)
    keys = jax.random.split(jax.random.key(0), shape)
    by_task = workload.prompts(architecture.vocab_size, work.tasks, work.prompt_tokens)
    prompts = {(member, task): by_task[task] for member, task in np.ndindex(shape)}

    def answer(sampler: Sampler) -> tuple[Batch, dict[Row, list[int]]]:
        batch = Batch(sampler, Weights(params), shape)
        return batch, {row: prompts[row] + reply.tokens for row, reply in batch.reply(prompts, keys).items()}

    def second_reply() -> float:
        """The cache holds its context already, so this times decoding with no prefill."""
        batch, contexts = answer(_sampler(architecture, work))
        seconds, replies = _timed(lambda: batch.reply(contexts, keys))
        _check_written([len(reply.tokens) for reply in replies.values()], work)
        return seconds

    step = statistics.median([second_reply() for _ in range(1 + repeats)][1:]) / work.new_tokens
    size = costs.decoding_bytes(architecture, work.dtype, work.rows, work.prompt_tokens + 1.5 * work.new_tokens)
    yield {
        "decoding_tokens_per_second": rounded(work.rows / step),
        "decoding_gb_per_second": rounded(size / step / 1e9),
    }

    stops_at_once = _sampler(architecture, work, range(architecture.vocab_size))
    seconds = _median_seconds(lambda: answer(stops_at_once)[1], repeats)  # With one step of decoding.
    tokens = work.prompt_tokens - 1
    yield {
        "prefill_tokens_per_second": rounded(work.rows * tokens / seconds),
        "prefill_tflops": rounded(work.rows * costs.prefill_flops(architecture, tokens) / seconds / 1e12),
    }

    rollout_fn, population = _rollout_fn(architecture, work), Unperturbed(params, work.members)
    yield {"generation_seconds": rounded(_median_seconds(lambda: rollout_fn(population), repeats))}


def es(description: Description, work: Work, repeats: int) -> Results:
    """A generation of rank-1 ES, with its noise and its update."""
    architecture = random_model.architecture(description)
    config, params = _es_config(work), _StandInWeights(random_model.params(architecture, work.dtype))
    model: Any = types.SimpleNamespace(weights=params, address="random", revision=None, config=config.model)
    algorithm, rollout_fn = factory.set_up(config, model), _rollout_fn(architecture, work)
    seconds = _median_seconds(jax_sides.make_step(algorithm, algorithm.init(dict(params)), rollout_fn), repeats)
    yield {"generation_seconds": rounded(seconds), "peak_gb": rounded(memory.peak_bytes() / 1e9)}


def plan(description: Description, work: Work, device: Device) -> Results:
    """What a plan with this device's compiler expects of the run that `es` measures."""
    with tempfile.TemporaryDirectory() as folder:
        config = _es_config(work, {"model.name": str(random_model.write_config(description, Path(folder)))})
        yield {"peak_gb": footprint.measure(config, device.memory)["peak_gb"]}


def backward(description: Description, work: Work, repeats: int) -> Results:
    """The gradient of one episode, in which all but a short prompt are targets."""
    architecture, prompt = random_model.architecture(description), work.backward_tokens // 16
    params, tokens = random_model.params(architecture, work.dtype), prompt + work.backward_tokens
    ids = np.random.default_rng(0).integers(architecture.vocab_size, size=(1, 1, tokens + 1), dtype=np.int32)
    sequences = model_checks.as_sequences(ids, prompt)
    seconds = _median_seconds(lambda: model_checks.backward(architecture, params, sequences), repeats)
    flops = costs.gradient_flops(architecture, tokens, targets=work.backward_tokens)
    yield {"tokens_per_second": rounded(tokens / seconds), "tflops": rounded(flops / seconds / 1e12)}


class _StandInWeights(dict[str, jax.Array]):
    """Stands in for weights on disk. With es.scale=absolute, ES reads only their names."""

    fingerprint = "random"


def _es_config(work: Work, more: dict[str, Any] | None = None) -> Config:
    settings = {
        "model.dtype": work.dtype,
        "tasks_per_step": work.tasks,
        "eval_tasks": 1,
        "sampling.max_new_tokens": work.new_tokens,
        "rollout.max_context": work.context,
        "rollout.chunk_size": work.rows,
        "es.population": work.members,
        "es.scale": "absolute",
        "es.schedule": "constant",
        "es.sigma_start": 0.05,  # Enough to change the replies, or there would be no update to time.
        "es.step_size": 1e-3,
    }
    return esopt.load_config(Config(), settings | (more or {}))


def _sampler(architecture: Architecture, work: Work, stops: range = range(0)) -> Sampler:
    return jax_sides.make_sampler(architecture, SamplingConfig(max_new_tokens=work.new_tokens), stops, work.context)


def _rollout_fn(architecture: Architecture, work: Work) -> RolloutFn:
    prompts = workload.prompts(architecture.vocab_size, work.tasks, work.prompt_tokens)
    pool = EnvPool(functools.partial(workload.OneTurn, prompts), EnvConfig(max_turns=1))
    play = jax_sides.make_rollout_fn(_sampler(architecture, work), pool, range(work.tasks), work.rows)

    def checked(*arguments: Any, **keywords: Any) -> Groups:
        groups = play(*arguments, **keywords)
        _check_written([episode.action_mask.sum() for episode in itertools.chain(*groups)], work)
        return groups

    return checked


def _check_written(lengths: list[int], work: Work) -> None:
    if lengths != [work.new_tokens] * work.rows:
        raise RuntimeError(f"The sampler wrote {sum(lengths)} tokens, not {work.rows * work.new_tokens}.")


def _timed(job: Callable[[], Any]) -> tuple[float, Any]:
    with stopwatch() as read:
        result = jax.block_until_ready(job())
        return read()["time/work_seconds"], result


def _median_seconds(job: Callable[[], Any], repeats: int) -> float:
    return statistics.median([_timed(job)[0] for _ in range(1 + repeats)][1:])
