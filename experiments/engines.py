"""Builds the rollout engine that a config describes, and evaluates with it."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp

from esopt.experiments.config import Config
from esopt.models.decoder import Params
from esopt.models.generation import Sampler
from esopt.models.pretrained import Pretrained
from esopt.rl import chunking, seeds, trajectory
from esopt.rl.engine import TextEngine, Unperturbed
from esopt.rl.envs import registry
from esopt.rl.envs.pool import EnvPool
from esopt.rl.trajectory import Trajectory


@contextlib.contextmanager
def open_pool(config: Config, split: registry.Split) -> Iterator[EnvPool]:
    with contextlib.closing(EnvPool(registry.factory(config.env, split), config.env)) as pool:
        yield pool


def build_engine(
    config: Config, split: registry.Split, pool: EnvPool, model: Pretrained, weight_copies: int
) -> TextEngine:
    sampling = config.sampling if split == "train" else config.eval_sampling
    max_context = min(config.rollout.max_context, model.architecture.max_positions)
    longest_reply = sampling.max_new_tokens or config.sampling.max_new_tokens or pool.rules.max_new_tokens
    sampling = dataclasses.replace(
        sampling,
        max_new_tokens=min(longest_reply, max_context),
        stop_tokens=sampling.stop_tokens or config.sampling.stop_tokens,
    )
    architecture = model.architecture
    stops = model.chat.stop_table(architecture.vocab_size, sampling.stop_tokens, pool.rules.stop_strings)
    sampler = Sampler(architecture, sampling, jnp.asarray(stops), max_context)
    chunk_size = config.rollout.chunk_size or chunking.fitting_chunk_size(sampler, model.config.dtype, weight_copies)
    return TextEngine(sampler, model.chat, pool, chunk_size)


def run_evaluation(config: Config, engine: TextEngine, params: Params) -> tuple[dict[str, float], list[Trajectory]]:
    """The `eval/` metrics and their episodes. Every evaluation of a run has the same tasks and randomness."""
    tasks = seeds.evaluation_tasks(config.eval_tasks, engine.pool.rules.num_tasks)
    key = seeds.stream_key(config.seed, seeds.Stream.EVALUATION_SAMPLES, 0)
    (episodes,) = engine.run(Unperturbed(params), tasks, key)
    return {f"eval/{name}": value for name, value in trajectory.summarise(episodes).items()}, episodes
