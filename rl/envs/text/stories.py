"""A text task that sets the decisions that matter apart from the sampled tokens that do not."""

import random
from typing import Any

from esopt.rl.envs.built_in import check_number, check_split, draw_task

_ANIMALS = ("cats", "dogs", "frogs", "bears", "ducks", "mice", "goats", "owls")


def _request(rng: random.Random) -> tuple[str, int]:
    """What is asked, and the number that the story must begin with."""
    *others, last = numbers = rng.sample(range(10), rng.choice((2, 3)))
    return f"Tell a story of {', '.join(map(str, others))} or {last} {rng.choice(_ANIMALS)}.", min(numbers)


class Stories:
    """The task of the `horizon_lm` preset, and the `lock`'s counterpart for a language model.

    Each of `decisions` turns (2, unless set in `env.args`) asks, for example, `Tell a story of 7, 3 or 5 cats.` The
    reply begins with `Once upon a time, there were `, and its first token is the decision: it must be the smallest of
    the two or three numbers. Nobody says so, which keeps larger models off the ceiling too. The story then runs on for
    `env.horizon` tokens (default 0), unless the model ends it. They are never scored, but later decisions can see them.

    The reward comes at the end and is the share of right decisions; success means that all were right. Evaluation
    holds out a fifth of the episodes, whose single requests may occur in others. The model's tokenizer must write a
    digit without the space before it.
    """

    reply_prefix = "Once upon a time, there were "

    def __init__(self, split: str = "train", horizon: int = 0, decisions: int = 2) -> None:
        check_split(split)
        check_number("horizon", horizon, 0, 10_000)
        check_number("decisions", decisions, 1, 1000)
        self._split, self.max_turns, self.max_new_tokens = split, decisions, 1 + horizon

    def reset(self, *, seed: int) -> tuple[str, dict[str, Any]]:
        self._requests = draw_task(lambda rng: [_request(rng) for _ in range(self.max_turns)], seed, self._split)
        self._right = 0
        return self._requests[0][0], {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        _, smallest = self._requests.pop(0)
        self._right += reply.startswith(f"{self.reply_prefix}{smallest}")
        if self._requests:
            return self._requests[0][0], 0.0, False, False, {}
        return "", self._right / self.max_turns, True, False, {"success": self._right == self.max_turns}
