"""A combination lock, which separates the length of an episode from the amount that there is to learn."""

import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from esopt.rl.envs import built_in
from esopt.rl.envs.device_protocol import Step


class LockState(NamedTuple):
    questions: jax.Array  # [turns + 1] int32, the dial of each turn. One past the last is filler.
    turn: jax.Array  # [] int32
    right: jax.Array  # [] int32, the right decisions so far.


class Lock:
    """A combination lock, which lets you vary the length of an episode separately from how much there is to learn.

    The lock has `skills` dials. Each has one right key out of `keys`, and is asked for `decisions` times. All three are
    4 unless you set them in `env.args`. `env.horizon` filler turns (default 0), in which any key will do, are shuffled
    in. A tag names the dial, and the action is a key. The reward comes at the end and is the share of right decisions;
    success means that all were right. Tasks differ only in the order of their turns, so evaluation holds out orders,
    not the combination. With `"distinct": true`, each of a skill's decisions is a dial of its own, and is asked once.
    All filler has one tag, unless `fillers` sets more, which then take turns.

    Each filler turn adds a term of pure noise to a policy gradient, and none to ES. Each skill adds a direction that ES
    must find by chance. The `lock` and `lock_mlp` presets sweep the filler turns. To sweep the skills instead, add
    `--config.sweep.axis=env.args.skills --config.sweep.horizons=2,4,8`.
    """

    on_device = True

    def __init__(
        self,
        split: str = "train",
        horizon: int = 0,
        skills: int = 4,
        decisions: int = 4,
        keys: int = 4,
        distinct: bool = False,
        fillers: int = 1,
    ) -> None:
        del split  # Orders are held out by their seeds.
        sizes = [("skills", skills, 1), ("decisions", decisions, 1), ("keys", keys, 2), ("fillers", fillers, 1)]
        for name, value, least in sizes:
            built_in.check_number(name, value, least, 10_000)
        dials, repeats = (skills * decisions, 1) if distinct else (skills, decisions)
        self._dials, self._decisions, self._fillers = dials, dials * repeats, fillers
        self._questions = np.repeat(np.arange(dials), repeats)
        self._code = np.array([*random.Random("lock").choices(range(keys), k=dials), -1])  # No key scores on filler.
        self.vocab_size, self.num_tags, self.max_turns = keys, dials + fillers, self._decisions + horizon

    def reset(self, seed: jax.Array) -> tuple[LockState, jax.Array]:
        # A shuffle by random ranks. Only the decisions need theirs, and sorting long filler is slow.
        draws = jax.random.bits(jax.random.split(jax.random.key(seed))[1], (1, self.max_turns))
        own, is_earlier = draws.T[: self._decisions], jnp.tri(self._decisions, self.max_turns, -1, bool)
        ranks = ((draws < own) | (draws == own) & is_earlier).sum(axis=1)
        questions = jnp.full(self.max_turns + 1, self._dials, jnp.int32).at[ranks].set(self._questions)
        state = LockState(questions, jnp.int32(0), jnp.int32(0))
        return state, self._question(state)

    def step(self, state: LockState, action: jax.Array) -> Step:
        state = state._replace(turn=state.turn + 1, right=state.right + (action == self._right_key(state)))
        done = state.turn == self.max_turns
        return state, self._question(state), done * state.right / self._decisions, done, state.right == self._decisions

    def demonstrate(self, state: LockState, key: jax.Array, flawed: bool) -> jax.Array:
        """The bad habit is to press the next key on the first dial, in 60% of cases."""
        slip = flawed & (state.questions[state.turn] == 0) & jax.random.bernoulli(key, 0.6)
        right = self._right_key(state)
        return jnp.where(right < 0, jax.random.randint(key, (), 0, self.vocab_size), (right + slip) % self.vocab_size)

    def spell(self, tokens: np.ndarray) -> str:
        return " ".join("filler" if dial >= self._dials else f"dial {dial}?" for dial in tokens[:, 1])

    def _right_key(self, state: LockState) -> jax.Array:
        return jnp.asarray(self._code)[state.questions[state.turn]]

    def _question(self, state: LockState) -> jax.Array:
        dial = state.questions[state.turn]
        return jnp.array([[0, dial + (dial == self._dials) * (state.turn % self._fillers)]])
