"""Our sides of the benchmark, through the engine and the algorithm that training uses."""

import functools
import itertools
import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from esopt.config import ESConfig
from esopt.experiments.bench import workload
from esopt.models import stopping
from esopt.models.config import ModelConfig, SamplingConfig
from esopt.models.generation import Sampler
from esopt.models.pretrained import Pretrained
from esopt.rl import trajectory
from esopt.rl.algorithm import Clock
from esopt.rl.config import EnvConfig
from esopt.rl.engine import Unperturbed
from esopt.rl.envs.pool import EnvPool
from esopt.rl.text_engine import TextEngine
from esopt.strategy import EvolutionStrategy


class _IdCodec:
    """Text is a JSON list of ids. A chat template would give the prompts a common prefix."""

    def opening(self, observation: str, system_prompt: str | None, reply_prefix: str) -> list[int]:
        return json.loads(observation)

    def continuation(
        self, last_token: int, observation: str, system_prompt: str | None, reply_prefix: str
    ) -> list[int]:
        return json.loads(observation)

    def reply_text(self, context: list[int], reply: list[int]) -> str:
        return json.dumps(reply)


class _OneTurn:
    def __init__(self, prompts: list[list[int]]) -> None:
        self._prompts = prompts

    def reset(self, *, seed: int) -> tuple[str, dict[str, Any]]:
        return json.dumps(self._prompts[seed]), {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        return "", workload.reward(json.loads(reply)), True, False, {}


def prepare(work: workload.Workload, rank: int | None) -> Callable[[], int]:
    """A function that runs one generation and returns the tokens written. With no `rank`, plain inference."""
    model = Pretrained.find(ModelConfig(name=work.model))
    vocab_size = model.architecture.vocab_size
    never_stop = jnp.asarray(stopping.stop_table(vocab_size, ()))
    sampling = SamplingConfig(max_new_tokens=work.new_tokens)
    sampler = Sampler(model.architecture, sampling, never_stop, work.prompt_tokens + work.new_tokens)
    pool = EnvPool(functools.partial(_OneTurn, work.prompts(vocab_size).tolist()), EnvConfig())
    engine = TextEngine(sampler, _IdCodec(), pool, chunk_size=work.members * work.tasks)
    play = functools.partial(engine.run, seeds=range(work.tasks), key=jax.random.key(0))

    def tokens(episodes: list[trajectory.Trajectory]) -> int:
        return int(trajectory.summarise(episodes)["generated_tokens"])

    if rank is None:
        population = Unperturbed(model.weights.load(), work.members)
        return lambda: tokens(list(itertools.chain(*play(population))))

    strategy = EvolutionStrategy(model, ESConfig(population=work.members, rank=rank, schedule="constant"), 0)
    state, generations = strategy.init(model.weights.load()), itertools.count()

    def generation() -> int:
        nonlocal state
        state, report = strategy.step(state, Clock(next(generations), 1), play)
        jax.block_until_ready(state)
        return tokens(report.episodes)

    return generation
