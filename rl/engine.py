"""The text engine: plays every member of a population on every task, in batches on the device.

Axes: P members and B tasks of one batch.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import jax
import numpy as np
from absl import logging

from esopt.models import generation
from esopt.models.decoder import Params, Weights
from esopt.models.errors import UserError
from esopt.models.generation import Row, Sampler
from esopt.rl import chunking
from esopt.rl.envs.pool import EnvPool, Failure
from esopt.rl.episode import Codec, Episode
from esopt.rl.seeds import sampling_keys
from esopt.rl.trajectory import Trajectory


class Population(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def shares_params(self) -> bool:
        """False if each member needs its own copy of the parameters, and so its own batch."""

    def weights(self, members: np.ndarray) -> Weights:
        """For the `members` [P]. Valid until the next call."""


@dataclasses.dataclass(frozen=True)
class Unperturbed:
    params: Params
    size: int = 1
    shares_params: bool = True

    def weights(self, members: np.ndarray) -> Weights:
        return Weights(self.params)


@dataclasses.dataclass(frozen=True)
class TextEngine:
    sampler: Sampler
    codec: Codec
    pool: EnvPool
    chunk_size: int  # Most episodes on the device at once.
    may_continue: Callable[[], None] = lambda: None  # Raises to abandon a run; asked once environments answer.

    def run(self, population: Population, seeds: Sequence[int], key: jax.Array) -> list[list[Trajectory]]:
        """Trajectories by member, then by task. All members get the same tasks and sampling randomness."""
        members_at_once, tasks_at_once = chunking.batch_shape(
            population.size, len(seeds), self.chunk_size, population.shares_params
        )
        played: list[list[Trajectory]] = [[] for _ in range(population.size)]
        for first_member in range(0, population.size, members_at_once):
            members = range(population.size)[first_member : first_member + members_at_once]
            # A short last chunk is padded with rows that sit out, so that it compiles nothing new.
            weights = population.weights(np.resize(members, members_at_once))
            for first_task in range(0, len(seeds), tasks_at_once):
                tasks = seeds[first_task : first_task + tasks_at_once]
                episodes = {
                    (member, task): Episode(seed, self.codec, self.pool.rules, self.sampler.max_context)
                    for member in range(len(members))
                    for task, seed in enumerate(tasks)
                }
                batch = generation.Batch(self.sampler, weights, (members_at_once, tasks_at_once))
                self._play(episodes, batch, np.resize(np.array(tasks, np.uint32), tasks_at_once), key)
                del batch  # Frees its cache before the next chunk's noise is drawn.
                for (member, _), episode in episodes.items():
                    played[members[member]].append(episode.trajectory())
        self._check(played)
        return played

    def _play(
        self, episodes: Mapping[Row, Episode], batch: generation.Batch, seeds: np.ndarray, key: jax.Array
    ) -> None:
        openings = self.pool.reset({row: episode.seed for row, episode in episodes.items()})
        self.may_continue()
        for row, first in openings.items():
            if isinstance(first, Failure):
                self._fail(episodes[row], first)
            else:
                episodes[row].begin(first)
        for turn in itertools.count():
            contexts = {row: episode.context for row, episode in episodes.items() if episode.outcome is None}
            if not contexts:
                return
            replies = batch.reply(contexts, sampling_keys(key, turn, seeds))
            texts = {row: episodes[row].record_reply(reply) for row, reply in replies.items()}
            transitions = self.pool.step(texts)
            self.may_continue()
            for row, transition in transitions.items():
                if isinstance(transition, Failure):
                    self._fail(episodes[row], transition)
                else:
                    episodes[row].advance(transition)

    def _fail(self, episode: Episode, failure: Failure) -> None:
        message = f"The environment {self.pool.config.name}, on the task with seed {episode.seed}, {failure.cause}."
        if self.pool.config.on_error == "raise":
            raise UserError(
                f"{message} Correct the environment, or leave such episodes out with --config.env.on_error=exclude."
            )
        logging.log_first_n(logging.WARNING, "%s The episode is excluded and counted in env_errors.", 3, message)
        episode.fail(message)

    def _check(self, played: list[list[Trajectory]]) -> None:
        episodes = list(itertools.chain(*played))
        if all(episode.error for episode in episodes):
            raise UserError(
                f"{episodes[0].error} All {len(episodes)} episodes failed, so there is nothing to score. "
                "Correct the environment."
            )
        if not any(episode.replies for episode in episodes):
            raise UserError(
                f"No first prompt leaves room for a reply within {self.sampler.max_context} tokens. "
                "Raise --config.rollout.max_context, or shorten the prompts."
            )
        if any(
            len({episode.observations[0] for episode in task if episode.observations}) > 1
            for task in zip(*played, strict=True)
        ):
            logging.log_first_n(
                logging.WARNING,
                "The environment %s began differently from one seed, so members are compared on different "
                "tasks and the run cannot be repeated. Draw from random.Random(seed), not from a global generator.",
                1,
                self.pool.config.name,
            )
