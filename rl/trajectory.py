"""The record of one episode, and the metrics of many."""

import collections
import dataclasses
import math
import statistics
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from esopt.models.hf.messages import Observation, Tools, as_text
from esopt.rl import ties
from esopt.rl.envs.skills import skill_reads

Outcome = Literal["terminated", "env_truncated", "turn_limit", "default_turn_limit", "context_limit", "error"]

_NOTHING = np.zeros(0, np.int32)
_NO_TOKENS: dict[str, Any] = {
    "tokens": _NOTHING,
    "tags": _NOTHING.reshape(0, 0),
    "logprobs": _NOTHING.astype(np.float32),
    "action_mask": _NOTHING.astype(bool),
    "turns": _NOTHING,
    "positions": _NOTHING,
}


class Summary(NamedTuple):
    """What other replicas get in place of an episode's tokens, texts and rewards. It has a fixed size."""

    reward: float
    reward_size: float
    turns: int
    replies: int
    action_tokens: int
    logprob: float
    worst_turns_logprob: float
    opening: int | None
    first_action: int
    actions: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trajectory:
    """Axes: L tokens, F tags, N turns. The ids are those that the model read and sampled, never a re-tokenisation."""

    task_seed: int
    tokens: np.ndarray  # [L] int32
    tags: np.ndarray  # [L, F] int32, -1 for none. Only device environments have any.
    logprobs: np.ndarray  # [L] float32, as sampled, or at temperature 1 if greedy; 0 off the actions.
    action_mask: np.ndarray  # [L] bool, True where the model wrote the token, its stop token included.
    turns: np.ndarray  # [L] int32, the turn of each token.
    positions: np.ndarray  # [L] int32, the place in its context; back to 0 where a fresh prompt begins.
    rewards: np.ndarray  # [N] float64
    observations: tuple[Observation, ...]  # Before each reply, and the last. On the device, only in transcripts.
    replies: tuple[str, ...]
    cut_replies: int  # Replies that ran into a token limit.
    success: bool | None  # None if the environment does not say, and its reward is not a plain 0 or 1.
    outcome: Outcome
    error: str | None  # Why the episode is excluded.
    is_success_stated: bool = True  # By the environment.
    system_prompt: str | None = None
    tools: Tools = ()
    reads: tuple[skill_reads.Read, ...] | None = None  # None where there are no skills.
    invalid_turns: tuple[int, ...] = ()  # Those whose action the environment refused.
    info: Mapping[str, float] = dataclasses.field(default_factory=dict)  # The last of each number in its `info`s.
    part: str | None = None  # Its environment's name in env.mix.
    row: Any = None  # Of the task's file, until `rollout.grading` has used it.
    remote_tokens: tuple[int, int] | None = None  # How many an endpoint read and wrote. It gives no ids.
    # Set if another replica played the episode. The arrays and texts above are then empty; see `engine.collect`.
    foreign: Summary | None = None

    @property
    def total_reward(self) -> float:
        """NaN for an excluded episode."""
        if self.error:
            return math.nan
        return self.foreign.reward if self.foreign else math.fsum(self.rewards.tolist())

    @property
    def reward_size(self) -> float:
        """The sum of its rewards' absolute values, which sets the rounding error of `total_reward`."""
        return self.foreign.reward_size if self.foreign else sum(map(abs, self.rewards.tolist()))

    @property
    def num_turns(self) -> int:
        return self.foreign.turns if self.foreign else len(self.rewards)

    @property
    def num_replies(self) -> int:
        return self.foreign.replies if self.foreign else len(self.replies)

    @property
    def num_action_tokens(self) -> int:
        return self.foreign.action_tokens if self.foreign else int(np.count_nonzero(self.action_mask))

    @property
    def total_logprob(self) -> float:
        return self.foreign.logprob if self.foreign else float(self.logprobs[self.action_mask].sum())

    @property
    def worst_turns_logprob(self) -> float:
        """Of the replies that earned its lowest reward, and so are the likeliest to blame for a failure."""
        if self.foreign:
            return self.foreign.worst_turns_logprob
        worst = np.flatnonzero(self.rewards == self.rewards.min(initial=math.inf))
        return float(self.logprobs[self.action_mask & np.isin(self.turns, worst)].sum())

    @property
    def opening_checksum(self) -> int | None:
        """Of the first observation, if that is text."""
        if self.foreign:
            return self.foreign.opening
        return zlib.crc32(as_text(self.observations[0]).encode(errors="replace")) if self.observations else None

    @property
    def first_action(self) -> int:
        """The first token that the model wrote, or -1."""
        return self.foreign.first_action if self.foreign else int(next(iter(self.tokens[self.action_mask]), -1))

    @property
    def actions_checksum(self) -> int:
        return self.foreign.actions if self.foreign else zlib.crc32(self.tokens[self.action_mask].tobytes())

    def for_other_replicas(self) -> "Trajectory":
        summary = Summary(
            reward=self.total_reward,
            reward_size=self.reward_size,
            turns=self.num_turns,
            replies=self.num_replies,
            action_tokens=self.num_action_tokens,
            logprob=self.total_logprob,
            worst_turns_logprob=self.worst_turns_logprob,
            opening=self.opening_checksum,
            first_action=self.first_action,
            actions=self.actions_checksum,
        )
        no_texts: dict[str, Any] = {"observations": (), "replies": (), "row": None, "tools": (), "invalid_turns": ()}
        return dataclasses.replace(self, **_NO_TOKENS, **no_texts, rewards=_NOTHING, foreign=summary)


Groups = list[list[Trajectory]]  # By task and then by rollout, or by member and then by task.


def inferred_success(rewards: Sequence[float]) -> bool | None:
    """A single final reward of 1 is a win, and no reward at all is a loss. Anything else counts as shaped."""
    *earlier, last = rewards or [0.0]
    return None if any(earlier) or last not in (0, 1) else last == 1


def single_turn(seed: int, prompt: str, program: str, reward: float, failure: str | None) -> Trajectory:
    """The episode of a `program`, which has no ids. It succeeds if it is valid."""
    return Trajectory(
        task_seed=seed,
        **_NO_TOKENS,
        rewards=np.array([reward], np.float64),
        observations=(prompt, f"The program {failure or 'is valid'}."),
        replies=(program,),
        cut_replies=0,
        success=failure is None,
        outcome="terminated",
        error=None,
    )


class Turn(NamedTuple):
    start: int  # Of its context in the trajectory. The turns of a dialogue share it.
    context: np.ndarray  # [., 1 + F], the ids and tags that the model had read before it replied.
    reply: list[int]


def split_turns(episode: Trajectory) -> list[Turn]:
    tagged, actions = np.column_stack([episode.tokens, episode.tags]), np.flatnonzero(episode.action_mask)
    _, firsts, lengths = np.unique(episode.turns[actions], return_index=True, return_counts=True)
    turns = []
    for first, length in zip(actions[firsts].tolist(), lengths.tolist(), strict=True):
        start = first - int(episode.positions[first])
        turns.append(Turn(start, tagged[start:first], episode.tokens[first : first + length].tolist()))
    return turns


def returns(groups: Sequence[Sequence[Trajectory]]) -> np.ndarray:
    """The summed rewards of `groups`, as [groups, episodes]. Ties are exactly equal, and an excluded episode is NaN."""
    totals = np.array([[episode.total_reward for episode in group] for group in groups])
    return ties.merged(totals, np.array([[episode.reward_size for episode in group] for group in groups]))


def has_skills(trajectories: Sequence[Trajectory]) -> bool:
    return any(episode.reads is not None for episode in trajectories)


def summarise(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """Means and counts over the episodes. A failed one is unsolved, and earns 0 or the lowest of the others' rewards.

    `success` is left out if the rewards are shaped and the environment does not report it. Each part of a mix also
    has its own metrics, under `env/NAME/`.
    """
    metrics = _summary(trajectories)
    for part in sorted({episode.part for episode in trajectories if episode.part and not episode.error}):
        own = _summary([episode for episode in trajectories if episode.part == part])
        metrics |= {f"env/{part}/{name}": value for name, value in own.items()}
        if "success" not in own:
            metrics.pop("success", None)
    return metrics


def _summary(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    scored = [episode for episode in trajectories if not episode.error]
    outcomes, rewards = [episode.outcome for episode in trajectories], [episode.total_reward for episode in scored]
    remote = [episode.remote_tokens for episode in trajectories if episode.remote_tokens]
    sampled = sum(episode.num_action_tokens for episode in trajectories)
    success = sum(bool(episode.success) for episode in scored) / len(trajectories)
    knows_success = any(episode.is_success_stated for episode in scored) or all(
        episode.success is not None for episode in scored
    )
    return {
        **({"success": success} if knows_success else {}),
        "reward": statistics.fmean(rewards + [min(0, *rewards)] * (len(trajectories) - len(scored))),
        "turns": statistics.fmean(episode.num_turns for episode in scored),
        "episodes": len(trajectories),
        "generated_tokens": sampled + sum(written for _, written in remote),
        **({"prompt_tokens": sum(read for read, _ in remote)} if remote else {}),
        "truncations": sum(outcome not in ("terminated", "error") for outcome in outcomes),
        "context_truncations": outcomes.count("context_limit"),
        "turn_truncations": outcomes.count("default_turn_limit"),
        "cut_replies": sum(episode.cut_replies for episode in trajectories),
        "env_errors": outcomes.count("error"),
        **(skill_reads.summarise([episode.reads or () for episode in scored]) if has_skills(scored) else {}),
        **_mean_info(scored),
    }


def _mean_info(episodes: Sequence[Trajectory]) -> dict[str, float]:
    """Each number is averaged over the episodes that have it."""
    by_name = collections.defaultdict(list)
    for episode in episodes:
        for name, value in episode.info.items():
            by_name[f"info/{name}"].append(value)
    return {name: statistics.fmean(values) for name, values in by_name.items()}
