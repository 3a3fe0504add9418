"""Plays text episodes with an endpoint as the agent."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from esopt.distributed import multihost
from esopt.models.config import SamplingConfig
from esopt.models.hf import messages
from esopt.prompts.backends import endpoint
from esopt.prompts.backends.endpoint import Endpoint, Messages
from esopt.prompts.writer import Completion
from esopt.rl.envs.pool import EnvPool
from esopt.rl.envs.protocol import Rules
from esopt.rl.rollout import engine, grading, instructions
from esopt.rl.rollout.episode import Episode, deliver
from esopt.rl.trajectory import Trajectory


class _NoIds:
    """The codec for an endpoint, which gives no token ids."""

    def opening(self, *_: Any) -> list[int]:
        return []

    continuation = opening

    def reply_text(self, *_: Any) -> str:
        return ""


@dataclasses.dataclass(frozen=True)
class RemoteEngine:
    endpoint: Endpoint
    pool: EnvPool
    sampling: SamplingConfig
    chunk_size: int
    check_stop: Callable[[], None] = lambda: None
    document: str = ""
    is_part: bool = False  # As in `TextEngine`.

    @property
    def num_tasks(self) -> int | None:
        return self.pool.rules.num_tasks

    def run(
        self, population: engine.Population, seeds: engine.Tasks, key: jax.Array, rollouts: int = 1
    ) -> list[list[Trajectory]]:
        rows = np.repeat(seeds, rollouts).tolist()
        chunks = [rows[first : first + self.chunk_size] for first in range(0, len(rows), self.chunk_size)]
        played = multihost.on_process_zero(lambda: list(itertools.chain(*map(self._play, chunks))))
        (played,) = grading.graded([played], self.pool.config, self.check_stop, is_shared=True)
        if not self.is_part:
            engine.check_any_scored(played)
        return [played]

    def _play(self, seeds: Sequence[int]) -> list[Trajectory]:
        rules = instructions.added_to(self.pool.rules, self.document)
        episodes = {(0, row): Episode(seed, _NoIds(), rules, max_context=1) for row, seed in enumerate(seeds)}
        tokens = {slot: np.zeros(2, int) for slot in episodes}
        # The endpoint writes the reply prefix itself, in at most a token a byte.
        longest = (self.sampling.max_new_tokens or rules.max_new_tokens) + len(rules.reply_prefix.encode())
        options = {"temperature": self.sampling.temperature, "top_p": self.sampling.top_p, "max_tokens": longest}

        openings = self.pool.reset({slot: episode.seed for slot, episode in episodes.items()})
        self.check_stop()
        deliver(openings, episodes, self.pool.config)
        while running := {slot: episode for slot, episode in episodes.items() if episode.outcome is None}:
            chats, texts = [_messages(episode, rules) for episode in running.values()], {}
            for slot, reply in zip(running, self.endpoint.chat(chats, options, self.check_stop), strict=True):
                if isinstance(reply, endpoint.Failure):
                    running[slot].fail(f"The endpoint {reply.cause}.")
                    continue
                tokens[slot] += reply.prompt_tokens, reply.generated_tokens
                texts[slot] = running[slot].record_text(*_as_sampled(reply, rules))
            transitions = self.pool.step(texts)
            self.check_stop()
            deliver(transitions, episodes, self.pool.config)
        return [
            dataclasses.replace(episode.trajectory(), remote_tokens=tuple(tokens[slot].tolist()))
            for slot, episode in episodes.items()
        ]


def _messages(episode: Episode, rules: Rules) -> Messages:
    beginning = f'Begin every reply with "{rules.reply_prefix}".' if rules.reply_prefix else None
    system = "\n\n".join(filter(None, (episode.system_prompt, messages.tools_prompt(episode.tools), beginning)))
    turns: list[messages.Message] = []
    if rules.context == "dialogue":
        for observation, reply in zip(episode.observations, episode.replies, strict=False):
            turns += [*messages.as_messages(observation), {"role": "assistant", "content": reply}]
    turns += messages.as_messages(episode.observations[-1])
    # An endpoint refuses a tool's message unless it answers a call that the endpoint parsed.
    return [
        {"role": "user" if turn["role"] == "tool" else turn["role"], "content": turn["content"]}
        for turn in messages.with_system(turns, system or None)
    ]


def _as_sampled(reply: Completion, rules: Rules) -> tuple[str, bool]:
    """The text with the reply prefix, through the first stop string. An endpoint's `stop` would omit that string."""
    prefix, text = rules.reply_prefix, reply.text
    if prefix.strip() and text.lstrip().startswith(prefix.strip()):
        text = text.lstrip().removeprefix(prefix.strip()).removeprefix(prefix[len(prefix.rstrip()) :])
    ends = [place + len(stop) for stop in rules.stop_strings if (place := text.find(stop)) >= 0]
    return prefix + text[: min(ends, default=None)], reply.finished or bool(ends)
