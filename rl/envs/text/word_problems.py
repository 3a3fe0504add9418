"""A text task in which the model writes a short reasoning before it answers, and many tasks give it no signal."""

import operator
import random
import re
from typing import Any

from esopt.models.hf.messages import Observation
from esopt.rl.envs.built_in import check_split, draw_task

_NAMES = ("Ann", "Ben", "Tom", "Sue", "Max", "Eva", "Joe", "Kim", "Sam", "Amy", "Dan", "Meg")
_THINGS = ("books", "candles", "drums", "flags", "hats", "kites", "lamps", "maps", "nails", "pens", "ropes", "coins")
_KINDS = (
    ("{} has {large} {} and gets {small} more. How many now?", operator.add),
    ("{} has {large} {} and loses {small}. How many now?", operator.sub),
    ("{} has {large} boxes of {small} {}. How many in all?", operator.mul),
)
_EXAMPLE = (
    {"role": "user", "content": "Lee has 6 cups and gets 4 more. How many now?"},
    {"role": "assistant", "content": "<think>Lee gets more cups, and 6+4=10.</think><answer>10</answer>"},
)
_ANSWER = re.compile(r"</think>\s*<answer>\s*([0-9]+)\s*</answer")
_FOR_THE_FORMAT = 0.1


def _problem(rng: random.Random) -> tuple[str, int]:
    (question, solve), name, things = rng.choice(_KINDS), rng.choice(_NAMES), rng.choice(_THINGS)
    small, large = sorted(rng.sample(range(12, 100), 2))
    return question.format(name, things, large=large, small=small), solve(large, small)


class WordProblems:
    """The task of the `collapse_lm` preset: one sum, difference or product of two-digit numbers, told in words.

    After one worked example, the model reasons inside `<think>` tags and gives the number inside `<answer>` tags, in
    at most 32 tokens. The right number earns 1, and any other in that format 0.1. A small model almost never solves a
    product, so on many tasks its rewards hardly vary. Evaluation holds out a fifth of the problems.
    """

    system_prompt, reply_prefix, stop_strings, max_new_tokens = "Think, then answer.", "<think>", ("</answer", "\n"), 32

    def __init__(self, split: str = "train") -> None:
        check_split(split)
        self._split = split

    def reset(self, *, seed: int) -> tuple[Observation, dict[str, Any]]:
        question, self._solution = draw_task(_problem, seed, self._split)
        return (*_EXAMPLE, {"role": "user", "content": question}), {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        answer = _ANSWER.search(reply)
        is_right = bool(answer and answer[1] == str(self._solution))
        return "", 1.0 if is_right else _FOR_THE_FORMAT * bool(answer), True, False, {"success": is_right}
