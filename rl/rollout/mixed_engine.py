"""Plays several environments in one run. Each keeps its own engine, and so its own prompts, stops and limits."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from esopt.rl import seeds
from esopt.rl.rollout import engine
from esopt.rl.trajectory import Groups, Trajectory

_RESOLUTION = 25_200  # Tenths, percentages and all shares down to a ninth are whole numbers of this.


@dataclasses.dataclass(frozen=True)
class MixedEngine:
    parts: Mapping[str, Any]  # Text or remote engines, by name.
    weights: Mapping[str, float]
    num_tasks: None = None

    @property
    def chunk_size(self) -> int:
        return min(part.chunk_size for part in self.parts.values())

    def map(self, change: Callable[[Any], engine.Engine]) -> "MixedEngine":
        return dataclasses.replace(self, parts={name: change(part) for name, part in self.parts.items()})

    def run(self, population: engine.Population, seeds: engine.Tasks, key: jax.Array, rollouts: int = 1) -> Groups:
        table = engine.by_member(seeds, population.size).tolist()
        tasks = [[task_of(seed, self.weights) for seed in row] for row in table]
        of_part = {}
        for number, (name, part) in enumerate(self.parts.items()):
            own = [[seed for player, seed in row if player == name] for row in tasks]
            part, part_key = dataclasses.replace(part, is_part=True), jax.random.fold_in(key, number)
            of_part[name] = list(map(iter, _run_ragged(part, population, own, part_key, rollouts)))
        played: Groups = [[] for _ in table]
        for member, row in enumerate(table):
            for seed, (name, _) in zip(row, tasks[member], strict=True):
                played[member] += labelled(itertools.islice(of_part[name][member], rollouts), name, task_seed=seed)
        engine.check_any_scored([episode for member in played for episode in member])
        return played


def _run_ragged(
    part: engine.Engine, population: engine.Population, seeds: list[list[int]], key: jax.Array, rollouts: int
) -> Groups:
    """`part.run` for members that differ in how many `seeds` they have. Those with equally many play together."""
    played: dict[int, list[Trajectory]] = {}
    for count in sorted(set(map(len, seeds)) - {0}):
        own = {member: row for member, row in enumerate(seeds) if len(row) == count}
        groups = part.run(engine.Subset(population, list(own)), list(own.values()), key, rollouts)
        played.update(zip(own, groups, strict=True))
    return [played.get(member, []) for member in range(len(seeds))]


def labelled(episodes: Iterable[Trajectory], part: str, **changes: Any) -> list[Trajectory]:
    return [dataclasses.replace(episode, part=part, **changes) for episode in episodes]


def task_of(seed: int, weights: Mapping[str, float]) -> tuple[str, int]:
    """The part that plays `seed`, and the seed that it gets.

    Consecutive seeds give a part consecutive seeds of the same split, so that it still cycles through its list.
    """
    first = max(start for start in (0, seeds.FIRST_TRAINING_SEED, seeds.FIRST_VALIDATION_SEED) if start <= seed)
    cycle, counts = _cycle(tuple(sorted(weights.items())))
    rounds, place = divmod(seed - first, len(cycle))
    name, earlier = cycle[place]
    return name, first + rounds * counts[name] + earlier


@functools.cache
def _cycle(weights: tuple[tuple[str, float], ...]) -> tuple[list[tuple[str, int]], Mapping[str, int]]:
    """The parts' turns, each with the number of its earlier ones, and their counts. A part's are evenly spread."""
    total = sum(weight for _, weight in weights)
    counts = {name: max(round(_RESOLUTION * weight / total), 1) for name, weight in weights}
    turns = [(name, earlier) for name, count in counts.items() for earlier in range(count)]
    return sorted(turns, key=lambda turn: (turn[1] + 0.5) / counts[turn[0]]), counts
