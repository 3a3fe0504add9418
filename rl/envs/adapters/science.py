"""Plays ScienceWorld (Wang et al., 2022), whose simulator is a Java program."""

import functools
import random
import shutil
from collections.abc import Sequence
from typing import Any

from esopt.core.errors import UserError, did_you_mean, optional_import
from esopt.rl.envs import built_in
from esopt.rl.rollout import reply_format

_JAVA_OPTIONS = [
    *("-Xmx768m", "-XX:+UseSerialGC"),  # By default each process may grow to a quarter of the machine's memory.
    # The simulator lists things in the order of their identity hashes. This makes those constant, so a task repeats.
    *("-XX:+IgnoreUnrecognizedVMOptions", "-XX:+UnlockExperimentalVMOptions", "-XX:hashCode=2"),
]
_VARIATIONS: dict[tuple[str, str], list[int]] = {}  # By task and split. Listing them loads the task, which is slow.


class ScienceWorld:
    """The text laboratory of [ScienceWorld](https://github.com/allenai/ScienceWorld). It needs the `scienceworld` extra
    and Java.

    `name` in `env.args` is a task or a list of them (default: all 30), and `simplifications` is passed on, such as
    `easy`. Training plays the benchmark's train variations and evaluation its test variations, each equally often. A
    reply is one command, and an episode has 100 turns. The rewards add up to the score, from 0 to 1; a task that is
    failed, as by focusing on the wrong thing, ends at 0.

    Each open episode has a Java process of up to 1 GB, so `simulators` (8) limits how many a device plays at once.
    """

    reply_prefix, stop_strings, max_new_tokens, max_turns = "Action:", "\n", 32, 100
    drops_cut_replies = keys_follow_seeds = is_shuffled = True
    uses_global_random = False

    def __init__(
        self, split: str, name: str | Sequence[str] = (), simplifications: str = "", simulators: int = 8
    ) -> None:
        library = optional_import("scienceworld", "scienceworld", "env.name=scienceworld")
        built_in.check_split(split)
        built_in.check_number("simulators", simulators, 1, 4096)
        known = list(library.constants.ID2TASK.values())
        tasks = sorted({name} if isinstance(name, str) else set(name or known))
        if unknown := [task for task in tasks if task not in known]:
            hint = did_you_mean(str(unknown[0]), known)
            raise UserError(f"ScienceWorld has no task {unknown[0]!r}.{hint} It has {', '.join(known)}.")
        if not shutil.which("java"):
            raise UserError("ScienceWorld needs Java. On Debian or Ubuntu, run: apt-get install default-jre-headless")
        launch = library.scienceworld.launch_gateway  # The library passes no options to Java.
        library.scienceworld.launch_gateway = functools.partial(launch, javaopts=_JAVA_OPTIONS)
        # Its own limit counts simulated time, so one `wait` would use up ten turns.
        self._world, self._simplifications = library.ScienceWorldEnv(envStepLimit=10**9), simplifications
        self.task_keys = [(task, variation) for task in tasks for variation in self._variations(task, split)]
        random.Random(0).shuffle(self.task_keys)
        self.num_tasks, self.max_instances = len(self.task_keys), simulators

    def reset(self, *, seed: int) -> tuple[str, dict[str, Any]]:
        self._load(*self.task_keys[seed % self.num_tasks])
        view, _ = self._world.reset()
        self._score, commands = 0, "; ".join(self._world.get_possible_actions())
        how = f"Give one command at a time. OBJ stands for a thing or a place. The commands are: {commands}."
        return f"{self._world.get_task_description()}\n\n{how}\n\n{view.strip()}", {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        command = reply_format.action(reply).removeprefix(self.reply_prefix).strip().removesuffix(".")
        view, _, is_over, info = self._world.step(command)
        before, self._score = self._score, max(info["score"], 0)
        outcome = {"success": self._score == 100, "invalid_action": view.startswith("No known action")}
        return view, (self._score - before) / 100, is_over, False, outcome

    def close(self) -> None:
        self._world.close()

    def _load(self, task: str, variation: int) -> None:
        try:
            self._world.load(task, variation, self._simplifications)
        except ValueError as error:
            raise UserError(f"{error} Change simplifications in env.args.") from error

    def _variations(self, task: str, split: str) -> list[int]:
        if (task, split) not in _VARIATIONS:
            self._load(task, 0)
            _VARIATIONS[task, "train"] = self._world.get_variations_train()
            _VARIATIONS[task, "eval"] = self._world.get_variations_test()
        return _VARIATIONS[task, split]
