"""The generation that every side of `esopt bench es` computes."""

import dataclasses
import zlib
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class Workload:
    model: str
    members: int = 16
    tasks: int = 4
    prompt_tokens: int = 32
    new_tokens: int = 32

    def prompts(self, vocab_size: int) -> np.ndarray:
        """[tasks, prompt_tokens] random ids. The first ones differ, so there is no prefix to share."""
        ids = np.random.default_rng(0).integers(vocab_size, size=(self.tasks, self.prompt_tokens))
        ids[:, 0] = np.arange(self.tasks)
        return ids

    @property
    def generated_tokens(self) -> int:
        return self.members * self.tasks * self.new_tokens


def reward(reply: Sequence[int]) -> float:
    """Arbitrary, but it depends on the reply, so that rewards differ and the update is really made."""
    return zlib.crc32(np.array(reply, np.int64).tobytes()) / 2**32
