"""What a text environment is, and the checks on what one returns."""

import dataclasses
import math
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from esopt.core import awaiting
from esopt.core.options import Options, option
from esopt.models.hf import messages
from esopt.models.hf.messages import Observation
from esopt.rl.envs.skills.skill_reads import Read

READS = "esopt/skill_reads"  # A key of a step's info.
SYSTEM = "esopt/system_prompt"  # A key of the info of `reset`.
ROW = "esopt/row"  # Another, for `rollout.grading`.
TOOLS = "esopt/tools"  # Another, for the tools' JSON schemas.
INVALID = "invalid_action"  # A key of a step's info.
_OUTCOMES = ("success", "is_success", INVALID)
_DEFAULT_TURNS = 50


class TextEnv(Protocol):
    """Gymnasium's signatures, over text. An instance plays many episodes, one after another.

    An observation is a string or a list of chat messages, and the methods may be async. It may also have `close()` and
    any of the attributes in `Rules`.
    """

    def reset(self, *, seed: int) -> tuple[Observation, Mapping[str, Any]]: ...

    def step(self, reply: str) -> tuple[Observation, float, bool, bool, Mapping[str, Any]]: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rules(Options):
    """An environment's optional attributes."""

    context: str = option("dialogue", "The whole dialogue, or a fresh prompt each turn.", choices=("dialogue", "fresh"))
    system_prompt: str | None = option(None, "Unset: whatever the chat template does by itself.")
    reply_prefix: str = option("", "Begins every reply; the model writes the rest.")
    stop_strings: tuple[str, ...] = option((), "A reply ends with the token that completes one of these.")
    max_new_tokens: int = option(64, "Longest reply, unless the config says otherwise.", at_least=1)
    drops_cut_replies: bool = option(False, "A reply that ran into a token limit reaches `step` as an empty one.")
    max_turns: int | None = option(None, "Turns before truncation, unless the config says otherwise.", at_least=1)
    num_tasks: int | None = option(None, "How many different tasks there are; caps eval_tasks.", at_least=1)
    task_keys: Collection = option((), "Something hashable for each task, to find those in both splits.")
    keys_follow_seeds: bool = option(False, "A seed plays the task of task_keys[seed % num_tasks].")
    is_shuffled: bool = option(False, "The tasks are in random order, so the first ones are a fair sample.")
    uses_global_random: bool | None = option(None, "Of random or numpy.random. Unset: it is watched for.")
    max_instances: int | None = option(None, "Caps the default rollout.chunk_size, if instances cost much.", at_least=1)
    _tool_turns: int = option(0, "Turns for tool calls, on top of the others.")

    @property
    def turn_limit(self) -> int:
        return (self.max_turns or _DEFAULT_TURNS) + self._tool_turns

    @classmethod
    def of(cls, env: object) -> "Rules":
        given = {field.name: getattr(env, field.name, None) for field in dataclasses.fields(cls)}
        stops = given["stop_strings"]
        if isinstance(stops, str | list | tuple | set | frozenset):
            given["stop_strings"] = tuple(stop for stop in ([stops] if isinstance(stops, str) else stops) if stop != "")
        if isinstance(keys := given["task_keys"], Iterable):
            given["task_keys"] = keys = tuple(keys) if isinstance(keys, Sequence | np.ndarray) else frozenset(keys)
            hash(next(iter(keys), None))  # Here a failure is reported as the environment's.
        plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()}
        return cls(**{name: value for name, value in plain.items() if value is not None})


class Opening(NamedTuple):
    observation: Observation
    system_prompt: str | None = None  # Set if this task has its own.
    info: tuple[tuple[str, float], ...] = ()
    row: Any = None
    tools: tuple[Mapping[str, Any], ...] = ()


class Transition(NamedTuple):
    observation: Observation
    reward: float
    terminated: bool
    truncated: bool
    success: bool | None  # None if the environment does not say.
    reads: tuple[Read, ...] | None = None  # None where there are no skills.
    info: tuple[tuple[str, float], ...] = ()
    is_invalid: bool = False


class ProtocolError(Exception):
    """The message completes the sentence "The environment ..."."""


def checked_reset(env: TextEnv, seed: int) -> tuple[Observation, Any]:
    result = awaiting.result(env.reset(seed=seed))
    if not (isinstance(result, tuple | list) and len(result) == 2) or isinstance(result[0], Mapping):
        raise ProtocolError(f"returned {reprlib.repr(result)} from reset, where (text, info) is needed")
    return _checked_observation(result[0], is_last=False), result[1]


def checked_opening(env: TextEnv, seed: int) -> Opening:
    observation, info = checked_reset(env, seed)
    info = info if isinstance(info, Mapping) else {}
    return Opening(observation, info.get(SYSTEM), tuple(numbers_in(info).items()), info.get(ROW), info.get(TOOLS, ()))


def checked_step(env: TextEnv, reply: str) -> Transition:
    result = awaiting.result(env.step(reply))
    if not (isinstance(result, tuple | list) and len(result) == 5):
        raise ProtocolError(
            f"returned {reprlib.repr(result)} from step, where (text, reward, terminated, truncated, info) is needed"
        )
    observation, reward, terminated, truncated, info = result
    observation = _checked_observation(observation, is_last=bool(terminated or truncated))
    if not is_finite(reward):
        raise ProtocolError(
            f"returned the reward {reprlib.repr(reward)}, which is not a finite number below 1e30 in size"
        )
    info = info if isinstance(info, Mapping) else {}
    success, reads = info.get("success", info.get("is_success")), info.get(READS)
    if success is not None and success not in (False, True):
        raise ProtocolError(f"returned the success {reprlib.repr(success)}, which is not True or False")
    success = None if success is None else bool(success)
    details = success, reads, tuple(numbers_in(info).items()), bool(info.get(INVALID))
    return Transition(observation, float(reward), bool(terminated), bool(truncated), *details)


def _checked_observation(observation: Any, is_last: bool) -> Observation:
    if isinstance(observation, str) or (observation is None and is_last):
        return observation or ""
    try:
        checked = messages.checked(observation)
    except messages.MessageError as error:
        raise ProtocolError(f"returned as its observation {error}") from error
    if not is_last and (not checked or checked[-1]["role"] == "assistant"):
        raise ProtocolError("returned messages that do not end with one for the model to reply to")
    return checked


def numbers_in(info: Mapping[Any, Any]) -> dict[str, float]:
    """The finite numbers and flags of `info` and of the dictionaries directly in it, apart from the outcomes."""
    flat = {str(name): value for name, value in info.items() if name not in _OUTCOMES}
    for name, value in info.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}/{inner}": number for inner, number in value.items()}
    return {name: float(value) for name, value in flat.items() if getattr(value, "ndim", 0) == 0 and is_finite(value)}


def close(env: object) -> None:
    awaiting.result(getattr(env, "close", lambda: None)())


def is_finite(reward: Any) -> bool:
    try:
        return math.isfinite(reward) and abs(float(reward)) < 1e30  # Sums must stay finite in float32 too.
    except (TypeError, ValueError, OverflowError):
        return False
