"""The tasks of `esopt bench learn`. They differ in kind, and SmolLM2-135M can learn each in minutes."""

import itertools
import random
import re
import string
from typing import Any, NamedTuple

from esopt.rl.envs.built_in import draw_task

Opening = tuple[str, dict[str, Any]]
Transition = tuple[str, float, bool, bool, dict[str, Any]]

_THINGS = (
    *("book", "candle", "drum", "flag", "glove", "hat", "kite", "lamp", "map", "nail", "pen", "rope", "shoe", "tent"),
    *("vase", "watch", "bell", "coin", "doll", "fork", "key", "lemon", "mug", "net", "plate", "ring", "sock"),
)
_NAMES = ("Ann", "Ben", "Tom", "Sue", "Max", "Eva", "Joe", "Kim", "Sam", "Amy", "Dan", "Meg")


def _listed(reply: str) -> list[str]:
    return [item.strip(" .\n").lower() for item in reply.removeprefix("Answer:").split(",")]


def _share_in_place(given: list[str], wanted: list[str]) -> float:
    return sum(map(str.__eq__, given, wanted)) / len(wanted)


class Smaller:
    """One turn and one token, right or wrong. The model begins with about half right."""

    reply_prefix, stop_strings, max_new_tokens = "Answer: ", tuple(string.digits), 2

    def __init__(self, split: str = "train") -> None:
        every = list(itertools.permutations(range(10), 2))
        random.Random(0).shuffle(every)
        self._tasks = {"eval": every[:30], "train": every[30:]}[split]
        self.num_tasks = len(self._tasks)

    def reset(self, *, seed: int) -> Opening:
        self._numbers = self._tasks[seed % self.num_tasks]
        return "Which is smaller, {} or {}?".format(*self._numbers), {}

    def step(self, reply: str) -> Transition:
        return "", float(reply.endswith(str(min(self._numbers)))), True, False, {}


class Commas:
    """One turn and a longer reply. It earns the share of four words that stand in their place between commas."""

    reply_prefix, stop_strings, max_new_tokens = "Answer:", "\n", 10

    def __init__(self, split: str = "train") -> None:
        self._split = split

    def reset(self, *, seed: int) -> Opening:
        self._words = draw_task(lambda rng: rng.sample(_THINGS, 4), seed, self._split)
        return f"Put commas between these words: {' '.join(self._words)}", {}

    def step(self, reply: str) -> Transition:
        share = _share_in_place(_listed(reply), self._words)
        return "", share, True, False, {"success": share == 1}


class Owners:
    """Two turns, and one reward at the end: 1 if both replies are the right name and nothing else."""

    reply_prefix, stop_strings, max_new_tokens = "Answer:", (".", "\n"), 3

    def __init__(self, split: str = "train") -> None:
        self._split = split

    def reset(self, *, seed: int) -> Opening:
        def draw(rng: random.Random) -> list[tuple[str, str]]:
            return list(zip(rng.sample(_NAMES, 2), rng.sample(_THINGS, 2), strict=True))

        owners = draw_task(draw, seed, self._split)
        self._to_ask, self._all_right = random.Random(f"order {seed}").sample(owners, 2), True
        facts = " ".join(f"{name} has a {thing}." for name, thing in owners)
        return f"{facts} {self._question()}", {}

    def step(self, reply: str) -> Transition:
        self._all_right &= _listed(reply) == [self._to_ask.pop(0)[0].lower()]
        if self._to_ask:
            return self._question(), 0.0, False, False, {}
        return "", float(self._all_right), True, False, {}

    def _question(self) -> str:
        return f"Who has the {self._to_ask[0][1]}?"


class Counting:
    """One turn and a longer reply. It earns the share of the next three numbers that it gives in their place."""

    reply_prefix, stop_strings, max_new_tokens = "Answer:", "\n", 12

    def __init__(self, split: str = "train") -> None:
        self._split = split

    def reset(self, *, seed: int) -> Opening:
        self._start = draw_task(lambda rng: rng.randrange(10, 97), seed, self._split)
        return f"Which three numbers come after {self._start}?", {}

    def step(self, reply: str) -> Transition:
        share = _share_in_place(re.findall("[0-9]+", reply), [str(self._start + step) for step in (1, 2, 3)])
        return "", share, True, False, {"success": share == 1}


class Task(NamedTuple):
    settings: dict[str, Any]  # Over those of the preset `quickstart`.
    metric: str
    target: float
    is_for_reporting: bool  # If so, no default of ES may be chosen by looking at it.


def _played_in(env: type) -> dict[str, Any]:
    return {"env.name": f"{__name__}:{env.__name__}", "env.eval_args": {"split": "eval"}, "eval_tasks": 48}


_NEEDLE = {"name": "needle_haystack", "reasoning": False, "min_num_statements": 2, "max_num_statements": 2}
_IN_GYM = {"env.name": "reasoning_gym", "env.args": _NEEDLE, "sampling.max_new_tokens": 6, "eval_tasks": 48}

# A reporting task's target is GRPO's score after 256 episodes with seed 1000, rounded down to a tenth.
SUITE = {
    "running_total": Task({}, "success", 0.8, is_for_reporting=False),
    "smaller": Task(_played_in(Smaller), "reward", 0.8, is_for_reporting=False),
    "commas": Task(_played_in(Commas), "reward", 0.4, is_for_reporting=False),
    "owners": Task(_played_in(Owners), "reward", 0.7, is_for_reporting=True),
    "counting": Task(_played_in(Counting), "reward", 0.6, is_for_reporting=True),
    "needle_haystack": Task(_IN_GYM, "reward", 0.7, is_for_reporting=True),
}
