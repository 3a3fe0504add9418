import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from esopt.core import target
from esopt.core.errors import UserError
from esopt.distributed.jit import Program
from esopt.models import decoder, logprobs
from esopt.models.config import SamplingConfig
from tests.support import tiny

WARM = SamplingConfig(temperature=0.7)
RECURRENT, ATTENDING = tiny.HYBRID["layer_types"]


def sequences(prefixes, rows, tokens):
    rng, shape = np.random.default_rng(0), (prefixes, rows, tokens)
    sources = np.broadcast_to(np.arange(tokens), shape)
    prefix = rng.integers(272, size=(prefixes, 1, 5, 1))
    prefix[0, 0, 3:] = -1
    return logprobs.Sequences(
        prefix, rng.integers(272, size=(*shape, 1)), sources, rng.integers(272, size=shape), sources
    )


def gradient(architecture, remat, config=WARM):
    def total(params, batch):
        hidden = logprobs.hidden_states(architecture, params, batch, remat)
        scores = logprobs.score(architecture, config, params, hidden, batch)
        return scores.logprobs.sum() + scores.entropy.sum(), scores

    return Program(jax.grad(total, has_aux=True))


def test_a_temperature_of_zero_is_refused(model):
    batch = logprobs.TokenBatch(sequences(1, 1, 2), np.array([[0, 1]]), np.ones((1, 2), bool), np.zeros((1, 2)))
    with pytest.raises(UserError, match="temperature above 0"):
        model.logprobs(model.load_params(), batch, temperature=0.0)


def test_chunks_and_remat_change_neither_scores_nor_gradient(model, monkeypatch):
    params, batch = model.weights.load(), sequences(2, 3, 7)
    whole, _ = gradient(model.architecture, False)(params, batch)
    monkeypatch.setattr(logprobs, "_LOGITS_AT_ONCE", 1)
    monkeypatch.setattr(logprobs, "_FEWEST_TARGETS_AT_ONCE", 11)
    chunked, scores = gradient(model.architecture, True)(params, batch)
    for name in whole:
        np.testing.assert_allclose(chunked[name], whole[name], atol=2e-3, rtol=1e-3)
    for slab, row in np.ndindex(2, 3):
        ids = [token for token in (*batch.prefix[slab, 0, :, 0], *batch.rest[slab, row, :, 0]) if token >= 0]
        slow = scipy.special.log_softmax(tiny.slow_logits(model.architecture, params, ids)[-7:] / 0.7, axis=-1)
        np.testing.assert_allclose(scores.logprobs[slab, row], slow[range(7), batch.targets[slab, row]], atol=1e-4)
        np.testing.assert_allclose(scores.entropy[slab, row], -(np.exp(slow) * slow).sum(-1), atol=1e-4)


@pytest.mark.parametrize("kinds", [3 * [ATTENDING], 2 * [RECURRENT, RECURRENT, ATTENDING]], ids=["model", "hybrid"])
def test_kernels_and_the_loop_over_layers_change_neither_scores_nor_gradient(tmp_path, kinds):
    """Layers of one kind, or twice a run of two recurrent layers and one with attention."""
    is_hybrid, batch = RECURRENT in kinds, sequences(2, 2, 7)
    changes = tiny.HYBRID | {"layer_types": kinds} if is_hybrid else {}
    folder = tiny.write_model(tmp_path, num_hidden_layers=len(kinds), **changes)
    model = tiny.find(folder, attention="plain")
    if not is_hybrid:  # Two branches: from the prefix's second token, and from its third.
        forks = np.array([(2, 0), (2, 1), (2, 2), (3, 0), (3, 1), (3, 2), (3, 3)])
        batch = batch._replace(forks=np.broadcast_to(forks, (2, 2, 7, 2)))
    params = model.weights.load()
    expected = gradient(model.architecture, False)(params, batch)
    fused = gradient(dataclasses.replace(model.architecture, attention="fused"), True)(params, batch)
    with target.compiling_for(target.Target("tpu")):
        looped = gradient(model.architecture, True)(params, batch)
    for way, actual in [("fused", fused), ("loop", looped)]:
        for ours, plain in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(ours, plain, atol=2e-4 * max(np.abs(plain).max(), 1), err_msg=way)


def test_a_target_outside_the_cut_stays_finite(model):
    gradients, scores = gradient(model.architecture, False, dataclasses.replace(WARM, top_k=2))(
        model.weights.load(), sequences(1, 2, 7)
    )
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((gradients, scores)))
    assert (scores.logprobs > scores.uncut_logprobs).all()


def scratch_bytes(architecture, remat, batch):
    params = {
        name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in decoder.parameter_shapes(architecture).items()
    }
    return gradient(architecture, remat).lower(params, batch).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.cpu
def test_the_logits_of_a_large_vocabulary_never_exist_at_once(model):
    architecture, batch = dataclasses.replace(model.architecture, vocab_size=150_000), sequences(8, 8, 64)
    assert scratch_bytes(architecture, True, batch) < batch.targets.size * 150_000 * 4 / 4


@pytest.mark.cpu
def test_remat_saves_memory(model):
    architecture, batch = dataclasses.replace(model.architecture, layers=5), sequences(2, 8, 128)
    assert scratch_bytes(architecture, True, batch) < scratch_bytes(architecture, False, batch) / 2
