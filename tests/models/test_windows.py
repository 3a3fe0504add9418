"""Each path through a model with sliding windows, against the slow decoder. All contexts outgrow the window."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.special

from esopt.config import ESConfig
from esopt.core import target
from esopt.distributed import mesh
from esopt.distributed.jit import Program
from esopt.models import logprobs
from esopt.models.config import SamplingConfig
from esopt.models.sampler import buckets, stopping
from esopt.models.sampler.scheduler import Batch, Sampler
from esopt.population import NoisyPopulation
from tests.support import tiny

# The first branch is longer than the window, and the second one's window begins inside the prefix.
FORKS = np.array([(3, index) for index in range(6)] + [(6, index) for index in range(4)])


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return tiny.find(tiny.write_model(tmp_path_factory.mktemp("gemma"), **tiny.GEMMA))


def assert_members_decode_as_in_a_full_pass(model, attention):
    architecture, params, rng = (
        dataclasses.replace(model.architecture, attention=attention),
        model.load_params(),
        np.random.default_rng(0),
    )
    population = NoisyPopulation(params, dict.fromkeys(params, 1.0), jax.random.key(0), 0.05, ESConfig(population=2))
    weights, prefix = population.weights(np.arange(2)), rng.integers(272, size=70).tolist()
    config, stops = SamplingConfig(max_new_tokens=6, temperature=1.0), stopping.stop_table(272, range(0, 272, 6))
    batch = Batch(Sampler(architecture, config, stops, 120), weights, (2, 2))
    contexts = {row: prefix + rng.integers(272, size=rng.integers(1, 20)).tolist() for row in np.ndindex(2, 2)}
    for _ in range(2):
        for row, reply in batch.reply(contexts, jax.random.split(jax.random.key(0), 4)).items():
            ids, count = contexts[row] + reply.tokens, len(reply.tokens)
            logits = tiny.slow_logits(architecture, tiny.member_params(jax.device_get(weights), row[0]), ids[:-1])
            slow = scipy.special.log_softmax(logits[-count:], axis=-1)[range(count), reply.tokens]
            np.testing.assert_allclose(reply.logprobs, slow, atol=1e-4)
            contexts[row] = [*ids, 5, 6, 7]


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(buckets, "CPU", buckets.Sizes(*2 * [buckets.Block(2, 8)], fewest_decoding=2, span=24))


@pytest.mark.parametrize("attention", ["plain", "fused"])
def test_chunked_prefill_and_cached_decoding_of_perturbed_members(gemma, small_batches, attention):
    assert_members_decode_as_in_a_full_pass(gemma, attention)


@pytest.mark.mesh
@pytest.mark.parametrize("attention", ["plain", "fused"])
def test_decoding_on_a_model_axis(gemma, small_batches, attention):
    with mesh.use(4, jax.devices()):
        assert_members_decode_as_in_a_full_pass(gemma, attention)


def sequences(forks):
    rng, shape = np.random.default_rng(0), (2, 2, len(FORKS))
    prefix, sources = rng.integers(272, size=(2, 1, 8, 1)), np.broadcast_to(np.arange(len(FORKS)), shape)
    prefix[0, 0, 6:] = -1
    rest, targets = rng.integers(272, size=(*shape, 1)), rng.integers(272, size=shape)
    return logprobs.Sequences(
        prefix, rest, sources, targets, sources, np.broadcast_to(FORKS, (*shape, 2)) if forks else None
    )


def slow_logprobs(architecture, params, batch):
    result = np.zeros(batch.targets.shape)
    for slab, row, place in np.ndindex(result.shape):
        fork, index = (None, place) if batch.forks is None else FORKS[place]
        ids = [*batch.prefix[slab, 0, :fork, 0], *batch.rest[slab, row, place - index : place + 1, 0]]
        logits = tiny.slow_logits(architecture, params, [token for token in ids if token >= 0])[-1]
        result[slab, row, place] = scipy.special.log_softmax(logits)[batch.targets[slab, row, place]]
    return result


@pytest.mark.parametrize(("attention", "platform", "forks"), [("fused", None, False), ("plain", "tpu", True)])
def test_the_training_pass_and_its_gradient(gemma, attention, platform, forks):
    """On a TPU the layers are a loop."""
    architecture, batch = dataclasses.replace(gemma.architecture, attention=attention), sequences(forks)

    def total(params, batch):
        scores = logprobs.plain_logprobs(architecture, params, batch, remat=True)
        return scores.sum(), scores

    params, rng = dict(gemma.weights), np.random.default_rng(1)
    with target.compiling_for(target.Target(platform) if platform else target.current()):
        gradient, scores = Program(jax.grad(total, has_aux=True))(params, batch)
    direction = {name: rng.normal(size=tensor.shape) for name, tensor in params.items()}
    above, below = (
        slow_logprobs(architecture, {name: params[name] + step * direction[name] for name in params}, batch)
        for step in (1e-7, -1e-7)
    )
    np.testing.assert_allclose(scores, (above + below) / 2, atol=1e-4)
    slope = sum(np.vdot(gradient[name], direction[name]) for name in params)
    np.testing.assert_allclose(slope, (above - below).sum() / 2e-7, rtol=1e-3)
