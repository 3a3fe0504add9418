"""The episodes that the benchmarks on a language model play: random ids, so that nothing depends on a tokenizer."""

import dataclasses
import json
import random
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from esopt.models.config import ModelConfig
from esopt.models.hf import hub

DEFAULT_MODEL = ModelConfig().name
OBSERVATION_TOKENS = (4, 24)  # The fewest and the most, in a `Dialogue`.


@dataclasses.dataclass(frozen=True)
class Workload:
    """The sizes of a batch. For GRPO, `members` is the group size."""

    model: str
    dtype: str
    members: int = 16
    tasks: int = 4
    prompt_tokens: int = 32
    new_tokens: int = 32
    chunk_size: int = 64
    own_tasks: bool = False  # Each pair has other prompts.

    def __post_init__(self) -> None:
        # Here, before the sides' processes start, so that a mistake gets one message and a download happens once.
        ModelConfig(dtype=self.dtype)
        hub.locate(self.model)

    @property
    def generated_tokens(self) -> int:
        return self.members * self.tasks * self.new_tokens


def prompts(vocab_size: int, tasks: int, tokens: int) -> list[list[int]]:
    """[tasks, tokens] random ids. The first ones differ, so there is no prefix to share."""
    ids = np.random.default_rng(0).integers(vocab_size, size=(tasks, tokens))
    ids[:, 0] = np.arange(tasks)
    return ids.tolist()


def demonstrations(vocab_size: int, work: Workload) -> list[tuple[list[int], list[int]]]:
    """Prompts and completions of random ids. Their lengths are uniform within half of the `work`'s."""
    rng = np.random.default_rng(0)

    def ids(mean: int) -> list[int]:
        return rng.integers(vocab_size - 1, size=rng.integers(mean // 2, mean * 3 // 2 + 1)).tolist()

    return [(ids(work.prompt_tokens), ids(work.new_tokens)) for _ in range(work.tasks)]


def reward(reply: Sequence[int]) -> float:
    """Arbitrary, but it depends on the reply, so that rewards differ and the update is really made."""
    return zlib.crc32(np.array(reply, np.int64).tobytes()) / 2**32


class IdCodec:
    """Text is a JSON list of ids, since a chat template would give all prompts a common prefix."""

    def opening(self, observation: Any, *_: Any) -> list[int]:
        return json.loads(observation)

    def continuation(self, last_token: int, observation: Any, *_: Any) -> list[int]:
        return json.loads(observation)

    def reply_text(self, context: list[int], reply: list[int]) -> str:
        return json.dumps(reply)


class OneTurn:
    def __init__(self, prompts: list[list[int]]) -> None:
        self._prompts = prompts

    def reset(self, *, seed: int) -> tuple[str, dict[str, Any]]:
        return json.dumps(self._prompts[seed]), {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        return "", reward(json.loads(reply)), True, False, {}


class Dialogue:
    """Its length is uniform between `max_turns / 5` and `max_turns`. The task and the replies seed all its draws."""

    def __init__(self, vocab_size: int, max_turns: int) -> None:
        self._vocab_size, self.max_turns = vocab_size, max_turns

    def reset(self, *, seed: int) -> tuple[str, dict[str, Any]]:
        self._history, self._turn = str(seed), 0
        return self._observation(random.Random(self._history)), {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self._history, self._turn = self._history + reply, self._turn + 1
        rng = random.Random(self._history)
        ends = 5 * self._turn >= self.max_turns and rng.randint(self._turn, self.max_turns) == self._turn
        return self._observation(rng), rng.random(), ends, False, {}

    def _observation(self, rng: random.Random) -> str:
        return json.dumps(rng.choices(range(self._vocab_size), k=rng.randint(*OBSERVATION_TOKENS)))
