"""Environments for tests. Commands load them as a user's own file."""

import os
import random
import signal
import threading
import time
from pathlib import Path

from esopt.rl.envs.protocol import READS
from esopt.rl.envs.skills.skill_reads import Read


class Letters:
    """Pays for lowercase letters. Its prompts and its number of turns vary with the task and the replies."""

    system_prompt = "Write lowercase letters."
    max_new_tokens = 4

    def __init__(self, context="dialogue", horizon=3, stop_strings=()):
        self.context, self.horizon, self.stop_strings = context, horizon, stop_strings

    def reset(self, *, seed):
        rng = random.Random(seed)
        self.seed, self.left, self.earned = seed, rng.randint(1, self.horizon), 0
        return "go" + "!" * rng.randint(0, 6), {}

    def step(self, reply):
        self.left -= 1
        letters = sum("a" <= character <= "z" for character in reply)
        self.earned += letters
        return "?" * (1 + letters), letters / 4, self.left == 0, False, {"success": self.earned > 0}


class Constant(Letters):
    def step(self, reply):
        return "", 0.1, True, False, {"success": True}


class Planning:
    """Four turns, which succeed if the last reply begins in ASCII."""

    system_prompt = "S"

    def reset(self, *, seed):
        self.left = 4
        return str(seed % 10), {}

    def step(self, reply):
        self.left -= 1
        return "?", float(not self.left and reply[:1].isascii()), not self.left, False, {}


class OftenTied(Letters):
    def step(self, reply):
        observation, reward, *rest = super().step(reply)
        return observation, reward * (self.seed % 2), *rest


class Reading(Letters):
    """The whole first reply is a read, of the oracle if it begins in ASCII. Letters in the later ones are paid for."""

    def __init__(self, pays=True):
        super().__init__(horizon=2)
        self.pays, self.has_read = pays, False

    def reset(self, *, seed):
        self.has_read = False
        return super().reset(seed=seed)

    def step(self, reply):
        if not self.has_read:
            self.has_read, span = True, range(len(reply))
            return "!", 0, False, False, {READS: (Read("oracle" if reply[:1].isascii() else "misleading", span, span),)}
        observation, reward, done, truncated, _ = super().step(reply)
        return observation, reward * self.pays, done, truncated, {"success": self.seed % 4 > 0 and reward == 0}


class Faulty(Letters):
    """Misbehaves on the tasks whose seed is a multiple of `every`."""

    def __init__(self, fault, every=2):
        super().__init__()
        self.fault, self.every = fault, every

    def step(self, reply):
        result = super().step(reply)
        if self.seed % self.every:
            return result
        if self.fault == "raise":
            raise KeyError("no such door")
        if self.fault == "exit":
            raise SystemExit(3)
        if self.fault == "hang":
            threading.Event().wait(30)
        while self.fault == "spin":
            pass
        if self.fault == "short":
            return result[:4]
        reward = {"nan": float("nan"), "inf": float("inf"), "none": None, "text": "1"}.get(self.fault, 0)
        return (7 if self.fault == "number" else "?"), reward, True, False, {}


class Tripwire(Letters):
    """When it meets a task in $TRIP_SEED, does what $TRIP_ACTION says. The config stays the same.

    It lists its tasks in $TRIP_LOG.
    """

    def reset(self, *, seed):
        if log := os.environ.get("TRIP_LOG"):
            with Path(log).open("a") as file:
                print(seed, file=file)
        if str(seed) in os.environ.get("TRIP_SEED", "").split():
            action = os.environ["TRIP_ACTION"]
            if action == "raise":
                raise RuntimeError("tripped")
            if action.startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, action))
            else:
                Path(action).touch()
                deadline = time.monotonic() + 100
                while Path(action).exists() and time.monotonic() < deadline:
                    time.sleep(0.05)
        return super().reset(seed=seed)


class Chatty(Letters):
    def reset(self, *, seed):
        print("debugging")
        return '<script>alert("x")</script> <|im_end|> ```', super().reset(seed=seed)[1]
