"""The decoder of all families in `families.py`, as pure functions of flat parameters.

A block's modules are named so that parameter paths match Hugging Face's. Matmuls run in the weights' type;
the residual stream, norms and softmax stay in float32. Axes: P members, B rows, T tokens, D width,
V vocabulary, F tags of a token.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, cast

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.typing import DTypeLike

from esopt.core import target
from esopt.distributed import sharding
from esopt.models import attention, delta_net, lora
from esopt.models.architecture import Architecture
from esopt.models.attention import ByView, Positions
from esopt.models.layers import Dense, Embedding, LowRank, PerMember, RMSNorm

PAD = -1
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_TAGS, _NORM, _BLOCKS = "model.embed_tags.weight", "model.norm.weight", "model.layers."

Params = dict[str, jax.Array]  # By Hugging Face name, in Hugging Face orientation.
Perturbation = dict[str, LowRank | PerMember | jax.Array]  # By the same names; a name that is absent is unperturbed.


class Weights(NamedTuple):
    """What a batch of members computes with."""

    params: Params
    perturbation: Perturbation | None = None

    @property
    def dtype(self) -> jnp.dtype:
        return next(iter(self.params.values())).dtype


States = tuple[Any, ...]  # One for each layer. Callers rely only on `sharded()` and on leaves of [P, B, ...].


class Cache(NamedTuple):
    length: jax.Array  # [P, B] int32, tokens seen by each row.
    layers: States


class MLP(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        arch = self.architecture
        gate = Dense(arch.mlp_width, arch.mlp_bias, name="gate_proj")(x)
        up = Dense(arch.mlp_width, arch.mlp_bias, name="up_proj")(x)
        gate = jax.nn.gelu(gate, approximate=True) if arch.activation == "gelu" else jax.nn.silu(gate)
        return Dense(arch.width, arch.mlp_bias, shares_input=False, name="down_proj")(gate * up)


class Block(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: jax.Array, positions: Positions, state: Any) -> tuple[jax.Array, Any]:
        arch = self.architecture
        norm = functools.partial(RMSNorm, arch.norm_eps, arch.zero_centred_norms)
        if not arch.heads:  # A small policy without memory.
            return sharding.by_rows(x + MLP(arch, name="mlp")(norm(name="post_attention_layernorm")(x))), state
        if isinstance(state, delta_net.Memory):
            mix: nn.Module = delta_net.DeltaNet(arch, name="linear_attn")
        else:
            mix = attention.Attention(arch, name="self_attn")
        mixed, state = mix(norm(name="input_layernorm")(x), positions, state)
        # One name, two places: with sandwich norms it acts on attention's output, and otherwise on the MLP's input.
        post_attention, mlp = norm(name="post_attention_layernorm"), MLP(arch, name="mlp")
        if arch.sandwich_norms:
            x = sharding.by_rows(x + post_attention(sharding.by_rows(mixed)))
            fed = sharding.by_rows(mlp(norm(name="pre_feedforward_layernorm")(x)))
            x += norm(name="post_feedforward_layernorm")(fed)
        else:
            x = sharding.by_rows(x + mixed)
            x += mlp(post_attention(x))
        return sharding.by_rows(x), state


def split_weights(architecture: Architecture, weights: Weights) -> tuple[Weights, list[Weights]]:
    """The weights outside the blocks, and each block's weights under names that are the same in every block."""

    def split(tensors: dict[str, Any]) -> list[dict[str, Any]]:
        parts: list[dict[str, Any]] = [{} for _ in range(architecture.layers + 1)]
        for name, tensor in tensors.items():
            index, _, inner = name.removeprefix(_BLOCKS).partition(".")
            if name.startswith(_BLOCKS):
                parts[1 + int(index)][inner] = tensor
            else:
                parts[0][name] = tensor
        return parts

    ends, *blocks = map(Weights, split(weights.params), split(weights.perturbation or {}))
    return ends, blocks


def _apply(layer: nn.Module, name: str, weights: Weights, x: jax.Array, method: str | None = None) -> jax.Array:
    """Applies a `layer` whose only parameter is the tensor `name`."""
    noise = (weights.perturbation or {}).get(name)
    variables: dict[str, Any] = {"params": {"weight": weights.params[name]}, "noise": {"weight": noise}}
    return cast(jax.Array, layer.apply(variables, x, method=method))


def embed(architecture: Architecture, weights: Weights, tagged: jax.Array) -> jax.Array:
    """[P, B, T, 1 + F] -> [P, B, T, D]. A token is its id and then its tags, any of which may be PAD."""
    ids = sharding.by_rows(tagged[..., 0])
    x = _apply(Embedding(architecture.vocab_size, architecture.width), EMBEDDING, weights, ids)
    if architecture.embedding_scale != 1:
        x *= architecture.embedding_scale
    if architecture.tags:
        one_hots = (jax.nn.one_hot(tags, architecture.tags) for tags in jnp.unstack(tagged, axis=-1)[1:])
        counts = sum(one_hots, jnp.zeros((*x.shape[:-1], architecture.tags)))
        x += _apply(Dense(architecture.width), _TAGS, weights, counts)
    return sharding.by_rows(x)


@functools.partial(jax.jit, static_argnums=0)
def apply_block(
    architecture: Architecture, weights: Weights, x: jax.Array, positions: Positions, state: Any
) -> tuple[jax.Array, Any]:
    """Jitted so that all layers share one trace, which saves seconds and memory at every compilation."""
    flat = lora.base(weights.params), weights.perturbation or lora.as_perturbation(weights.params)
    params, noise = (traverse_util.unflatten_dict(tensors, sep=".") for tensors in flat)
    variables = {"params": params, "noise": noise}
    return cast(tuple[jax.Array, Any], Block(architecture).apply(variables, x, positions, state))


def final_norm(architecture: Architecture, weights: Weights, x: jax.Array) -> jax.Array:
    return _apply(RMSNorm(architecture.norm_eps, architecture.zero_centred_norms), _NORM, weights, x)


def logits(architecture: Architecture, weights: Weights, hidden: jax.Array) -> jax.Array:
    """[P, ..., D] -> float32 [P, ..., V]. A separate call, so that it runs only on the needed positions."""
    if architecture.tied_embeddings:
        return _apply(Embedding(architecture.vocab_size, architecture.width), EMBEDDING, weights, hidden, "attend")
    return _apply(Dense(architecture.vocab_size), HEAD, weights, hidden)


def forward(
    architecture: Architecture, weights: Weights, tagged: jax.Array, positions: ByView, before: States
) -> tuple[jax.Array, States]:
    """Hidden states [P, B, T, D], and the layers' states with the new tokens in them."""
    ends, blocks = split_weights(architecture, weights)
    x, states = embed(architecture, ends, tagged), []
    # Unrolled: a loop over the layers would copy each one's weights at every token.
    for block, view, state in zip(blocks, architecture.view_indices, before, strict=True):
        x, state = apply_block(architecture, block, x, positions[view], state)
        states.append(state)
    return final_norm(architecture, ends, x), tuple(states)


def forward_tagged(
    architecture: Architecture, weights: Weights, tagged: jax.Array, cache: Cache, needs_gradient: bool = True
) -> tuple[jax.Array, Cache]:
    """Appends `tagged` [P, B, T, 1 + F] to `cache`, and returns hidden states [P, B, T, D] with it.

    Without a gradient, attention skips the part of a long cache that is still empty.
    """
    chex.assert_shape(tagged, (*cache.length.shape, None, None))
    valid = sharding.by_rows(tagged[..., 0] != PAD)
    by_view = attention.locate(architecture, cache.length, valid)
    positions = tuple(dataclasses.replace(each, needs_gradient=needs_gradient) for each in by_view)
    hidden, states = forward(architecture, weights, tagged, positions, cache.layers)
    return hidden, Cache(sharding.by_rows(cache.length + valid.sum(-1)), states)


def locate_slots(architecture: Architecture, tokens: jax.Array, rows: jax.Array | None, starts: jax.Array) -> ByView:
    """For generation, where only some rows have work. There is no gradient, and the caller keeps the rows' lengths.

    Batch slot (p, b) writes its `tokens` [P, B, T], which may end in PAD, to row (p, `rows[p, b]`) of the cache, from
    position `starts[p, b]` on. If T > 1, a slot may continue an earlier slot's row. Without `rows`, slot and row are
    the same. A recurrent model can only continue a row at its end, or restart it at position 0.
    """
    valid, rows, starts = jax.tree.map(sharding.by_rows, (tokens != PAD, rows, starts))
    by_view = attention.locate(architecture, starts, valid)
    return tuple(dataclasses.replace(positions, rows=rows, needs_gradient=False) for positions in by_view)


def empty_state(
    architecture: Architecture, is_recurrent: bool, rows: tuple[int, int], capacity: int, dtype: DTypeLike
) -> Any:
    """One layer's KV cache, or its recurrent memory."""
    if is_recurrent and architecture.delta_net:
        return delta_net.empty_memory(architecture.delta_net, rows)
    return attention.empty_key_values(architecture, rows, capacity, dtype)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def empty_cache(architecture: Architecture, rows: tuple[int, int], capacity: int, dtype: DTypeLike) -> Cache:
    """Room for `capacity` tokens in each of `rows` = (P, B)."""
    layers = (empty_state(architecture, kind, rows, capacity, dtype) for kind in architecture.is_recurrent)
    return Cache(sharding.by_rows(jnp.zeros(rows, jnp.int32)), tuple(layers))


@functools.partial(jax.jit, static_argnums=(0, 2, 3, 4))
def enlarge_state(
    architecture: Architecture, state: Any, rows: tuple[int, int], capacity: int, dtype: DTypeLike
) -> Any:
    """A copy of one layer's state with more room. One row per member is repeated for all B rows."""

    def fill(room: jax.Array, content: jax.Array) -> jax.Array:
        content = jnp.broadcast_to(content, (*rows, *content.shape[2:]))
        return jax.lax.dynamic_update_slice(room, content, (0,) * room.ndim)

    empty = empty_state(architecture, isinstance(state, delta_net.Memory), rows, capacity, dtype)
    return jax.tree.map(fill, empty, state).sharded()


@functools.cache
def parameter_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """By Hugging Face name, in sorted order."""
    plain, width = dataclasses.replace(architecture, attention="plain"), architecture.width

    def block_params(is_recurrent: bool) -> Any:
        positions = attention.locate(plain, jnp.zeros((1, 1), jnp.int32), jnp.ones((1, 1, 1), bool))[0]
        state = empty_state(plain, is_recurrent, (1, 1), 1, jnp.float32)
        params = Block(plain).init(jax.random.key(0), jnp.zeros((1, 1, 1, width)), positions, state)["params"]
        return traverse_util.flatten_dict(params, sep=".")

    with target.compiling_for(target.Target("cpu")):  # Shapes are the same everywhere, and this starts no backend.
        by_kind = jax.eval_shape(lambda: {kind: block_params(kind) for kind in set(plain.is_recurrent)})
    shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (plain.vocab_size, width), _NORM: (width,)}
    if plain.tags:
        shapes[_TAGS] = (width, plain.tags)
    if not plain.tied_embeddings:
        shapes[HEAD] = shapes[EMBEDDING]
    for index, kind in enumerate(plain.is_recurrent):
        shapes |= {f"{_BLOCKS}{index}.{name}": leaf.shape for name, leaf in by_kind[kind].items()}
    return dict(sorted(shapes.items()))
