"""Runs the tool calls of any text environment's agent, and returns their results as tool messages."""

import collections
import concurrent.futures
import functools
import json
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from absl import logging

from esopt.core import awaiting, user_code
from esopt.core.errors import UserError
from esopt.models.hf import messages
from esopt.models.hf.messages import Message, Observation
from esopt.rl.config import SANDBOX_TOOLS, EnvConfig
from esopt.rl.envs import protocol
from esopt.rl.envs.instance import Instance
from esopt.rl.envs.protocol import Rules, TextEnv
from esopt.rl.envs.skills.skill_reads import READ_SKILL, Read
from esopt.rl.envs.tools import calls, tool
from esopt.rl.envs.tools.calls import Call
from esopt.rl.envs.tools.sandbox import Sandbox
from esopt.rl.envs.tools.shell import SandboxTools

_COUNTS = ("calls", "malformed", "unknown", "raised", "timed_out", "over_limit")
_REPLY_TOKENS = 512
_SHORTEST_CALL = 32  # Tokens.
_POLL_SECONDS, _STOP_SECONDS = 0.1, 0.5
_SHARE_OF_TIMEOUT = 0.9  # Of env.timeout, for all the calls of one turn.

Step = tuple[Observation, float, bool, bool, Mapping[str, Any]]


def factory(make: Callable[[], TextEnv], config: EnvConfig, sandbox: Sandbox | None) -> Callable[[], TextEnv]:
    """Wraps the environments in `WithTools` if the config gives tools, or if the first one has any."""
    has_tools = bool(config.tools)

    def made() -> TextEnv:
        nonlocal has_tools
        if not has_tools:
            if not tool.listed(env := make()):
                return env
            has_tools = True
            protocol.close(env)  # It must be made on the thread that runs its tools.
        return WithTools(make, config, sandbox)

    return made


class WithTools:
    """A reply with calls is answered here. Any other reply goes to the inner environment's `step`.

    That environment and its tools share a second thread. If a tool blocks it, the episode ends on another thread, and
    the next one gets a new environment.
    """

    def __init__(self, make: Callable[[], TextEnv], config: EnvConfig, sandbox: Sandbox | None) -> None:
        self._make, self._config, self._sandboxed = make, config, sandbox and SandboxTools(sandbox)
        self._start()
        self._rules = rules = self._on_thread(Rules.of)
        vars(self).update(vars(rules))  # The inner environment's attributes, but for those set below.
        self._inner_turns = config.max_turns or rules.max_turns
        self._tool_turns = config.tool_turns
        self.max_new_tokens = getattr(self._env, "max_new_tokens", None) or _REPLY_TOKENS
        self._counts_reads = hasattr(self._env, "role_of_skill")
        if rules.reply_prefix.strip() not in ("", "<think>") or self.max_new_tokens < _SHORTEST_CALL:
            warning = "The environment's reply_prefix or max_new_tokens may leave the model no way to call a tool."
            logging.log_first_n(logging.WARNING, warning, 1)

    def _start(self) -> None:
        self._instance, self._has_moved = Instance(self._make), False
        self._env = self._on_thread(lambda env: env)
        named = [
            getattr(self._sandboxed, name) if name in SANDBOX_TOOLS else _load(name)
            for name in self._config.tools
            if name != READ_SKILL  # `WithSkills` lists it.
        ]
        made = [tool.make(given, self._env) for given in (*tool.listed(self._env), *named)]
        self._tools = {each.schema["name"]: each for each in made}
        if len(self._tools) < len(made):
            raise UserError("Two tools have the same name. Rename one, or remove it from env.tools.")
        self._schemas = tuple({"type": "function", "function": each.schema} for each in made)

    def reset(self, *, seed: int) -> tuple[Observation, Mapping[str, Any]]:
        if self._has_moved:  # The tool may still wake up, and change the old one.
            self._instance.close()
            self._start()
        self._context, info = self._on_thread(functools.partial(protocol.checked_reset, seed=seed))
        self._counts, self._turns, self._turns_with_calls = collections.Counter(dict.fromkeys(_COUNTS, 0)), 0, 0
        self._success: bool | None = None
        if self._sandboxed:
            self._sandboxed.reset()
        given = info if isinstance(info, Mapping) else {}
        return self._context, {**given, protocol.TOOLS: self._schemas, "tools": dict(self._counts)}

    def step(self, reply: str) -> Step:
        made = calls.parse(reply)
        if made and self._turns_with_calls < self._tool_turns:
            return self._answer(reply, made)
        self._counts["over_limit"] += len(made)
        result = self._on_thread(functools.partial(protocol.checked_step, reply=reply))
        self._context, self._success, self._turns = result.observation, result.success, self._turns + 1
        truncated = result.truncated or self._turns == self._inner_turns
        return result.observation, result.reward, result.terminated, truncated, dict(result.info) | self._info(())

    def close(self) -> None:
        self._instance.close()
        self._instance.thread.join(self._config.timeout)

    def _info(self, reads: Sequence[Read]) -> dict[str, Any]:
        info = {"success": self._success, "tools": dict(self._counts)}
        return info | ({protocol.READS: tuple(reads)} if self._counts_reads else {})

    def _answer(self, reply: str, made: Sequence[Call]) -> Step:
        self._turns_with_calls += 1
        deadline = time.monotonic() + _SHARE_OF_TIMEOUT * self._config.timeout
        results: list[Message] = []
        for call in made:
            self._counts["calls"] += 1
            # Mistral's template takes only ids of nine characters.
            call_id = call.id if call.id and len(call.id) == 9 else f"{self._counts['calls']:09}"
            content = self._run(call, min(self._config.tool_timeout, deadline - time.monotonic()))
            results.append({"role": "tool", "name": call.name, "tool_call_id": call_id, "content": content})
        if self._turns_with_calls == self._tool_turns:
            results[-1] = {**results[-1], "content": f"{results[-1]['content']}\n\nNo more tools can be called."}
        reads = [self._read(reply, call) for call in made if self._counts_reads and call.name == READ_SKILL]
        if self._rules.context == "fresh":  # Nothing else would show the model its question and its call.
            results = [*messages.as_messages(self._context), {"role": "assistant", "content": reply}, *results]
            self._context = tuple(results)
        return tuple(results), 0.0, False, False, self._info(reads)

    def _run(self, call: Call, seconds: float) -> str:
        """The tool's result as text, or what went wrong."""
        if call.fault:
            return self._error("malformed", f"The call cannot be read: {call.fault}.")
        if call.name not in self._tools:
            return self._error("unknown", f"There is no tool {call.name!r:.80}, only {', '.join(self._tools)}.")
        called = self._tools[call.name]
        try:
            arguments = called.arguments_of(call)
        except ValueError as error:
            return self._error("malformed", f"Wrong arguments for {call.name}. {error}.")
        if seconds <= 0:
            return self._error("timed_out", f"{call.name} was not run, since the earlier calls took too long.")
        future = self._instance.submit(lambda _: _as_text(awaiting.result(called.run(**arguments))))
        if concurrent.futures.wait([future], seconds).not_done:
            self._stop(future)
            return self._error("timed_out", f"{call.name} did not finish in time.")
        if raised := future.exception():
            return self._error("raised", f"{call.name} raised {type(raised).__name__}: {raised}")
        return future.result()

    def _stop(self, call: concurrent.futures.Future) -> None:
        self._instance.interrupt()
        concurrent.futures.wait([call], _STOP_SECONDS)
        if not (call.done() and isinstance(call.exception(), SystemExit)):
            self._instance.abandon()
            self._instance, self._has_moved = Instance(functools.partial(lambda env: env, self._env)), True
            self._on_thread(id)  # So that it has the environment to close.

    def _error(self, count: str, message: str) -> str:
        self._counts[count] += 1
        return f"Error: {message}"

    def _read(self, reply: str, call: Call) -> Read:
        name = str(call.arguments.get("name", ""))
        start = reply.rfind(name, call.span.start, call.span.stop)
        spelt = range(start, start + len(name)) if start >= 0 else range(call.span.start, call.span.start)
        return Read(self._env.role_of_skill(name), call.span, spelt)

    def _on_thread(self, job: Callable[[Any], Any]) -> Any:
        future = self._instance.submit(job)
        try:
            while not future.done():  # In short waits, so that the pool can interrupt this thread.
                concurrent.futures.wait([future], _POLL_SECONDS)
        except SystemExit:
            self._instance.interrupt()
            raise
        return future.result()


def _load(address: str) -> Any:
    if ":" not in address:
        known = ", ".join((*SANDBOX_TOOLS, READ_SKILL))
        raise UserError(f"Unknown tool {address!r}. Set env.tools to {known} or FILE.py:function.")
    return user_code.load(address)


def _as_text(result: Any) -> str:
    import pydantic_core

    if isinstance(result, str):
        return result
    plain = pydantic_core.to_jsonable_python(result, fallback=lambda value: getattr(value, "tolist", value.__str__)())
    return json.dumps(plain, ensure_ascii=False)
