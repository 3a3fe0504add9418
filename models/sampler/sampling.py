"""From logits to tokens: penalties, temperature, top-k, top-p and min-p, in that order.

Axes: P members, B rows, V vocabulary.
"""

import jax
import jax.numpy as jnp

from esopt.models.config import SamplingConfig

_GROUP = 256  # Tokens. A larger vocabulary is sampled in two stages.
_SORTED_GROUP = 64  # For top-k, which on a GPU would sort the whole vocabulary.


def without_padding(logits: jax.Array, tokens: int | None) -> jax.Array:
    """`logits` [..., V] that give no mass to ids from `tokens` on. They stay finite, so the entropy is not NaN."""
    if tokens is None:
        return logits
    return jnp.where(jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1) < tokens, logits, -1e9)


def penalise(
    logits: jax.Array, in_context: jax.Array | None, in_reply: jax.Array | None, config: SamplingConfig
) -> jax.Array:
    """All [..., V]. A mask is None when its penalty is off.

    Repetition covers the prompt and the reply, presence the reply alone. Prompts name the very tokens
    that a right answer needs, so a presence penalty on them would punish right answers.
    """
    if in_context is not None:
        penalty = config.repetition_penalty
        logits = jnp.where(in_context, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)
    if in_reply is not None:
        logits -= config.presence_penalty * in_reply
    return logits


def truncate(logits: jax.Array, config: SamplingConfig) -> jax.Array:
    """`logits` [..., V], already divided by the temperature, with -inf for dropped tokens. Ties at a cut all stay."""
    candidates = logits
    if 0 < config.top_k < logits.shape[-1]:
        candidates = _largest(logits, config.top_k)
        logits = jnp.where(logits >= candidates[..., -1:], logits, -jnp.inf)
    if config.top_p < 1:
        logits = jnp.where(logits >= _nucleus_edge(candidates, config.top_p), logits, -jnp.inf)
    if config.min_p > 0:
        logits = jnp.where(logits >= logits.max(-1, keepdims=True) + jnp.log(config.min_p), logits, -jnp.inf)
    return logits


def _in_groups(logits: jax.Array, size: int) -> jax.Array:
    """[..., V] -> [..., groups, size], padded with -inf."""
    padding = [(0, 0)] * (logits.ndim - 1) + [(0, -logits.shape[-1] % size)]
    return jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(*logits.shape[:-1], -1, size)


def _largest(logits: jax.Array, count: int) -> jax.Array:
    """[..., count], in descending order. They lie in the groups with the largest maxima, so only those are sorted."""
    if 4 * count * _SORTED_GROUP <= logits.shape[-1]:
        groups = _in_groups(logits, _SORTED_GROUP)
        best = jax.lax.top_k(groups.max(axis=-1), count)[1]
        logits = jnp.take_along_axis(groups, best[..., None], axis=-2).reshape(*logits.shape[:-1], -1)
    return jax.lax.top_k(logits, count)[0]


def _nucleus_edge(logits: jax.Array, top_p: float) -> jax.Array:
    """[..., 1]: the lowest logit in the smallest set of likeliest tokens that holds `top_p` of the mass.

    Positive floats order as their bits do, so the edge's probability is found bit by bit, without a sort.
    """
    probabilities = jax.nn.softmax(logits)
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def try_bit(index: jax.Array, edge: jax.Array) -> jax.Array:
        raised = edge | (1 << (29 - index))  # 1.0 has 30 bits.
        mass = jnp.sum(probabilities, axis=-1, where=bits >= raised, keepdims=True)
        return jnp.where(mass >= top_p, raised, edge)

    edge = jax.lax.fori_loop(0, 30, try_bit, jnp.zeros_like(bits[..., :1]))
    return jnp.min(logits, axis=-1, where=bits >= edge, initial=jnp.inf, keepdims=True)


def sample(logits: jax.Array, keys: jax.Array, config: SamplingConfig) -> tuple[jax.Array, jax.Array]:
    """Tokens [P, B] and their log-probabilities (at temperature 1 if greedy), from `logits` [P, B, V].

    `keys` is [P, B], or [1, B] for all members. With Gumbel's trick, close distributions mostly give the same token
    for the same key, so members' rewards differ through their weights and not by chance. Choosing a group of tokens
    first, and then a token in it, takes a few hundred random numbers in place of V.
    """
    greedy, vocabulary = config.temperature == 0, logits.shape[-1]
    scores = logits if greedy else truncate(logits / config.temperature, config)
    size = min(vocabulary, _GROUP)
    groups = _in_groups(scores, size)
    masses = jax.nn.logsumexp(groups, axis=-1)
    by_group = groups.max(axis=-1) if greedy else masses
    draws = (size + by_group.shape[-1] * (size < vocabulary),)
    draw_gumbel = jax.vmap(jax.vmap(lambda key: jax.random.gumbel(key, draws)))
    gumbel = jnp.zeros((1, 1, *draws)) if greedy else draw_gumbel(keys)
    group = jnp.argmax(by_group + gumbel[..., -by_group.shape[-1] :], axis=-1)
    within = jnp.take_along_axis(groups, group[..., None, None], axis=2)[:, :, 0]
    place = jnp.argmax(within + gumbel[..., :size], axis=-1)
    chosen = jnp.take_along_axis(within, place[..., None], axis=-1)[..., 0]
    return group * size + place, chosen - jax.nn.logsumexp(masses, axis=-1)
