import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from esopt.config import ESConfig
from esopt.core import target
from esopt.models import decoder, delta_net, layers
from esopt.models.decoder import Weights
from esopt.models.sampler import decode_loop
from esopt.population import NoisyPopulation
from tests.support import tiny

TOKENS = np.random.default_rng(0).integers(272, size=(4, 2, 9))


@pytest.mark.parametrize(("changes", "rank"), [({}, 1), ({"tie_word_embeddings": False}, 3), (tiny.HYBRID, 1)])
def test_batched_members_match_a_slow_pass_over_written_out_weights(tmp_path, changes, rank):
    model = tiny.find(tiny.write_model(tmp_path, **changes))
    params, config = model.weights.load(), ESConfig(population=4, rank=rank)
    weights = NoisyPopulation(params, dict.fromkeys(params, 1.0), jax.random.key(0), 0.05, config).weights(np.arange(4))
    assert weights.perturbation.keys() == params.keys()
    ours = tiny.our_logits(model.architecture, weights, TOKENS)
    for member, row in np.ndindex(4, 2):
        slow = tiny.slow_logits(model.architecture, tiny.member_params(weights, member), TOKENS[member, row])
        np.testing.assert_allclose(ours[member, row], slow, atol=1e-4)


def test_padding_anywhere_and_a_cache_change_only_rounding(each_model):
    arch, weights = each_model.architecture, Weights(each_model.weights.load())
    valid = np.random.default_rng(1).random(TOKENS.shape) < 0.6
    cache, pieces = decoder.empty_cache(arch, (4, 2), 9, jnp.float32), []
    for block in (slice(0, 3), slice(3, 6), slice(6, 9)):
        hidden, cache = tiny.forward(arch, weights, TOKENS[..., block], valid[..., block], cache)
        pieces.append(decoder.logits(arch, weights, hidden))
    ours = np.concatenate(pieces, axis=2)
    np.testing.assert_array_equal(cache.length, valid.sum(-1))
    for row in np.ndindex(4, 2):
        slow = tiny.slow_logits(arch, weights.params, TOKENS[row][valid[row]])
        np.testing.assert_allclose(ours[row][valid[row]], slow, atol=1e-4)


def test_chunks_of_a_recurrent_layer_match_its_steps_when_all_keys_are_alike(hybrid):
    tokens = np.random.default_rng(2).integers(272, size=150)
    tokens[40:140] = 7  # The worst case for the triangular inverse.
    ours = tiny.our_logits(hybrid.architecture, Weights(hybrid.weights.load()), tokens[None, None])[0, 0]
    np.testing.assert_allclose(ours, tiny.slow_logits(hybrid.architecture, hybrid.weights, tokens), atol=1e-4)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_each_platforms_triangular_inverse(platform):
    matrices = np.stack([np.ones((24, 24)), np.random.default_rng(0).uniform(-0.3, 0.3, (24, 24))])
    with target.compiling_for(target.Target(platform)):
        ours = jax.jit(delta_net._unit_lower_inverse)(matrices)
    np.testing.assert_allclose(ours, np.linalg.inv(np.tril(matrices, -1) + np.eye(24)), atol=1e-5)


def test_a_product_in_bfloat16_has_its_gradients_in_bfloat16_too():
    rng = np.random.default_rng(0)
    x, weight = (jnp.asarray(rng.normal(size=(2, rows, 16)), jnp.bfloat16) for rows in (80, 24))
    grads = rng.normal(size=(2, 80, 24)).astype(np.float32)
    backward = jax.vjp(layers.times_transpose, x, weight)[1]
    for ours, slow in zip(backward(grads), (grads @ np.float32(weight), grads.mT @ np.float32(x)), strict=True):
        np.testing.assert_allclose(np.float32(ours), slow, atol=0.01 * np.abs(slow).max())
    products = [step for step in jax.make_jaxpr(backward)(grads).eqns if step.primitive.name == "dot_general"]
    assert [operand.aval.dtype for step in products for operand in step.invars] == 4 * [jnp.bfloat16]


def test_bfloat16_stays_near_float32(each_model):
    params = each_model.weights.load()
    halved = {name: tensor.astype(jnp.bfloat16) for name, tensor in params.items()}
    exact, rounded = (tiny.our_logits(each_model.architecture, Weights(p), TOKENS) for p in (params, halved))
    assert 0 < np.abs(exact - rounded).mean() < 0.03 * exact.std()


def test_reading_a_prompt_compiles_the_same_programs_at_any_depth(model, compilations):
    def count(layers):
        arch = dataclasses.replace(model.architecture, layers=layers)
        params = {name: np.ones(shape, np.float32) for name, shape in decoder.parameter_shapes(arch).items()}
        tokens, cache = np.zeros((1, 3, 5), np.int32), decoder.empty_cache(arch, (1, 3), 128, jnp.float32)
        compilations.clear()
        decode_loop.prefill(
            arch, Weights(params), decode_loop.Chunks(tokens, tokens[..., 0], tokens[..., 0]), cache.layers
        )
        return len(compilations)

    assert count(3) == count(9) == 3  # The embedding, a block, and the last block.


def test_the_segments_of_a_long_recurrent_layer_match_its_steps(hybrid, monkeypatch):
    monkeypatch.setattr(delta_net, "_SEGMENT", 64)
    tokens = np.random.default_rng(3).integers(272, size=141)
    ours = tiny.our_logits(hybrid.architecture, Weights(hybrid.weights.load()), tokens[None, None])[0, 0]
    np.testing.assert_allclose(ours, tiny.slow_logits(hybrid.architecture, hybrid.weights, tokens), atol=1e-4)


def test_the_triangular_inverse_and_its_gradient_match_a_general_one():
    matrix, weights = np.random.default_rng(0).normal(size=(2, 3, 11, 11)).astype(np.float32) / 3

    def results(invert):
        inverse, pull_back = jax.vjp(invert, matrix)
        return inverse, *pull_back(weights)

    slow = results(lambda matrix: jnp.linalg.inv(jnp.eye(11)[None] + jnp.tril(matrix, -1)))
    np.testing.assert_allclose(results(delta_net._unit_lower_inverse), slow, atol=1e-5)


def test_a_frequent_tokens_gradient_does_not_stall_in_bfloat16(model):
    def total(table):
        weights = Weights({"model.embed_tokens.weight": table})
        return decoder.embed(model.architecture, weights, jnp.ones((1, 1, 4096, 1), int)).sum()

    gradient = jax.grad(total)(jnp.zeros((model.architecture.vocab_size, model.architecture.width), jnp.bfloat16))
    assert gradient[:3, 0].tolist() == [0, 4096, 0]
