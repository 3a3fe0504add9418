"""Plays several environments in one run. Each keeps its own engine, and so its own prompts, stops and limits."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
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
        by_task: dict[tuple[int, int], list[Trajectory]] = {}  # The rollouts, by their place in the table.
        for number, (name, part) in enumerate(self.parts.items()):
            places = [[place for place, task in enumerate(row) if task[0] == name] for row in tasks]
            part, part_key = dataclasses.replace(part, is_part=True), jax.random.fold_in(key, number)
            # Members with tasks of their own differ in how many they have here, and a run takes equal numbers.
            for count in sorted(set(map(len, places)) - {0}):
                members = [member for member, found in enumerate(places) if len(found) == count]
                part_seeds = [[tasks[member][place][1] for place in places[member]] for member in members]
                played = part.run(engine.Subset(population, members), part_seeds, part_key, rollouts)
                for member, episodes in zip(members, played, strict=True):
                    for index, place in enumerate(places[member]):
                        group = episodes[index * rollouts : (index + 1) * rollouts]
                        by_task[member, place] = labelled(group, name, task_seed=table[member][place])
        played = [
            [episode for place in range(len(row)) for episode in by_task[member, place]]
            for member, row in enumerate(table)
        ]
        engine.check_any_scored([episode for member in played for episode in member])
        return played


def labelled(episodes: Sequence[Trajectory], part: str, **changes: Any) -> list[Trajectory]:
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
