"""Steps many environments at once, each under a time limit.

Every instance lives on a thread of its own, since browsers and databases must stay on the thread that
opened them. The threads are daemons: one that hangs cannot be killed, but does not keep the process alive.
"""

import collections
import concurrent.futures
import ctypes
import dataclasses
import functools
import queue
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

from absl import logging

from esopt.models.errors import UserError
from esopt.rl import user_code
from esopt.rl.config import EnvConfig
from esopt.rl.envs import protocol
from esopt.rl.envs.protocol import Rules, TextEnv, Transition

Slot = TypeVar("Slot", bound=Hashable)
T = TypeVar("T")

_CLOSE_SECONDS = 5.0


class Failure(NamedTuple):
    cause: str  # Completes the sentence "The environment ...".
    message: str | None = None  # The environment's own words, if it raised a UserError.


class _Worker:
    """One environment, made on first use, and the thread that it lives on."""

    def __init__(self, make: Callable[[], TextEnv]) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[TextEnv], Any], concurrent.futures.Future] | None] = (
            queue.SimpleQueue()
        )
        self.thread = threading.Thread(target=self._serve, args=(make,), daemon=True, name="esopt-env")
        self.thread.start()

    def submit(self, job: Callable[[TextEnv], Any]) -> concurrent.futures.Future:
        future: concurrent.futures.Future = concurrent.futures.Future()
        self._jobs.put((job, future))
        return future

    def retire(self) -> None:
        self._jobs.put(None)

    def interrupt(self) -> None:
        """Ends an endless Python loop, which would slow everything else. A blocked system call goes on."""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.thread.ident or 0), ctypes.py_object(SystemExit))

    def _serve(self, make: Callable[[], TextEnv]) -> None:
        env = None
        while (item := self._jobs.get()) is not None:
            job, future = item
            try:
                env = make() if env is None else env
                future.set_result(job(env))
            except BaseException as error:  # Even sys.exit() is only this episode's failure.
                future.set_exception(error)
        try:
            getattr(env, "close", lambda: None)()
        except Exception as error:
            logging.log_first_n(logging.WARNING, "An environment failed to close: %s", 1, user_code.describe(error))


class EnvPool:
    """One environment for each slot that is ever used. After a failure the slot gets a new one."""

    def __init__(self, make: Callable[[], TextEnv], config: EnvConfig) -> None:
        self.config = config
        self._make = make
        self._workers: dict[Hashable, _Worker] = {}
        self.rules = self._read_rules()

    def reset(self, seeds: Mapping[Slot, int]) -> dict[Slot, str | Failure]:
        def first_observation(env: TextEnv, seed: int) -> str:
            return protocol.checked_reset(env, seed)[0]

        return self._run({slot: functools.partial(first_observation, seed=seed) for slot, seed in seeds.items()})

    def step(self, replies: Mapping[Slot, str]) -> dict[Slot, Transition | Failure]:
        return self._run(
            {slot: functools.partial(protocol.checked_step, reply=reply) for slot, reply in replies.items()}
        )

    def close(self) -> None:
        workers, self._workers = self._workers.values(), {}
        for worker in workers:
            worker.retire()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for worker in workers:
            worker.thread.join(max(0.0, deadline - time.monotonic()))

    def _read_rules(self) -> Rules:
        first_slot = (0, 0)
        rules = self._run({first_slot: Rules.of})[first_slot]
        if isinstance(rules, Failure):
            reason = rules.message or f"it {rules.cause}"
            raise UserError(f"The environment {self.config.name} could not start: {reason}.")
        return dataclasses.replace(rules, max_turns=self.config.max_turns or rules.max_turns)

    def _run(self, jobs: Mapping[Slot, Callable[[TextEnv], T]]) -> dict[Slot, T | Failure]:
        """Results in the order of `jobs`. When errors are fatal, no job starts after the first failure."""
        waiting = collections.deque(jobs)
        running: dict[concurrent.futures.Future, tuple[Slot, float]] = {}  # In order of their deadlines.
        results: dict[Slot, T | Failure] = {}
        while waiting or running:
            while waiting and len(running) < self.config.workers:
                slot = waiting.popleft()
                if slot not in self._workers:
                    self._workers[slot] = _Worker(self._make)
                running[self._workers[slot].submit(jobs[slot])] = slot, time.monotonic() + self.config.timeout
            _, first_deadline = next(iter(running.values()))
            patience = min(first_deadline - time.monotonic(), threading.TIMEOUT_MAX)
            concurrent.futures.wait(running, patience, concurrent.futures.FIRST_COMPLETED)
            for future, (slot, deadline) in list(running.items()):
                if future.done() or time.monotonic() >= deadline:
                    del running[future]
                    results[slot] = self._collect(slot, future)
                    if isinstance(results[slot], Failure) and self.config.on_error == "raise":
                        waiting.clear()
        return {slot: results[slot] for slot in jobs if slot in results}

    def _collect(self, slot: Hashable, future: concurrent.futures.Future) -> Any:
        message = None
        if not future.done():
            self._workers[slot].interrupt()
            cause = f"did not answer within {self.config.timeout:g} seconds (env.timeout)"
        elif (error := future.exception()) is None:
            return future.result()
        elif isinstance(error, protocol.ProtocolError):
            cause = str(error)
        elif isinstance(error, UserError):
            message = str(error).rstrip(".")
            cause = f"reported: {message}"
        else:
            cause = f"raised {user_code.describe(error)}"
        self._workers.pop(slot).retire()
        return Failure(cause, message)
