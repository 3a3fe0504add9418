"""The interface of a rollout engine, and what the engines have in common."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

import jax
import numpy as np
from absl import logging

from esopt.core.errors import UserError
from esopt.distributed import mesh, multihost
from esopt.models.decoder import Params, Weights
from esopt.rl.config import EnvConfig
from esopt.rl.trajectory import Trajectory

T = TypeVar("T")
Tasks = Sequence[int] | Sequence[Sequence[int]]  # Seeds [B] that all members play, or each member's own [P, B].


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
class Subset:
    whole: Population
    members: Sequence[int]

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def shares_params(self) -> bool:
        return self.whole.shares_params

    def weights(self, members: np.ndarray) -> Weights:
        return self.whole.weights(np.take(self.members, members))

    def padded(self, share: int) -> int:
        """A replica's `share` of the members, rounded up to quarters of the whole's, so that few shapes compile."""
        whole = math.ceil(self.whole.size / mesh.replicas())
        quarter = math.ceil(whole / 4)
        return min(math.ceil(share / quarter) * quarter, whole)


class Engine(Protocol):
    @property
    def chunk_size(self) -> int:
        """Most episodes on one population shard at once."""

    @property
    def num_tasks(self) -> int | None: ...

    def run(self, population: Population, seeds: Tasks, key: jax.Array, rollouts: int = 1) -> list[list[Trajectory]]:
        """Each member's trajectories, by task and then by rollout. Members on one task share sampling randomness."""


def by_member(seeds: Tasks, size: int) -> np.ndarray:
    """[P, B] seeds, for so many members."""
    table = np.array(seeds, np.int64, ndmin=2)
    if table.ndim != 2 or len(table) not in (1, size):
        raise UserError(f"Give one list of task seeds, or one for each of {size} members; not the shape {table.shape}.")
    return np.broadcast_to(table, (size, table.shape[1]))


def in_shares(
    size: int, seeds: Tasks, play: Callable[[Sequence[int], np.ndarray], list[list[Trajectory]]]
) -> list[list[Trajectory]]:
    """Each replica does `play(members, their seeds)` for its share of the `size` members, or of one member's tasks.

    Tokens and texts stay where they were played, and other replicas get summaries.
    """
    table = by_member(seeds, size)
    every = range(table.shape[1])
    members, tasks = (mesh.share(range(size)), every) if size > 1 else (range(1), mesh.share(every))
    played = play(members, table[np.ix_(members, tasks)]) if members and tasks else []
    if mesh.replicas() > 1:
        shares = multihost.gather_replicas([[episode.for_other_replicas() for episode in member] for member in played])
        shares[mesh.replica_index()] = played
        played = list(itertools.chain(*shares))
    return played if size > 1 else [list(itertools.chain(*played))]


def collect(extract: Callable[[Trajectory], T], episodes: Sequence[Trajectory]) -> list[T]:
    """`extract` of each episode, from the replica that played it. All replicas must ask for the same `episodes`."""
    here = {index: extract(episode) for index, episode in enumerate(episodes) if not episode.foreign}
    extracts = collections.ChainMap(*multihost.gather_replicas(here))
    return [extracts[index] for index in range(len(episodes))]


def member_chunks(population: Population, members: Sequence[int], at_once: int) -> Iterator[tuple[range, Weights]]:
    """Places in `members`, and their weights. A short last chunk is padded, so that it compiles nothing new."""
    for first in range(0, len(members), at_once):
        chunk = slice(first, first + at_once)
        yield range(len(members))[chunk], population.weights(np.resize(members[chunk], at_once))


def exclusion(config: EnvConfig, seed: int, cause: str) -> str:
    """The reason for excluding an episode. It is raised as an error unless the config allows exclusions."""
    message = f"The environment {config.name}, on the task with seed {seed}, {cause}."
    if config.on_error == "raise":
        raise UserError(
            f"{message} Correct the environment or, if this is rare, leave such episodes out with "
            "--config.env.on_error=exclude."
        )
    return message


def check_any_scored(episodes: Sequence[Trajectory]) -> None:
    """Raises if all `episodes` were excluded, and warns of the first few exclusions."""
    for error in filter(None, (episode.error for episode in episodes)):
        logging.log_first_n(
            logging.WARNING, "%s The episode is not learned from, and counts as unsolved and in env_errors.", 3, error
        )
    if all(episode.error for episode in episodes):
        raise UserError(
            f"{episodes[0].error} All {len(episodes)} episodes failed, so there is nothing to score. "
            "Correct the environment."
        )
