"""The text engine: plays every member of a population on every task, in batches on the device.

Axes: P members and B rows of one batch; a row is one rollout of one task.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from absl import logging

from esopt.distributed import mesh
from esopt.models import generation, hosts
from esopt.models.config import SamplingConfig
from esopt.models.decoder import Weights
from esopt.models.errors import UserError
from esopt.models.generation import Row, Sampler
from esopt.rl import chunking, engine, instructions, machine
from esopt.rl.envs.pool import EnvPool, Failure
from esopt.rl.episode import Codec, Episode
from esopt.rl.seeds import episode_keys, fold
from esopt.rl.trajectory import Trajectory

T = TypeVar("T")


def _on_own_host(call: Callable[[dict[Row, Any]], dict[Row, T]], inputs: dict[Row, Any]) -> dict[Row, T]:
    """In lockstep, every process follows all episodes, and a row's environment lives on one of them."""
    if not mesh.in_lockstep():
        return call(inputs)
    own = {row: given for row, given in inputs.items() if sum(row) % hosts.count() == jax.process_index()}
    return dict(sorted(item for results in hosts.gather(call(own)) for item in results.items()))


@dataclasses.dataclass(frozen=True)
class TextEngine:
    sampler: Sampler
    codec: Codec
    pool: EnvPool
    chunk_size: int
    may_continue: Callable[[], None] = lambda: None  # Raises to abandon a run; asked once environments answer.
    document: str = ""  # Such as a playbook, for the system prompt.

    @property
    def sampling(self) -> SamplingConfig:
        return self.sampler.config

    @property
    def num_tasks(self) -> int | None:
        return self.pool.rules.num_tasks

    def run(
        self, population: engine.Population, seeds: Sequence[int], key: jax.Array, rollouts: int = 1
    ) -> list[list[Trajectory]]:
        played = engine.in_shares(population.size, seeds, functools.partial(self._run_share, population, key, rollouts))
        self._check(played)
        return played

    def _run_share(
        self, population: engine.Population, key: jax.Array, rollouts: int, share: Sequence[int], seeds: Sequence[int]
    ) -> list[list[Trajectory]]:
        rows = np.array(list(itertools.product(seeds, range(rollouts))), np.uint32)
        members_at_once, rows_at_once = chunking.batch_shape(
            len(share), len(rows), self.chunk_size, population.shares_params
        )
        rules = instructions.added_to(self.pool.rules, self.document)
        played: list[list[Trajectory]] = [[] for _ in share]
        machine.return_freed_memory()  # That of the last update.
        for members, weights in engine.member_chunks(population, share, members_at_once):
            for first in range(0, len(rows), rows_at_once):
                chunk = rows[first : first + rows_at_once]
                episodes = {
                    (member, row): Episode(seed, self.codec, rules, self.sampler.max_context)
                    for member in range(len(members))
                    for row, (seed, _) in enumerate(chunk.tolist())
                }
                # A short last chunk is padded with rows that sit out.
                tasks, numbers = np.resize(chunk, (rows_at_once, 2)).T
                self._play(episodes, weights, episode_keys(key, np.tile(tasks, (members_at_once, 1)), numbers))
                for (member, _), episode in episodes.items():
                    played[members[member]].append(episode.trajectory())
                machine.return_freed_memory()
        return played

    def _play(self, episodes: Mapping[Row, Episode], weights: Weights, keys: jax.Array) -> None:
        """`keys` is [P, B]. Episodes need not be at the same turn: a long reply holds up none of the others."""
        rules, turns = self.pool.rules, np.zeros(keys.shape, int)
        most_turns = rules.max_turns if rules.context == "dialogue" else 1
        batch = generation.Batch(self.sampler, weights, (len(keys), keys.shape[1]), most_turns)
        openings = _on_own_host(self.pool.reset, {row: episode.seed for row, episode in episodes.items()})
        self.may_continue()
        for row, first in openings.items():
            if isinstance(first, Failure):
                self._fail(episodes[row], first)
            else:
                episodes[row].begin(first)
        while contexts := {row: episode.context for row, episode in episodes.items() if episode.outcome is None}:
            replies = batch.reply(contexts, fold(keys, turns))
            texts = {row: episodes[row].record_reply(reply) for row, reply in replies.items()}
            transitions = _on_own_host(self.pool.step, texts)
            self.may_continue()
            for row, transition in transitions.items():
                turns[row] += 1
                if isinstance(transition, Failure):
                    self._fail(episodes[row], transition)
                else:
                    episodes[row].advance(transition)

    def _fail(self, episode: Episode, failure: Failure) -> None:
        episode.fail(engine.exclusion(self.pool.config, episode.seed, failure.cause))

    def _check(self, played: list[list[Trajectory]]) -> None:
        episodes = list(itertools.chain(*played))
        engine.check_any_scored(episodes)
        is_models_limit = self.sampler.max_context == self.sampler.architecture.max_positions
        more_room = "Use a model with a longer context" if is_models_limit else "Raise --config.rollout.max_context"
        if not any(episode.num_replies for episode in episodes):
            raise UserError(
                f"No first prompt leaves room for a reply within {self.sampler.max_context} tokens. "
                f"{more_room}, or shorten the prompts."
            )
        if any(episode.reads and episode.outcome == "context_limit" for episode in episodes):
            logging.log_first_n(
                logging.WARNING,
                "An episode ran out of its %d tokens after reading a skill, so the rewards may teach not to read. "
                "%s, or shorten the skills.",
                1,
                self.sampler.max_context,
                more_room,
            )
        if any(len({episode.opening_checksum for episode in task} - {None}) > 1 for task in zip(*played, strict=True)):
            logging.log_first_n(
                logging.WARNING,
                "The environment %s began differently from one seed, so members are compared on different "
                "tasks and the run cannot be repeated. Draw from random.Random(seed), not from a global generator.",
                1,
                self.pool.config.name,
            )
