"""Scores model-written heuristics. They run in the sandbox, which sends back solutions and never a score."""

import concurrent.futures
import dataclasses
import inspect
import io
import math
import textwrap
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from absl import logging

from esopt.core import machine
from esopt.distributed import multihost
from esopt.rl import trajectory
from esopt.rl.envs.heuristics.problem import Invalid, Problem
from esopt.rl.envs.tools.sandbox import Sandbox
from esopt.rl.rollout.engine import Population, Tasks
from esopt.rl.trajectory import Trajectory

_LARGEST_PART = 2**26  # Bytes of inputs and answers.
_GUEST = """from __future__ import annotations
import io, operator, os, random, sys, warnings
import numpy as np

{drive}

given = np.load(io.BytesIO(sys.stdin.buffer.read()))
answers = os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
warnings.simplefilter("ignore")
random.seed(0)
np.random.seed(0)
program = dict(__name__="heuristic", np=np)
exec(compile(given["code"].tobytes(), "heuristic.py", "exec"), program)
names = [name for name in ("{name}", "{name}_v1", "{name}_v2", "{name}_v3") if name in program]
if not names:
    raise NameError("no function is named {name}")
for inputs in given["inputs"]:
    answer = np.asarray(drive(program[names[0]], inputs))
    if answer.shape != {shape} or answer.dtype.kind not in "biuf":
        raise TypeError(f"the answer is {{answer.dtype}} of shape {{answer.shape}}, not numbers of shape {shape}")
    answers.write(answer.astype(np.float64).tobytes())
answers.flush()
os._exit(0)
"""


class Verdict(NamedTuple):
    objectives: list[float]  # For each instance. Those of an invalid program are the problem's forfeits.
    failure: str | None  # Completes the sentence "The program ...".

    @property
    def objective(self) -> float:
        """Rounded, so that programs which differ only by rounding count as one."""
        return round(math.fsum(self.objectives) / len(self.objectives), 5)


class _Abandoned(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class ProgramEngine:
    """As an engine it plays its `document`, a program, with an episode for each instance."""

    problem: Problem
    sandbox: Sandbox
    document: str = ""
    check_stop: Callable[[], None] = lambda: None
    chunk_size: int = 1

    @property
    def num_tasks(self) -> int | None:
        return self.problem.num_tasks

    def run(self, population: Population, seeds: Tasks, key: jax.Array, rollouts: int = 1) -> list[list[Trajectory]]:
        tasks = np.ravel(seeds).tolist()
        ((objectives, failure),) = self.judge([self.document], tasks, self.check_stop)
        if failure:
            logging.warning("In this evaluation the program %s, and counts as invalid.", failure)
        episodes = (
            trajectory.single_turn(seed, "The best program.", self.document, -objective, failure)
            for seed, objective in zip(tasks, objectives, strict=True)
        )
        return [list(episodes)]

    def judge(self, programs: Sequence[str], seeds: Sequence[int], check_stop: Callable[[], None]) -> list[Verdict]:
        """Scores the `programs` on the instances of `seeds`. Only one runs on each core, since wall time is limited."""
        return multihost.on_process_zero(lambda: self._judge_all(programs, seeds, check_stop))

    def _judge_all(
        self, programs: Sequence[str], seeds: Sequence[int], check_stop: Callable[[], None]
    ) -> list[Verdict]:
        instances, abandoned = [self.problem.instance(seed) for seed in seeds], threading.Event()

        def check_abandoned() -> None:
            if abandoned.is_set():
                raise _Abandoned

        with concurrent.futures.ThreadPoolExecutor(machine.cores()) as pool:
            try:
                jobs = {
                    code: pool.submit(self._judge, code, instances, check_abandoned) for code in dict.fromkeys(programs)
                }
                while concurrent.futures.wait(jobs.values(), 0.1).not_done:
                    check_stop()
            finally:
                abandoned.set()
        check_stop()  # The signal may have ended a program too.
        return [jobs[code].result() for code in programs]

    def _judge(self, code: str, instances: list[np.ndarray], check_abandoned: Callable[[], None]) -> Verdict:
        problem, objectives = self.problem, []
        # The limits are meant for a usual training set, so more or larger instances go in parts.
        each = problem.inputs(instances[0]).nbytes + 8 * math.prod(problem.answer_shape(instances[0]))
        at_once = min(problem.instances, max(_LARGEST_PART // each, 1))
        try:
            for first in range(0, len(instances), at_once):
                part = instances[first : first + at_once]
                for instance, answer in zip(part, self._answers(code, part, check_abandoned), strict=True):
                    check_abandoned()
                    objectives.append(problem.objective(instance, answer))
        except Invalid as invalid:
            return Verdict([problem.forfeit(instance) for instance in instances], str(invalid))
        return Verdict(objectives, None)

    def _answers(self, code: str, instances: list[np.ndarray], check_abandoned: Callable[[], None]) -> np.ndarray:
        check_abandoned()
        if not code.strip():
            raise Invalid("is missing")
        problem, given = self.problem, io.BytesIO()
        shape = problem.answer_shape(instances[0])
        inputs = np.stack([problem.inputs(instance) for instance in instances])
        np.savez(given, code=np.frombuffer(code.encode(errors="replace"), np.uint8), inputs=inputs)
        drive = textwrap.dedent(inspect.getsource(problem.drive)).removeprefix("@staticmethod\n")
        size = 8 * len(instances) * math.prod(shape)
        output, failure = self.sandbox.python(
            _GUEST.format(drive=drive, name=problem.function, shape=shape),
            given.getvalue(),
            answer_bytes=size,
            check_stop=check_abandoned,
        )
        if failure or len(output) != size:
            raise Invalid(failure or "ended without an answer")
        return np.frombuffer(output).reshape(len(instances), *shape)
