"""SkillGate's setting for small policies, on the device: choose a skill from a slate, read it, and carry it out."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from esopt.models.decoder import PAD
from esopt.rl.envs import built_in
from esopt.rl.envs.device.tags import Tags
from esopt.rl.envs.device_protocol import Step
from esopt.rl.envs.skills.skill_reads import ROLES, SLATE

_KEYS = _CASES = 4  # A body names a key for each case. The keys are the first token ids.
_LETTERS, _NAME_LENGTH = 5, 2
_READ, _SEEN, _FIRST_LETTER = _KEYS, _KEYS + 1, _KEYS + 2
_CALL_LENGTH, _MOST_READS = 1 + _NAME_LENGTH, 2
_TOPICS, _SCOPES = 8, 1 + SLATE["misleading"]  # Topics 2n and 2n + 1 are related.
_ROLES = np.repeat([ROLES.index(role) for role in SLATE], list(SLATE.values()))  # Before the slate is shuffled.
_HABIT, _SLIP, _WHIM = 0.6, 0.03, 0.01
_HASH_FACTOR = 1_000_003

_TAGS = Tags(
    topic=_TOPICS,
    scope=_SCOPES,
    first_letter=_LETTERS,
    second_letter=_LETTERS,
    task_topic=_TOPICS,
    task_scope=_SCOPES,
    phase=4,  # Nothing read yet, one of the two letters of a name, or after that.
    typed=_LETTERS,
    case=_CASES,
    **{f"key_{case}": _KEYS for case in range(_CASES)},
)


class SkillState(NamedTuple):
    task: jax.Array  # [2] int32, the topic and the scope.
    names: jax.Array  # [16] int32, in the order of `_ROLES`. A name's letters are its digits in base `_LETTERS`.
    bodies: jax.Array  # [16, cases] int32
    cases: jax.Array  # [checked + 1] int32. The last is PAD, for the steps that take any key.
    letters_left: jax.Array  # [] int32, of the name that is being typed.
    typed: jax.Array  # [] int32, that name so far; below 0 once a token was no letter.
    reads: jax.Array  # [] int32
    body: jax.Array  # [cases] int32, the one read last, for the demonstrator.
    steps: jax.Array  # [] int32, the keys pressed so far.
    right: jax.Array  # [] int32, how many of those were checked and right.
    trace: jax.Array  # [] uint32, a hash of the task and the actions so far.


class Skills:
    """SkillGate's setting for a small policy: choose a skill from a slate, read it, and carry it out.

    A task has a topic and a scope. The first observation is a shuffled slate of 16 skills, each with a two-token name,
    a topic and a scope. Names and bodies are new in every task. The one oracle has the task's topic and scope, and its
    body gives the right key for each of four cases. Five misleading skills have the task's topic but another scope, and
    their bodies have one wrong key, in a case that will come up. Five relevant skills have a related topic, and five
    irrelevant ones have other topics. Their keys are random.

    Before it presses a key, the policy may read up to two skills, each by writing a read token and the name. Only then
    does it see a body. Each of the next `env.horizon` steps (default 48) shows a case and takes a key. The reward is 1
    if all keys were right, so one slip fails the episode even after reading the oracle.

    Two `env.args` make episodes like the paper's. With `checked`, only that many steps show a case, so under four
    some cases never occur. The rest show nothing and take any key. `luck` is the share of episodes whose outcome is a
    coin toss, which depends on all actions in a way that cannot be learned. The best success is then 1 - luck / 2.

    The flawed demonstrator reads one particular misleading skill in 60% of tasks, and slips in 3% of steps (1% of
    those without a case). The `skills` preset trains and evaluates at temperature 1, even with ES, because a greedy
    policy would never slip.
    """

    on_device = True
    vocab_size = _FIRST_LETTER + _LETTERS
    num_tags = _TAGS.count

    def __init__(self, split: str = "train", horizon: int = 48, checked: int = 10_000, luck: float = 0.0) -> None:
        del split  # Tasks are held out by their seeds.
        built_in.check_number("horizon", horizon, 1, 10_000)
        built_in.check_number("checked", checked, 1, 10_000)
        built_in.check_number("luck", luck, 0, 1, float)
        self._checked, self._luck = min(checked, horizon), luck
        self._horizon, self.max_turns = horizon, horizon + _MOST_READS * _CALL_LENGTH

    def reset(self, seed: jax.Array) -> tuple[SkillState, jax.Array]:
        sizes = [_LETTERS**_NAME_LENGTH, len(_ROLES), self._checked + 1, len(_ROLES) * (_CASES + 4)]
        for_names, for_slate, for_cases, rest = jnp.split(
            jax.random.uniform(jax.random.key(seed), (sum(sizes),)), np.cumsum(sizes[:-1])
        )
        draws = (rest.reshape(len(_ROLES), -1) * 2**20).astype(jnp.int32)
        bodies, (topics, scopes, faults, shifts) = draws[:, :_CASES] % _KEYS, draws[:, _CASES:].T
        cases = jnp.argsort(for_cases[:-1]) % _CASES  # Each equally often.

        topic, scope = topics[0] % _TOPICS, scopes[0] % _SCOPES
        alike, related = ROLES.index("misleading") >= _ROLES, ROLES.index("relevant") == _ROLES
        unrelated = (topic - topic % 2 + 2 + topics % (_TOPICS - 2)) % _TOPICS
        topics = jnp.select([alike, related], [topic, topic ^ 1], unrelated)
        scopes = jnp.where(alike, scope + np.arange(len(_ROLES)), scopes) % _SCOPES
        # The fault is in a case that will come up.
        fault = jax.nn.one_hot(cases[faults % self._checked], _CASES, dtype=jnp.int32).at[0].set(0)
        bodies = jnp.where(alike[:, None], bodies[:1] + fault * (1 + shifts[:, None] % (_KEYS - 1)), bodies) % _KEYS

        names, zero = jnp.argsort(for_names)[: len(_ROLES)], jnp.int32(0)
        task, no_body = jnp.stack([topic, scope]), jnp.full(_CASES, PAD)
        cases = jnp.append(cases, PAD)
        state = SkillState(task, names, bodies, cases, zero, zero, zero, no_body, zero, zero, jnp.uint32(seed))
        slate = _TAGS.tokens(
            _SEEN, topic=topics, scope=scopes, first_letter=names // _LETTERS, second_letter=names % _LETTERS
        )
        return state, jnp.concatenate([slate[jnp.argsort(for_slate)], _prompt(state, no_body)])

    def step(self, state: SkillState, action: jax.Array) -> Step:
        typed, named = _type(state, action)
        calls = (action == _READ) & (state.letters_left == 0) & (state.steps == 0) & (state.reads < _MOST_READS)
        executes, reads = ~calls & (state.letters_left == 0), state.letters_left == 1
        shown = jnp.where(reads & named.any(), state.bodies[named.argmax()], PAD)
        is_right = (_case(state) != PAD) & (action == state.bodies[0, _case(state)])
        state = state._replace(
            letters_left=jnp.where(calls, _NAME_LENGTH, jnp.maximum(state.letters_left - 1, 0)),
            typed=jnp.where(state.letters_left > 1, typed, 0),
            reads=state.reads + reads,
            body=jnp.where(reads, shown, state.body),
            steps=state.steps + executes,
            right=state.right + (executes & is_right),
            trace=state.trace * _HASH_FACTOR + jnp.uint32(action),
        )
        toss, done = jax.random.uniform(jax.random.key(state.trace)), state.steps == self._horizon
        solved = done & jnp.where(toss < self._luck, toss < self._luck / 2, state.right == self._checked)
        return state, jnp.where(state.steps > self._checked, PAD, _prompt(state, shown)), solved, done, solved

    def skill_read(self, state: SkillState, action: jax.Array) -> tuple[jax.Array, int, int]:
        _, named = _type(state, action)
        role = jnp.where(named.any(), jnp.asarray(_ROLES)[named.argmax()], ROLES.index("unadvertised"))
        return jnp.where(state.letters_left == 1, role, -1), _CALL_LENGTH, _NAME_LENGTH

    def demonstrate(self, state: SkillState, key: jax.Array, flawed: bool) -> jax.Array:
        """Reads a skill and follows it.

        The bad habits are to take the look-alike with the next scope in 60% of cases, and to slip in 3% of the steps.
        """
        for_choice, for_slip, for_key = jax.random.split(key, 3)
        candidates, chances = state.names[:2], jnp.array([1 - _HABIT * flawed, _HABIT * flawed])
        fitting = (state.letters_left == _NAME_LENGTH) | (candidates // _LETTERS == state.typed)
        name = candidates[jax.random.categorical(for_choice, jnp.log(chances * fitting))]
        letter = _FIRST_LETTER + jnp.where(state.letters_left == 1, name % _LETTERS, name // _LETTERS)
        is_free = _case(state) == PAD  # It is nearly sure of these keys, as a language model is of most tokens.
        slips = flawed & jax.random.bernoulli(for_slip, jnp.where(is_free, _WHIM, _SLIP))
        usual = jnp.where(is_free, 0, state.body[_case(state)])
        pressed = (usual + slips * jax.random.randint(for_key, (), 1, _KEYS)) % _KEYS
        return jnp.select([state.letters_left > 0, state.reads == 0], [letter, _READ], pressed)

    def spell(self, tokens: np.ndarray) -> str:
        *slate, prompt = map(_TAGS.features, tokens)
        lines = [
            f"skill {_FIRST_LETTER + skill['first_letter']} {_FIRST_LETTER + skill['second_letter']}: "
            f"topic {skill['topic']}, scope {skill['scope']}"
            for skill in slate
        ]
        if slate:
            lines.append(f"task: topic {prompt['task_topic']}, scope {prompt['task_scope']}. {_READ} reads a skill.")
        if "key_0" in prompt:
            lines.append("body: " + ", ".join(f"case {case} key {prompt[f'key_{case}']}" for case in range(_CASES)))
        without_case = "letter?" if 0 < prompt["phase"] <= _NAME_LENGTH else "any key?"
        return "\n".join([*lines, f"case {prompt['case']}?" if "case" in prompt else without_case])


def _case(state: SkillState) -> jax.Array:
    return state.cases[jnp.minimum(state.steps, len(state.cases) - 1)]


def _type(state: SkillState, action: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the typed name with `action` appended, and a mask [16] of the skills with that name."""
    typed = jnp.where(action >= _FIRST_LETTER, state.typed * _LETTERS + action - _FIRST_LETTER, -1)
    return typed, state.names == typed


def _prompt(state: SkillState, body: jax.Array) -> jax.Array:
    """The token [1, 1 + F] that ends an observation. `body` [cases] is padding, except right after a read."""
    naming, started = state.letters_left > 0, state.reads + state.steps > 0
    return _TAGS.tokens(
        _SEEN,
        task_topic=state.task[0],
        task_scope=state.task[1],
        phase=jnp.where(naming, state.letters_left, 3 * started),
        typed=jnp.where(state.letters_left == 1, state.typed, PAD),
        case=jnp.where(naming, PAD, _case(state)),
        **{f"key_{case}": body[case] for case in range(_CASES)},
    )
