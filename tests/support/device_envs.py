"""Device environments for tests. Commands load them as a user's own file."""

import logging
import os
import signal

import jax.numpy as jnp


class Echo:
    """Shows a token and pays for its repetition. Episodes and observations differ in length."""

    on_device = True
    vocab_size = 4

    def __init__(self, horizon=3):
        self.max_turns = horizon

    def reset(self, seed):
        state = {"shown": (seed % 4).astype(jnp.int32), "left": (1 + seed // 4 % self.max_turns).astype(jnp.int32)}
        return state, jnp.array([3, jnp.where(seed % 3 == 0, -1, 2), state["shown"], -1])

    def step(self, state, action):
        right = action == state["shown"]
        state = {"shown": (state["shown"] + action + 1) % 4, "left": state["left"] - 1}
        return state, jnp.array([jnp.where(right, -1, 0), state["shown"]]), right / 3, state["left"] == 0, right

    def demonstrate(self, state, key, flawed):
        return jnp.where(flawed & (state["shown"] == 0), 1, state["shown"])


class Faulty(Echo):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def step(self, state, action):
        after, observation, reward, done, success = super().step(state, action)
        if self.fault == "branch" and action == 1:
            reward = 0
        if self.fault == "nan":
            reward = jnp.where(state["shown"] == 0, jnp.nan, reward)
        if self.fault == "state":
            after["left"] = jnp.zeros(2)
        observation = {"range": observation + 4, "float": observation / 2}.get(self.fault, observation)
        return (after, observation, reward, done, success)[: 4 if self.fault == "short" else 5]


class Misspelt(Echo):
    def spell(self, tokens):
        return tokens + "!"


class Fragile(Echo):
    """At 2 turns it does what $FRAGILE says. The config stays the same."""

    variant = "<script>alert(1)</script>"

    def __init__(self, horizon):
        super().__init__(horizon)
        action = os.environ.get("FRAGILE") if horizon == 2 else None
        if action == "raise":
            raise ValueError("<b>too long</b>")
        if action == "crash":
            logging.warning("About to crash.")
            os.kill(os.getpid(), signal.SIGKILL)
        if action == "stop":
            os.kill(os.getppid(), signal.SIGTERM)
            signal.pause()
