"""The compiled programs of the sampler: prefill, the copying of cached prefixes, and the decode loop.

The cache has R rows on each of S population shards. A program has W batch slots on each shard, and assigns them to
the rows that have work. Other axes: T tokens in a prefill chunk, N tokens in a reply, V vocabulary.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from esopt.core import target
from esopt.distributed import sharding
from esopt.distributed.jit import LOOP_PASSES, program
from esopt.models import decoder
from esopt.models.architecture import Architecture
from esopt.models.attention import ByView, Positions
from esopt.models.config import SamplingConfig
from esopt.models.decoder import PAD, States, Weights
from esopt.models.sampler import sampling, stopping

_TOKENS_BETWEEN_CHECKS = 4  # On a GPU, each check of a while loop's condition waits for the host.


class Chunks(NamedTuple):
    tokens: jax.Array  # [S, W, T] int32, ending in PAD.
    rows: jax.Array  # [S, W] int32
    starts: jax.Array  # [S, W] int32, the position of each first token.


class DecodeState(NamedTuple):
    """The replies that are being decoded. All int32 [S, R] unless noted."""

    last_token: jax.Array  # The one token of each row that is not in the cache yet,
    position: jax.Array  # and its position.
    budget: jax.Array  # The longest that the reply may get; 0 for a row that sits out.
    length: jax.Array  # Of the reply so far, including a stop token.
    stop_state: jax.Array
    tokens: jax.Array  # [S, R, N]
    logprobs: jax.Array  # [S, R, N] float32

    @property
    def decoding(self) -> jax.Array:
        return (self.stop_state != stopping.STOPPED) & (self.length < self.budget)


class Seen(NamedTuple):
    """Both [S, R, V] bool, or None where that penalty is off."""

    in_context: jax.Array | None
    in_reply: jax.Array | None


def _for_slots(weights: Weights, rows: jax.Array, rows_in_shard: int) -> Weights:
    """Gives each slot the perturbation of its row's member."""

    def select(noise: jax.Array) -> jax.Array:
        members = len(noise) // len(rows)
        if members <= 1:
            return noise
        selected = sharding.take_rows(
            noise.reshape(len(rows), members, *noise.shape[1:]), rows // (rows_in_shard // members)
        )
        return selected.reshape(-1, *noise.shape[1:])

    return weights._replace(perturbation=jax.tree.map(select, weights.perturbation))


def prefill(architecture: Architecture, weights: Weights, chunks: Chunks, before: States) -> States:
    """Writes the `chunks` into the cache `before`, which is donated. It computes no logits.

    All layers of a kind share one program, so compiling does not grow with depth. The host only queues them.
    """
    ends, blocks = decoder.split_weights(architecture, weights)
    (x, positions), states = embed_chunks(architecture, before[0][0].shape[1], ends, chunks), []
    for block, view, state in zip(blocks, architecture.view_indices, before, strict=True):
        x, state = sharding.paced(prefill_block(architecture, block is blocks[-1], block, x, positions[view], state))
        states.append(state)
    return tuple(states)


@program(static_argnames=("architecture", "rows_in_shard"))
def embed_chunks(
    architecture: Architecture, rows_in_shard: int, weights: Weights, chunks: Chunks
) -> tuple[jax.Array, ByView]:
    x = decoder.embed(architecture, _for_slots(weights, chunks.rows, rows_in_shard), chunks.tokens[..., None])
    return x, decoder.locate_slots(architecture, *chunks)


@program(static_argnames=("architecture", "is_last"), donate_argnames=("x", "state"))
def prefill_block(
    architecture: Architecture, is_last: bool, weights: Weights, x: jax.Array, positions: Positions, state: Any
) -> tuple[jax.Array, Any]:
    """Only the state of the last block is needed, which saves most of its work."""
    assert positions.rows is not None
    slot_weights = _for_slots(weights, positions.rows, state[0].shape[1])
    output, state = decoder.apply_block(architecture, slot_weights, x, positions, state)
    return x if is_last else output, state


@functools.partial(jax.jit, donate_argnames="states")
def copy_rows(states: States, sources: jax.Array, targets: jax.Array, count: int) -> States:
    """Copies the first `count` rows of `sources` to those of `targets`, in place. Both are [S, R]."""

    def copy(index: jax.Array, shard: Any, sources: jax.Array, targets: jax.Array) -> Any:
        return jax.tree.map(lambda leaf: leaf.at[targets[index]].set(leaf[sources[index]]), shard)

    on_all_shards = jax.vmap(copy, (None, 0, 0, 0))
    return jax.lax.fori_loop(0, count, lambda index, states: on_all_shards(index, states, sources, targets), states)


@program(static_argnames=("architecture", "config", "slots"), donate_argnames="states", skipped_on_a_cpu=LOOP_PASSES)
def decode(
    architecture: Architecture,
    config: SamplingConfig,
    slots: int,
    weights: Weights,
    stop_table: jax.Array,
    keys: jax.Array,
    fewest: int,
    progress: DecodeState,
    seen: Seen,
    states: States,
) -> tuple[DecodeState, jax.Array, States]:
    """Decodes until no shard has `fewest` unfinished rows. Also returns the number of steps.

    `keys` has one key for each row, into which the position in the reply is folded.
    """
    every_row = jnp.broadcast_to(jnp.arange(progress.length.shape[1]), progress.length.shape)

    def decode_token(loop: tuple[DecodeState, Seen, jax.Array, States]) -> tuple[DecodeState, Seen, jax.Array, States]:
        progress, seen, steps, states = loop
        rows, chosen, slot_weights = every_row, None, weights
        if slots < every_row.shape[1]:
            # The shortest go first, so that the slots stay full for as long as they can.
            lengths = jnp.where(progress.decoding, progress.length, progress.tokens.shape[2])
            rows = chosen = jnp.argsort(lengths)[:, :slots]
            slot_weights = _for_slots(weights, rows, every_row.shape[1])
        active, (in_context, in_reply), slot_keys = sharding.take_rows(
            (progress, seen, keys.reshape(every_row.shape)), rows
        )
        inputs = jnp.where(active.decoding, active.last_token, PAD)[..., None]
        positions = decoder.locate_slots(architecture, inputs, chosen, active.position)
        hidden, states = decoder.forward(architecture, slot_weights, inputs[..., None], positions, states)
        logits = decoder.logits(architecture, slot_weights, hidden[:, :, 0])
        logits = sampling.penalise(sampling.without_padding(logits, architecture.tokens), in_context, in_reply, config)
        token_keys = jax.vmap(jax.vmap(jax.random.fold_in))(slot_keys, active.length)
        token, logprob = sampling.sample(logits, token_keys, config)
        written = jnp.where(active.decoding, rows, every_row.shape[1])
        progress, seen = jax.vmap(functools.partial(_append, stop_table))(progress, seen, written, token, logprob)
        return progress, seen, steps + 1, states

    def decode_tokens(loop: Any) -> Any:
        count = min(_TOKENS_BETWEEN_CHECKS, progress.tokens.shape[2])
        return jax.lax.fori_loop(0, count, lambda _, loop: decode_token(loop), loop)

    progress, _, steps, states = jax.lax.while_loop(
        lambda loop: loop[0].decoding.sum(axis=1).max() >= fewest,
        decode_tokens if target.current().platform == "gpu" else decode_token,
        (progress, seen, jnp.int32(0), states),
    )
    return sharding.replicated(progress), steps, states


def _append(
    stop_table: jax.Array, progress: DecodeState, seen: Seen, rows: jax.Array, token: jax.Array, logprob: jax.Array
) -> tuple[DecodeState, Seen]:
    """On one shard. `rows`, `token` and `logprob` are [W]. Writes to a row out of range are dropped."""
    end = (rows, progress.length[rows])
    longer = progress._replace(
        last_token=progress.last_token.at[rows].set(token),
        position=progress.position.at[rows].add(1),
        length=progress.length.at[rows].add(1),
        stop_state=progress.stop_state.at[rows].set(stop_table[progress.stop_state[rows], token]),
        tokens=progress.tokens.at[end].set(token),
        logprobs=progress.logprobs.at[end].set(logprob),
    )
    return longer, jax.tree.map(lambda mask: mask.at[rows, token].set(True), seen)
