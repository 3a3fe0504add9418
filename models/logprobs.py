"""Log-probabilities of tokens that were sampled earlier, differentiably and as the sampler saw them.

Axes: P prefixes, B rows that share each, U tokens of a prefix, T tokens after it, F tags, A targets in a row,
D width, V vocabulary.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from esopt.core import target
from esopt.distributed import sharding
from esopt.models import decoder, training_pass
from esopt.models.architecture import Architecture
from esopt.models.config import SamplingConfig
from esopt.models.decoder import PAD, Params, Weights
from esopt.models.sampler import sampling

_LOGITS_AT_ONCE = 2**23  # 32 MB in float32, which a CPU's caches hold.
_LOGITS_ON_AN_ACCELERATOR = 2**28  # 1 GB. With fewer, it would spend its time on the output matrix's gradient.
_FEWEST_TARGETS_AT_ONCE = 128  # Fewer would not pay for reading the output matrix.


class Sequences(NamedTuple):
    prefix: jax.Array  # [P, 1, U, 1 + F] int32, ids and tags, with PAD for padding.
    rest: jax.Array  # [P, B, T, 1 + F] int32
    sources: jax.Array  # [P, B, A] int32, where in `rest` the token before each target stands.
    targets: jax.Array  # [P, B, A] int32
    reply_starts: jax.Array  # [P, B, A] int32, where in `rest` each target's reply begins.
    # [P, B, T, 2] int32, if `rest` packs several branches that each fork off `prefix`: how many prefix tokens the
    # branch sees, and the token's index in its branch. A recurrent model can only fork at the end of the prefix.
    forks: jax.Array | None = None


class TokenBatch(NamedTuple):
    """E episodes, each with up to A tokens that the model wrote."""

    sequences: Sequences
    index: Any  # [E, A] int32, each token's place among the flattened targets of `sequences`.
    mask: Any  # [E, A] bool, False for padding.
    old_logprobs: Any  # [E, A] float32, as they were sampled.


class Scores(NamedTuple):
    """All [P, B, A], at the sampler's temperature and under its penalties."""

    logprobs: jax.Array  # After top-k, top-p and min-p.
    uncut_logprobs: jax.Array
    entropy: jax.Array  # Of the uncut distribution.


def hidden_states(architecture: Architecture, params: Params, sequences: Sequences, remat: bool) -> jax.Array:
    """[P, B, A, D], from which the targets were predicted. A prefix is computed once for its B rows."""
    at_sources = functools.partial(jnp.take_along_axis, indices=sequences.sources[..., None], axis=2)
    run_blocks = functools.partial(training_pass.run_blocks, architecture, params, sequences.prefix, remat=remat)
    if architecture.heads:
        x = at_sources(run_blocks(sequences.rest, sequences.forks))
    else:  # Without attention, no other token reaches a target.
        x = run_blocks(at_sources(sequences.rest), None)
    return decoder.final_norm(architecture, Weights(params), x)


def score(
    architecture: Architecture, config: SamplingConfig, params: Params, hidden: jax.Array, sequences: Sequences
) -> Scores:
    """Logits exist for one chunk of targets at a time, in the backward pass too."""
    score_shard = functools.partial(_score_shard, architecture, config, params)
    if not sharding.member_axis(len(hidden)):
        return score_shard(hidden, sequences)
    # Each population shard cuts its own targets into chunks.
    count = sharding.shards(sharding.POPULATION)
    split = jax.tree.map(
        lambda array: sharding.by_rows(array.reshape(count, -1, *array.shape[1:])), (hidden, sequences)
    )
    return Scores(*(part.reshape(sequences.targets.shape) for part in jax.vmap(score_shard)(*split)))


def plain_logprobs(architecture: Architecture, params: Params, sequences: Sequences, remat: bool) -> jax.Array:
    """[P, B, A], under the model's own distribution."""
    hidden = hidden_states(architecture, params, sequences, remat)
    return score(architecture, SamplingConfig(temperature=1.0), params, hidden, sequences).logprobs


def _score_shard(
    architecture: Architecture, config: SamplingConfig, params: Params, hidden: jax.Array, sequences: Sequences
) -> Scores:
    shape, count = sequences.targets.shape, sequences.targets.size
    flat_hidden = hidden.reshape(count, -1)

    def score_chunk(index: jax.Array) -> Scores:
        place = jnp.unravel_index(index, shape)
        logits = decoder.logits(architecture, Weights(params), flat_hidden[index][None])[0]
        logits = jax.lax.optimization_barrier(logits)  # Fused with the softmax, the matmul is three times slower.
        logits = sampling.without_padding(logits, architecture.tokens)
        logits = sampling.penalise(logits, *_tokens_seen(sequences, place, logits.shape[-1], config), config)
        return _scores(logits / config.temperature, sequences.targets[place], config)

    logits_at_once = _LOGITS_AT_ONCE if target.current().is_cpu else _LOGITS_ON_AN_ACCELERATOR
    chunks = -(-count // max(logits_at_once // architecture.vocab_size, _FEWEST_TARGETS_AT_ONCE))
    if chunks == 1:
        scores = score_chunk(jnp.arange(count))
    else:
        indices = jnp.arange(count + -count % chunks).clip(max=count - 1).reshape(chunks, -1)
        scores = jax.lax.map(jax.checkpoint(score_chunk), indices)
    return Scores(*(part.ravel()[:count].reshape(shape) for part in scores))


def _scores(logits: jax.Array, targets: jax.Array, config: SamplingConfig) -> Scores:
    """Of `targets` [N] under `logits` [N, V]."""
    is_target = jax.nn.one_hot(targets, logits.shape[-1], dtype=bool)
    uncut = jax.nn.log_softmax(logits)
    logprobs = uncut_logprobs = jnp.sum(uncut, axis=-1, where=is_target)
    if config.top_k or config.top_p < 1 or config.min_p:
        # After an update a target may fall outside the cut, where its log-probability would be -inf.
        kept = is_target | jnp.isfinite(sampling.truncate(jax.lax.stop_gradient(logits), config))
        logprobs -= jax.nn.logsumexp(uncut, axis=-1, where=kept)
    return Scores(logprobs, uncut_logprobs, -jnp.sum(jnp.exp(uncut) * uncut, axis=-1))


def _tokens_seen(
    sequences: Sequences, place: tuple[jax.Array, ...], vocab_size: int, config: SamplingConfig
) -> tuple[jax.Array | None, jax.Array | None]:
    """[N, V] masks of the context and of the reply before the N targets at `place`; None without that penalty."""

    def mark(ids: jax.Array, wanted: jax.Array) -> jax.Array:
        seen = jnp.zeros((len(ids), vocab_size), bool)
        return seen.at[jnp.arange(len(ids))[:, None], ids].max(wanted & (ids != PAD))

    prefix, rest = sequences.prefix[place[0], 0, :, 0], sequences.rest[place[0], place[1], :, 0]
    index = jnp.arange(rest.shape[1])[None]
    earlier = index <= sequences.sources[place][:, None]
    in_context = in_reply = None
    if config.repetition_penalty != 1:
        in_context = mark(prefix, jnp.bool_(True)) | mark(rest, earlier)
    if config.presence_penalty:
        in_reply = mark(rest, earlier & (index >= sequences.reply_starts[place][:, None]))
    return in_context, in_reply
