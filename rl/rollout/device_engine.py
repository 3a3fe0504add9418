"""The device engine: the episodes of a whole batch are one compiled scan over their turns.

Axes: P members, B tasks, R = B x rollouts rows, N turns, U tokens in the first observation, O in a later one,
L in an episode, C = 1 + tags of a token. Q is P, or 1 if all members play the same tasks.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from esopt.core import user_code
from esopt.core.errors import UserError
from esopt.distributed import sharding
from esopt.distributed.jit import program
from esopt.models import decoder
from esopt.models.architecture import Architecture
from esopt.models.config import SamplingConfig
from esopt.models.decoder import PAD, Cache, Weights
from esopt.models.sampler import sampling
from esopt.rl.config import EnvConfig
from esopt.rl.envs.device_protocol import CheckedEnv
from esopt.rl.envs.skills.skill_reads import ROLES, Read
from esopt.rl.rollout import chunking, engine
from esopt.rl.seeds import fold, fold_each
from esopt.rl.trajectory import Trajectory


class _Carry(NamedTuple):
    state: Any  # The environment's, [P, R, ...].
    unread: jax.Array  # [P, R, 1 + O, C], the last action and the observation that followed.
    done: jax.Array  # [P, R] bool
    success: jax.Array  # [P, R] bool
    cache: Cache


class _Played(NamedTuple):
    first: jax.Array  # [Q, B, U, C]
    turns: jax.Array  # [P, R, N, 1 + O, C], each action and the observation after it. PAD once the episode is over.
    logprobs: jax.Array  # [P, R, N]
    rewards: jax.Array  # [P, R, N]
    reads: jax.Array | None  # [P, R, N, 3]
    done: jax.Array  # [P, R]
    success: jax.Array  # [P, R]


def last_token(tagged: jax.Array) -> jax.Array:
    """[..., T] bool, True at the last token of `tagged` [..., T, C] that is not padding."""
    valid = tagged[..., 0] != PAD
    return valid & (jax.lax.cumsum(valid.astype(jnp.int32), valid.ndim - 1, reverse=True) == 1)


def split_opening(first: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """Splits `first` [U, C] into a prefix, which needs no logits, and its last token, padded to [width, C]."""
    is_last = last_token(first)[:, None]
    last = jnp.full((width, first.shape[1]), PAD).at[0].set(jnp.sum(first, axis=0, where=is_last))
    return jnp.where(is_last, PAD, first), last


def answer(asked: jax.Array, action: jax.Array, observation: jax.Array) -> jax.Array:
    """[..., 1 + O, C]: the `action` [...], with the tags of the last token in `asked`, and the `observation`."""
    question = jnp.sum(asked, axis=-2, where=last_token(asked)[..., None], keepdims=True)
    return jnp.concatenate([question.at[..., 0, 0].set(action), observation], axis=-2)


@functools.partial(jax.jit, static_argnames="env")
def _reset(env: CheckedEnv, seeds: jax.Array) -> tuple[Any, jax.Array]:
    return sharding.replicated(jax.vmap(jax.vmap(env.reset))(seeds))


@program(static_argnames=("architecture", "config", "env", "members"))
def _play(
    architecture: Architecture,
    config: SamplingConfig,
    env: CheckedEnv,
    members: int,
    weights: Weights,
    opening: tuple[Any, jax.Array],
    keys: jax.Array,
) -> _Played:
    """`opening` is what `_reset` gave for [Q, B] tasks, and `keys` is [Q, R]."""
    states, first = opening
    tasks, rows, turns = first.shape[1], (members, keys.shape[1]), env.sizes.max_turns
    step = jax.vmap(jax.vmap(env.step))

    def for_members(array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(array, (members, *array.shape[1:]))

    def for_rollouts(array: jax.Array) -> jax.Array:
        return jnp.repeat(array, rows[1] // tasks, axis=1)

    def take_turn(carry: _Carry, turn: jax.Array) -> tuple[_Carry, tuple[Any, ...]]:
        hidden, cache = decoder.forward_tagged(architecture, weights, carry.unread, carry.cache, needs_gradient=False)
        hidden = jnp.sum(hidden, axis=2, where=last_token(carry.unread)[..., None])
        turn_keys = fold_each(keys.ravel(), jnp.full(keys.size, turn)).reshape(keys.shape)
        action, logprob = sampling.sample(decoder.logits(architecture, weights, hidden), turn_keys, config)
        state, outcome = step(carry.state, action)
        # A finished episode keeps stepping, but its results are masked.
        observation = jnp.where(outcome.done[..., None, None], PAD, outcome.observation)
        unread = jnp.where(carry.done[..., None, None], PAD, answer(carry.unread, action, observation))
        success = jnp.where(carry.done, carry.success, outcome.success)
        state, done = jax.tree.map(sharding.by_rows, (state, carry.done | outcome.done))
        return _Carry(state, unread, done, success, cache), (unread, logprob, outcome.reward, outcome.read)

    states = jax.tree.map(lambda leaf: for_rollouts(for_members(leaf)), states)
    prefix, unread = jax.vmap(jax.vmap(functools.partial(split_opening, width=env.turn_tokens)))(first)
    cache = decoder.empty_cache(architecture, (members, tasks), env.tokens, weights.dtype)
    _, cache = decoder.forward_tagged(architecture, weights, for_members(prefix), cache)
    all_false = jnp.zeros(rows, bool)
    start = _Carry(states, for_rollouts(for_members(unread)), all_false, all_false, jax.tree.map(for_rollouts, cache))
    end, by_turn = jax.lax.scan(take_turn, start, jnp.arange(turns))
    tokens, logprobs, rewards, reads = jax.tree.map(lambda array: jnp.moveaxis(array, 0, 2), by_turn)
    return sharding.replicated(_Played(first, tokens, logprobs, rewards, reads, end.done, end.success))


@dataclasses.dataclass(frozen=True)
class DeviceEngine:
    architecture: Architecture
    sampling: SamplingConfig
    env: CheckedEnv
    config: EnvConfig
    chunk_size: int
    transcripts: int = 0  # How many episodes of a run also get their observations and replies as text.
    check_stop: Callable[[], None] = lambda: None  # Called after each batch. It raises to abandon the run.

    @property
    def num_tasks(self) -> int | None:
        return self.env.sizes.num_tasks

    def run(
        self, population: engine.Population, seeds: engine.Tasks, key: jax.Array, rollouts: int = 1
    ) -> list[list[Trajectory]]:
        played = engine.in_shares(population.size, seeds, functools.partial(self._run_share, population, key, rollouts))
        engine.check_any_scored([episode for member in played for episode in member])
        played[0][: self.transcripts] = map(self._with_text, played[0][: self.transcripts])
        return played

    def _run_share(
        self, population: engine.Population, key: jax.Array, rollouts: int, share: Sequence[int], seeds: np.ndarray
    ) -> list[list[Trajectory]]:
        members_at_once, tasks_at_once = chunking.batch_shape(
            len(share), seeds.shape[1], max(self.chunk_size // rollouts, 1), population.shares_params
        )
        firsts = range(0, seeds.shape[1], tasks_at_once)

        def begin(table: np.ndarray, first: int) -> tuple[tuple[Any, jax.Array], jax.Array]:
            """The opening and the keys of one batch, from the seeds [Q, B] of its members."""
            padded = table[:, np.resize(np.arange(first, table.shape[1]), tasks_at_once)].astype(np.uint32)
            keys = fold(key, padded.repeat(rollouts, axis=1), np.tile(np.arange(rollouts), tasks_at_once))
            return _reset(self.env, padded), keys

        shared = {first: begin(seeds[:1], first) for first in firsts} if (seeds == seeds[0]).all() else {}

        def start_batches() -> Iterator[tuple[range, np.ndarray, _Played]]:
            for members, weights in engine.member_chunks(population, share, members_at_once):
                for first in firsts:
                    begun = shared.get(first) or begin(seeds[np.resize(members, members_at_once)], first)
                    arrays = _play(self.architecture, self.sampling, self.env, members_at_once, weights, *begun)
                    yield members, seeds[members, first : first + tasks_at_once], sharding.paced(arrays)

        played: list[list[Trajectory]] = [[] for _ in share]
        last: list[Any] = [None]
        # The device plays the next batch while the host unpacks this one.
        for (members, tasks, arrays), _ in itertools.pairwise(itertools.chain(start_batches(), last)):
            for member, episode in self._trajectories(jax.device_get(arrays), tasks, rollouts):
                played[members[member]].append(episode)
            self.check_stop()
        return played

    def _trajectories(self, played: Any, tasks: np.ndarray, rollouts: int) -> Iterator[tuple[int, Trajectory]]:
        """`tasks` [members, tasks] has the seeds of the batch, without its padding."""
        *rows, turns, width, columns = played.turns.shape
        first = np.broadcast_to(played.first.repeat(rollouts, axis=1), (*rows, *played.first.shape[2:]))
        # The observation after the last turn is never read.
        tagged = np.concatenate([first, played.turns.reshape(*rows, -1, columns)], axis=2)[:, :, : 1 - width]
        self._check_ids(played.first, tagged)
        places = np.arange(tagged.shape[2], dtype=np.int32)
        actions = first.shape[2] + width * np.arange(turns)
        is_action, turn_of = np.isin(places, actions), np.searchsorted(actions, places).astype(np.int32)
        logprobs = np.zeros(tagged.shape[:3], np.float32)
        logprobs[..., actions] = played.logprobs
        valid = tagged[..., 0] != PAD
        lengths, rewards = valid[..., actions].sum(axis=-1), played.rewards.astype(np.float64)
        broken = (valid[..., actions] & ~(np.abs(rewards) < 1e30)).any(axis=-1)
        # Padding is removed from all episodes at once, so that each is then a slice.
        kept, sizes = np.flatnonzero(valid), valid.sum(axis=-1)
        ends, kept_places = sizes.cumsum().reshape(rows), kept % len(places)
        tokens, logprobs = tagged.reshape(-1, columns).take(kept, axis=0), logprobs.take(kept)
        is_action, turn_of = is_action[kept_places], turn_of[kept_places]
        seeds = tasks.repeat(rollouts, axis=1)
        for place in itertools.product(*map(range, seeds.shape)):
            size, end, seed, error = sizes.item(place), ends.item(place), seeds.item(place), None
            if broken[place]:
                error = engine.exclusion(self.config, seed, "returned a reward that is not a finite number below 1e30")
            span = slice(end - size, end)
            episode = Trajectory(
                task_seed=seed,
                tokens=tokens[span, 0],
                tags=tokens[span, 1:],
                logprobs=logprobs[span],
                action_mask=is_action[span],
                turns=turn_of[span],
                positions=places[:size],
                rewards=rewards[place][: 0 if error else lengths[place]],
                observations=(),
                replies=(),
                cut_replies=0,
                success=bool(played.success[place]),
                outcome="error" if error else "terminated" if played.done[place] else "turn_limit",
                error=error,
                reads=None if played.reads is None else self._reads(played.reads[place][: lengths[place]]),
            )
            yield place[0], episode

    def _reads(self, by_turn: np.ndarray) -> tuple[Read, ...]:
        """From what `skill_read` gave, [N, 3]."""
        reads = []
        for stop in (np.flatnonzero(by_turn[:, 0] >= 0) + 1).tolist():
            role, call, name = by_turn[stop - 1].tolist()
            if role >= len(ROLES) or not 0 < name <= call <= stop:
                raise UserError(
                    f"skill_read of the environment {self.config.name} gave {role, call, name} in turn {stop}. It must "
                    f"give a role below {len(ROLES)}, the turns that the call took, and those of its name among them."
                )
            reads.append(Read(ROLES[role], range(stop - call, stop), range(stop - name, stop)))
        return tuple(reads)

    def _check_ids(self, first: np.ndarray, tagged: np.ndarray) -> None:
        """The device would silently clamp an id that is out of range."""
        sizes = self.env.sizes
        if (
            tagged.min() < PAD
            or tagged[..., 0].max() >= sizes.vocab_size
            or tagged[..., 1:].max(initial=PAD) >= sizes.num_tags
            or (first[..., 0] == PAD).all(axis=-1).any()
        ):
            raise UserError(
                f"The environment {self.config.name} gave an observation out of range. Ids must lie below vocab_size "
                f"({sizes.vocab_size}) and tags below num_tags ({sizes.num_tags}), only -1 is padding, and the first "
                "observation needs a token."
            )

    def _with_text(self, episode: Trajectory) -> Trajectory:
        if episode.foreign:
            return episode
        spell = getattr(self.env.env, "spell", lambda tokens: " ".join(map(str, tokens[:, 0])))
        tagged, replies = np.column_stack([episode.tokens, episode.tags]), episode.tokens[episode.action_mask]
        shown = ~episode.action_mask
        seen = np.split(tagged[shown], np.searchsorted(episode.turns[shown], range(1, len(replies) + 1)))[:-1]
        try:
            observations = tuple(str(spell(tokens)) if len(tokens) else "" for tokens in seen)
        except Exception as error:
            raise UserError(
                f"spell of the environment {self.config.name} raised {user_code.describe(error)}. It gets one "
                "observation as a NumPy array [tokens, 1 + tags]. Correct it, or remove it."
            ) from error
        return dataclasses.replace(episode, observations=observations, replies=tuple(map(str, replies)))
