"""The text engine: plays every member of a population on its tasks, in batches on the device.

Axes: P members and B rows of one batch; a row is one rollout of one task.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import logging

from esopt.core import machine
from esopt.core.errors import UserError
from esopt.distributed import mesh, multihost
from esopt.models.config import SamplingConfig
from esopt.models.decoder import Weights
from esopt.models.sampler import scheduler
from esopt.models.sampler.scheduler import Row, Sampler
from esopt.rl.envs.pool import EnvPool
from esopt.rl.rollout import chunking, engine, grading, instructions
from esopt.rl.rollout.episode import Codec, Episode, deliver
from esopt.rl.seeds import fold
from esopt.rl.trajectory import Trajectory


class _Chunk(NamedTuple):
    """Episodes whose environments are open together."""

    members: Sequence[int]
    rows: np.ndarray  # [members, rows, 2], each a task's seed and a rollout's number.
    shape: tuple[int, int]  # (P, B) of its first batch, which a short last chunk does not fill.
    key: jax.Array
    episodes: dict[Row, Episode]

    def unfinished(self) -> dict[int, list[Row]]:
        rows = [row for row, episode in self.episodes.items() if episode.outcome is None]
        return {member: list(group) for member, group in itertools.groupby(rows, lambda row: row[0])}


@dataclasses.dataclass(frozen=True)
class TextEngine:
    sampler: Sampler
    codec: Codec
    pool: EnvPool
    chunk_size: int
    check_stop: Callable[[], None] = lambda: None  # Called after each environment step. It raises to abandon the run.
    document: str = ""  # Such as a playbook, for the system prompt.
    reply_prefix: str | None = None  # In place of the environment's.
    later_stages: Sequence[chunking.Stage] = ()  # For episodes that outgrow the sampler's context.
    is_part: bool = False  # Of a mix, so its tasks may be too few to conclude that none can be played.

    @property
    def max_context(self) -> int:
        return self.later_stages[-1].context if self.later_stages else self.sampler.max_context

    @property
    def sampling(self) -> SamplingConfig:
        return self.sampler.config

    @property
    def num_tasks(self) -> int | None:
        return self.pool.rules.num_tasks

    def run(
        self, population: engine.Population, seeds: engine.Tasks, key: jax.Array, rollouts: int = 1
    ) -> list[list[Trajectory]]:
        played = engine.in_shares(population.size, seeds, functools.partial(self._run_share, population, key, rollouts))
        self._check(played)
        return played

    def _run_share(
        self, population: engine.Population, key: jax.Array, rollouts: int, share: Sequence[int], seeds: np.ndarray
    ) -> list[list[Trajectory]]:
        rows = np.array([list(itertools.product(tasks, range(rollouts))) for tasks in seeds], np.uint32)
        size = population.padded(len(share)) if isinstance(population, engine.Subset) else len(share)
        shape = chunking.batch_shape(size, rows.shape[1], self.chunk_size, population.shares_params)
        members_at_once, rows_at_once = shape
        rules = instructions.added_to(self.pool.rules, self.document)
        rules = dataclasses.replace(rules, reply_prefix=self.reply_prefix or rules.reply_prefix)
        played: list[list[Trajectory]] = [[] for _ in share]
        machine.return_freed_memory()  # What the last update freed.
        for places, weights in engine.member_chunks(population, share, members_at_once):
            members = [share[place] for place in places]
            for first in range(0, rows.shape[1], rows_at_once):
                chunk = _Chunk(members, rows[places, first : first + rows_at_once], shape, key, {})
                for member, row in np.ndindex(chunk.rows.shape[:2]):
                    seed = chunk.rows.item(member, row, 0)
                    chunk.episodes[member, row] = Episode(seed, self.codec, rules, self.max_context)
                self._call_envs(chunk, self.pool.reset, {row: episode.seed for row, episode in chunk.episodes.items()})
                self._play(chunk, {row: row for row in chunk.episodes}, chunk.shape, weights, self.sampler)
                if chunk.unfinished():
                    for stage in self.later_stages:
                        self._continue(chunk, population, stage)
                    if first + rows_at_once < rows.shape[1]:
                        weights = population.weights(np.resize(members, members_at_once))
                for (member, _), episode in chunk.episodes.items():
                    played[places[member]].append(episode.trajectory())
                machine.return_freed_memory()
        return grading.graded(played, self.pool.config, self.check_stop, is_shared=mesh.in_lockstep())

    def _continue(self, chunk: _Chunk, population: engine.Population, stage: chunking.Stage) -> None:
        """Continues the unfinished episodes in smaller batches with a longer context. They are prefilled again."""
        sampler, waiting = dataclasses.replace(self.sampler, max_context=stage.context), chunk.unfinished()
        shape = chunking.batch_shape(*chunk.shape, stage.chunk_size, population.shares_params)
        members, queues = [chunk.members[member] for member in waiting], list(waiting.values())
        for places, weights in engine.member_chunks(population, members, shape[0]):
            for first in range(0, max(len(queues[place]) for place in places), shape[1]):
                taken = (queues[place][first : first + shape[1]] for place in places)
                slots = {(member, slot): row for member, rows in enumerate(taken) for slot, row in enumerate(rows)}
                self._play(chunk, slots, shape, weights, sampler)

    def _play(
        self, chunk: _Chunk, slots: Mapping[Row, Row], shape: tuple[int, int], weights: Weights, sampler: Sampler
    ) -> None:
        """Plays until each episode ends or has no room for a reply. `slots` maps the batch's rows to the chunk's.

        Episodes need not be at the same turn: a long reply holds up none of the others. Empty slots are idle.
        """
        episodes, rules = {slot: chunk.episodes[row] for slot, row in slots.items()}, self.pool.rules
        tasks, rollouts, turns = np.zeros((3, *shape), np.uint32)
        for slot, row in slots.items():
            tasks[slot], rollouts[slot] = chunk.rows[row]
        keys = fold(chunk.key, tasks, rollouts)  # By task and rollout, so that batching changes no sample.
        batch = scheduler.Batch(sampler, weights, shape, rules.turn_limit if rules.context == "dialogue" else 1)
        is_last = sampler.max_context == self.max_context
        room = sampler.max_context - (0 if is_last else sampler.config.max_new_tokens or 0)
        while running := {
            slot: episode for slot, episode in episodes.items() if not episode.outcome and len(episode.context) <= room
        }:
            for slot, episode in running.items():
                turns[slot] = episode.turn
            replies = batch.reply({slot: episode.context for slot, episode in running.items()}, fold(keys, turns))
            texts = {slots[slot]: episodes[slot].record_reply(reply) for slot, reply in replies.items()}
            self._call_envs(chunk, self.pool.step, texts)

    def _call_envs(self, chunk: _Chunk, call: Callable[[dict[Row, Any]], Any], inputs: dict[Row, Any]) -> None:
        """Resets or steps the environments, and gives the results to the episodes."""
        if mesh.in_lockstep():  # Every process follows all episodes, but each environment lives in only one.
            here = {row: given for row, given in inputs.items() if sum(row) % multihost.count() == jax.process_index()}
            results = dict(sorted(item for part in multihost.gather(call(here)) for item in part.items()))
        else:
            results = call(inputs)
        self.check_stop()
        deliver(results, chunk.episodes, self.pool.config)

    def _check(self, played: list[list[Trajectory]]) -> None:
        episodes = list(itertools.chain(*played))
        is_models_limit = self.max_context == self.sampler.architecture.max_positions
        more_room = "Use a model with a longer context" if is_models_limit else "Raise --config.rollout.max_context"
        if not self.is_part:
            engine.check_any_scored(episodes)
        if not (self.is_part or any(episode.num_replies for episode in episodes)):
            raise UserError(
                f"No first prompt leaves room for a reply within {self.max_context} tokens. "
                f"{more_room}, or shorten the prompts."
            )
        if any(episode.reads and episode.outcome == "context_limit" for episode in episodes):
            logging.log_first_n(
                logging.WARNING,
                "An episode ran out of its %d tokens after reading a skill, so the rewards may teach not to read. "
                "%s, or shorten the skills.",
                1,
                self.max_context,
                more_room,
            )
        openings = {(each.task_seed, checksum) for each in episodes if (checksum := each.opening_checksum) is not None}
        if len(openings) > len(dict(openings)):
            logging.log_first_n(
                logging.WARNING,
                "The environment %s began differently from one seed, so members are compared on different "
                "tasks and the run cannot be repeated. Let the seed alone decide the task.",
                1,
                self.pool.config.name,
            )
