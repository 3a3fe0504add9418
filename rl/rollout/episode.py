"""One text episode while it runs: its context, its record so far, and when it ends."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from esopt.models.hf.messages import Observation, Tools
from esopt.models.sampler.scheduler import Reply, Row
from esopt.rl.config import EnvConfig
from esopt.rl.envs.pool import Failure
from esopt.rl.envs.protocol import Opening, Rules, Transition
from esopt.rl.envs.skills.skill_reads import Read
from esopt.rl.rollout import engine, reply_format
from esopt.rl.trajectory import Outcome, Trajectory, inferred_success


class Codec(Protocol):
    """The part of `Chat` that turns a dialogue into ids and back."""

    def opening(
        self, observation: Observation, system_prompt: str | None, reply_prefix: str, tools: Tools
    ) -> list[int]: ...

    def continuation(
        self, last_token: int, observation: Observation, system_prompt: str | None, reply_prefix: str
    ) -> list[int]: ...

    def reply_text(self, context: list[int], reply: list[int]) -> str: ...


def reply_tokens(codec: Codec, context: list[int], reply: list[int], text: str, span: reply_format.Span) -> range:
    """The tokens of the sampled `reply` that overlap a `span` of its `text`, which begins with the reply prefix."""
    prefix = text.removesuffix(codec.reply_text(context, reply))
    return reply_format.overlapping_tokens(lambda n: prefix + codec.reply_text(context, reply[:n]), len(reply), span)


class Episode:
    def __init__(self, seed: int, codec: Codec, rules: Rules, max_context: int) -> None:
        self.seed = seed
        self.context: list[int] = []  # What the model reads before its next reply.
        self.outcome: Outcome | None = None
        self.observations: list[Observation] = []
        self.replies: list[str] = []
        self.system_prompt = rules.system_prompt
        self.tools: Tools = ()
        self._codec, self._rules, self._max_context = codec, rules, max_context
        self._tokens: list[tuple[int, float, bool, int, int]] = []  # id, logprob, is action, turn, position
        self._rewards: list[float] = []
        self._reads: tuple[Read, ...] | None = None
        self._invalid_turns: list[int] = []
        self._last_reply = range(0)  # Among the action tokens.
        self._cut_replies = 0
        self._out_of_context = False
        self._success: bool | None = None
        self._error: str | None = None
        self._info: dict[str, float] = {}
        self._row = None

    def begin(self, opening: Opening) -> None:
        if opening.system_prompt:
            self.system_prompt = "\n\n".join(filter(None, (opening.system_prompt, self.system_prompt)))
        self.observations.append(opening.observation)
        self._info, self._row, self.tools = dict(opening.info), opening.row, opening.tools
        self._prompt(opening.observation)

    @property
    def turn(self) -> int:
        return len(self._rewards)

    def record_reply(self, reply: Reply) -> str:
        """Returns the text that the environment gets."""
        text = self._rules.reply_prefix + self._codec.reply_text(self.context, reply.tokens)
        self._append(reply.tokens, reply.logprobs)
        self._last_reply = range(self._last_reply.stop, self._last_reply.stop + len(reply.tokens))
        self._out_of_context = not reply.stopped and len(self.context) == self._max_context
        return self.record_text(text, reply.stopped)

    def record_text(self, text: str, stopped: bool) -> str:
        """Like `record_reply`, for a reply that came without token ids."""
        self.replies.append(text)
        self._cut_replies += not stopped
        return "" if self._rules.drops_cut_replies and not stopped else text

    def advance(self, transition: Transition) -> None:
        self.observations.append(transition.observation)
        if transition.is_invalid:
            self._invalid_turns.append(self.turn)
        self._rewards.append(transition.reward)
        self._success = transition.success
        self._info.update(transition.info)
        if transition.reads is not None:
            self._reads = (*(self._reads or ()), *map(self._in_tokens, transition.reads))
        if self._out_of_context:
            self.outcome = "context_limit"
        elif transition.terminated:
            self.outcome = "terminated"
        elif transition.truncated:
            self.outcome = "env_truncated"
        elif self.turn >= self._rules.turn_limit:
            self.outcome = "turn_limit" if self._rules.max_turns else "default_turn_limit"
        else:
            self._prompt(transition.observation)

    def fail(self, error: str) -> None:
        self.outcome, self._error = "error", error

    def _in_tokens(self, read: Read) -> Read:
        text, length = self.replies[-1], len(self._last_reply)
        call, name = (
            reply_tokens(self._codec, self.context[:-length], self.context[-length:], text, (span.start, span.stop))
            for span in (read.call, read.name)
        )
        call_stop = call.stop if text[read.call.stop :].strip() else length  # With the end token, if it ends the turn.
        return Read(read.role, self._last_reply[call.start : call_stop], self._last_reply[name.start : name.stop])

    def _prompt(self, observation: Observation) -> None:
        rules = self._rules
        if rules.context == "fresh" or not self.context:
            self.context = []
            ids = self._codec.opening(observation, self.system_prompt, rules.reply_prefix, self.tools)
        else:
            ids = self._codec.continuation(self.context[-1], observation, self.system_prompt, rules.reply_prefix)
        if len(self.context) + len(ids) >= self._max_context:
            self.outcome = "context_limit"
        else:
            self._append(ids)

    def _append(self, ids: list[int], logprobs: list[float] | None = None) -> None:
        turn, start = len(self.replies), len(self.context)
        self._tokens += [
            (token, logprobs[index] if logprobs else 0.0, logprobs is not None, turn, start + index)
            for index, token in enumerate(ids)
        ]
        self.context = self.context + ids

    def trajectory(self) -> Trajectory:
        assert self.outcome is not None
        table = np.array(self._tokens, dtype="i4, f4, ?, i4, i4")
        tokens, logprobs, action_mask, turns, positions = (table[name].copy() for name in table.dtype.names or ())
        return Trajectory(
            task_seed=self.seed,
            tokens=tokens,
            tags=np.zeros((len(tokens), 0), np.int32),
            logprobs=logprobs,
            action_mask=action_mask,
            turns=turns,
            positions=positions,
            rewards=np.array(self._rewards, np.float64),
            observations=tuple(self.observations),
            replies=tuple(self.replies),
            cut_replies=self._cut_replies,
            success=inferred_success(self._rewards) if self._success is None else self._success,
            outcome=self.outcome,
            error=self._error,
            is_success_stated=self._success is not None,
            system_prompt=self.system_prompt,
            tools=self.tools,
            reads=self._reads,
            invalid_turns=tuple(self._invalid_turns),
            info=self._info,
            row=self._row,
        )


def deliver(
    results: Mapping[Row, Opening | Transition | Failure], episodes: Mapping[Row, Episode], config: EnvConfig
) -> None:
    """Gives each episode what its environment returned from a reset or a step."""
    for row, result in results.items():
        if isinstance(result, Failure):
            episodes[row].fail(engine.exclusion(config, episodes[row].seed, result.cause))
        elif isinstance(result, Opening):
            episodes[row].begin(result)
        else:
            episodes[row].advance(result)
