"""Our sides on a language model, through the engine and the algorithms that training uses."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from esopt.experiments.bench import costs, workload
from esopt.experiments.bench.harness import Counts, Job, Learner
from esopt.experiments.bench.workload import Workload
from esopt.experiments.build import engines, factory
from esopt.experiments.configs.load import load_config
from esopt.experiments.configs.schema import Config
from esopt.models import layers
from esopt.models.architecture import Architecture
from esopt.models.config import ModelConfig, SamplingConfig
from esopt.models.model import Model
from esopt.models.sampler import buckets, stopping
from esopt.models.sampler.scheduler import Sampler
from esopt.rl import trajectory
from esopt.rl.algorithm import Algorithm, RolloutFn, StepInfo
from esopt.rl.config import EnvConfig
from esopt.rl.envs.pool import EnvPool
from esopt.rl.envs.registry import Split
from esopt.rl.rollout.engine import Engine, Tasks, Unperturbed
from esopt.rl.rollout.text_engine import TextEngine
from esopt.rl.sft.encoding import Example
from esopt.rl.trajectory import Groups, Trajectory

_SQUARE = 2048
_STOP_ONE_IN = 12
_open = contextlib.ExitStack()  # Environments, until the side's process ends.


def make_sampler(architecture: Architecture, sampling: SamplingConfig, stops: Collection[int], context: int) -> Sampler:
    return Sampler(architecture, sampling, jnp.asarray(stopping.stop_table(architecture.vocab_size, stops)), context)


def make_rollout_fn(sampler: Sampler, pool: EnvPool, tasks: Tasks, chunk_size: int) -> RolloutFn:
    """Plays the same `tasks` at every step, in one of the environments of `workload`."""
    engine = TextEngine(sampler, workload.IdCodec(), pool, chunk_size)

    def rollout_fn(policy: Any, group_size: int = 1, draw: int = 0, **_unused: Any) -> Groups:
        return engines.play(engine, policy, tasks, jax.random.key(draw), group_size)

    return rollout_fn


def make_step(algorithm: Algorithm, state: Any, rollout_fn: RolloutFn) -> Callable[[], list[Trajectory]]:
    """A function that takes the next training step, waits for the device, and returns the step's episodes."""
    steps = itertools.count()

    def step() -> list[Trajectory]:
        nonlocal state
        state, report = jax.block_until_ready(algorithm.step(state, StepInfo(next(steps), 1), rollout_fn))
        if state.tied:
            raise RuntimeError("The rewards were tied, so the step made no update to time.")
        return [*report.episodes, *report.probes]

    return step


def _model(work: Workload) -> Model:
    return Model.find(ModelConfig(name=work.model, dtype=work.dtype))


def _one_turn(work: Workload, model: Model, temperature: float) -> RolloutFn:
    sampling = SamplingConfig(temperature=temperature, max_new_tokens=work.new_tokens)
    sampler = make_sampler(model.architecture, sampling, (), work.prompt_tokens + work.new_tokens)
    count = work.tasks * (work.members // 2 if work.own_tasks else 1)
    prompts = workload.prompts(model.architecture.vocab_size, count, work.prompt_tokens)
    tasks = np.arange(count).reshape(-1, work.tasks).repeat(2, axis=0).tolist() if work.own_tasks else range(count)
    pool = EnvPool(functools.partial(workload.OneTurn, prompts), EnvConfig())
    return make_rollout_fn(sampler, pool, tasks, work.chunk_size)


def _counts(episodes: list[Trajectory]) -> Counts:
    return {"generated_tokens": trajectory.summarise(episodes)["generated_tokens"]}


def _algorithm(work: Workload, model: Model, settings: dict[str, Any]) -> Algorithm:
    sizes = {"es.population": work.members, "grpo.group_size": work.members, "tasks_per_step": work.tasks}
    return factory.set_up(load_config(Config(), sizes | {"es.schedule": "constant"} | settings), model)


def inference(work: Workload) -> Job:
    model = _model(work)
    rollout_fn, population = _one_turn(work, model, 0.0), Unperturbed(model.weights.load(), work.members)
    return lambda: _counts(list(itertools.chain(*rollout_fn(population))))


def training(work: Workload, settings: dict[str, Any]) -> Job:
    """A step under these config `settings`."""
    model = _model(work)
    rollout_fn = _one_turn(work, model, settings.get("sampling.temperature", 0.0))
    algorithm = _algorithm(work, model, settings)
    step = make_step(algorithm, algorithm.init(model.weights.load()), rollout_fn)
    return lambda: _counts(step())


def supervised(work: Workload, settings: dict[str, Any]) -> Job:
    model = _model(work)
    algorithm: Any = factory.set_up(load_config(Config(), {"algorithm": "sft"} | settings), model)
    state = algorithm.init(model.weights.load())
    examples = [
        Example(np.array(prompt + reply, np.int32), np.repeat([False, True], [len(prompt), len(reply)]))
        for prompt, reply in workload.demonstrations(model.architecture.vocab_size, work)
    ]

    def job() -> Counts:
        nonlocal state
        state, metrics = algorithm.fit(state, StepInfo(0, 1), examples)
        return {"loss": metrics["sft/loss"]}

    return job


def matmul_floor(work: Workload) -> Job:
    """As many multiply-adds as the weights' matmuls need for the `work`, in one chain of large square matmuls."""
    architecture = _model(work).architecture
    prefilled = work.members * work.tasks * (work.prompt_tokens - 1)
    per_generated = costs.block_weights(architecture) + architecture.vocab_size * architecture.width
    products = prefilled * costs.prefill_weights(architecture) + work.generated_tokens * per_generated
    size = min(_SQUARE, architecture.width * 4)
    length = max(products // size**3, 1)
    shape = (round(products / length / size**2), size)
    square = jnp.full((size, size), 1 / size, work.dtype)

    @jax.jit
    def chain(x: jax.Array, square: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, length, lambda _, x: layers.matmul(x, square).astype(x.dtype), x)

    def job() -> Counts:
        chain(jnp.ones(shape, work.dtype), square).block_until_ready()
        return {"gigaflop": round(2 * length * math.prod(shape) * size / 1e9, 3)}

    return job


def learner(config: Config) -> Learner:
    model = Model.find(config.model)
    algorithm = factory.set_up(config, model)

    def engine(split: Split) -> Engine:
        env = _open.enter_context(engines.open_env(config, split))
        return engines.build_engine(config, split, env, model, algorithm.weight_copies)

    train, evaluate, state = engine("train"), engine("eval"), algorithm.init(model.weights.load())

    def step(index: int) -> int:
        nonlocal state
        info = StepInfo(index, max(config.steps, index + 1))
        state, report = jax.block_until_ready(algorithm.step(state, info, engines.rollout_fn_at(config, train, index)))
        return len(report.episodes) + len(report.probes)

    def scores() -> dict[str, float]:
        metrics, _ = engines.run_evaluation(config, evaluate, state.params)
        return {name.removeprefix("eval/"): value for name, value in metrics.items()}

    return Learner(step, scores)


def dialogues(work: Workload, turns: int) -> Job:
    """A generation of low-rank ES. Replies are sampled, and a fixed share of the vocabulary ends them."""
    model = _model(work)
    vocab_size = model.architecture.vocab_size
    sampling = SamplingConfig(temperature=1.0, max_new_tokens=work.new_tokens)
    context = turns * (workload.OBSERVATION_TOKENS[1] + work.new_tokens) + 1
    sampler = make_sampler(model.architecture, sampling, range(0, vocab_size, _STOP_ONE_IN), context)
    pool = EnvPool(functools.partial(workload.Dialogue, vocab_size, turns), EnvConfig())
    rollout_fn = make_rollout_fn(sampler, pool, range(work.tasks), work.chunk_size)
    algorithm = _algorithm(work, model, {})
    step, slots = make_step(algorithm, algorithm.init(model.weights.load()), rollout_fn), []
    jax.monitoring.register_scalar_listener(lambda event, value, **_: slots.append(value * (event == buckets.SLOTS)))

    def job() -> Counts:
        slots.clear()
        episodes = step()
        useful = sum(len(episode.tokens) - 1 for episode in episodes)  # The model never sees the last token.
        replies = np.concatenate([np.bincount(episode.turns[episode.action_mask]) for episode in episodes])
        return {
            "useful_tokens": useful,
            "useful_share": round(useful / sum(slots), 4),
            "useful_share_if_padded": round(useful / _padded_slots(episodes), 4),
            "mean_context": round(float(np.concatenate([episode.positions for episode in episodes]).mean()), 1),
            "mean_turns": len(replies) / len(episodes),
            "most_turns": max(len(episode.rewards) for episode in episodes),
            "mean_reply": round(float(replies.mean()), 2),
            "reply_std": round(float(replies.std()), 2),
        }

    return job


def _padded_slots(episodes: list[Trajectory]) -> int:
    """The token slots that would be computed if every turn were padded to its longest observation and reply."""
    parts = 2 * max(len(episode.rewards) for episode in episodes)
    lengths = [np.bincount(2 * episode.turns + episode.action_mask, minlength=parts) for episode in episodes]
    return len(episodes) * (int(np.max(lengths, axis=0).sum()) - 1)
