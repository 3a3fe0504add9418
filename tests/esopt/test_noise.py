import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from esopt import noise
from esopt import population as populations
from esopt.config import ESConfig
from esopt.core.errors import UserError
from esopt.population import NoisyPopulation
from esopt.rl.seeds import Stream, stream_key
from tests.support import tiny


def keys(seed=0, generation=0, pair=0, name="model.norm.weight", stream=Stream.NOISE):
    return noise.pair_keys(stream_key(seed, stream, generation), noise.name_hashes(["other", name]), np.array([pair]))[
        1
    ]


def draw(*address, shape=(4,), **named):
    return np.asarray(noise.draw(keys(*address, **named)[0], shape))


def population(params, **settings):
    key = stream_key(0, Stream.NOISE, 0)
    return NoisyPopulation(params, dict.fromkeys(params, 2.0), key, 0.25, ESConfig(**settings))


def test_draws_are_pinned_because_seed_logs_depend_on_them():
    for stream, bits in [(Stream.NOISE, [3510964664, 3923620502]), (Stream.ROUNDING, [1600688461, 1724495343])]:
        assert jax.random.bits(keys(7, 3, 2, stream=stream)[0], (2,)).tolist() == bits
    np.testing.assert_allclose(draw(7, 3, 2), [0.905728, 1.362875, -0.990937, -0.278646], atol=1e-5)
    rows, columns = noise.scaled_noise(keys(7, 3, 2), np.ones(1), (1, 3), 1, (None,) * 3)
    np.testing.assert_allclose(np.hstack([rows[0, 0], columns[0, 0]]), draw(7, 3, 2), rtol=1e-6)


def test_every_part_of_the_address_gives_independent_noise():
    addresses = [
        {},
        {"seed": 1},
        {"generation": 1},
        {"pair": 1},
        {"name": "layers.1.w"},
        {"name": "layers.2.w"},
    ]
    for left, right in itertools.combinations([draw(**address, shape=(10_000,)) for address in addresses], 2):
        assert abs(np.corrcoef(left, right)[0, 1]) < 5 / 100


@pytest.mark.parametrize("rank", [0, 1, 4])
def test_noise_has_the_size_of_sigma_times_scale_and_comes_in_opposite_pairs(rank):
    members = population({"matrix": jnp.zeros((400, 300)), "vector": jnp.zeros(5000)}, rank=rank)
    seen = [tiny.member_params(members.weights(np.array([member])), 0) for member in range(4)]
    for name in ("matrix", "vector"):
        assert np.mean([member[name].std() for member in seen]) == pytest.approx(0.5, rel=0.1)
        np.testing.assert_array_equal(seen[2][name], -seen[3][name])
        assert not np.allclose(seen[0][name], seen[2][name])
    assert np.linalg.matrix_rank(seen[0]["matrix"], tol=1e-3) == (rank or 300)


def test_a_members_noise_does_not_depend_on_its_chunk():
    members = population({"matrix": jnp.zeros((8, 6)), "vector": jnp.zeros(5)}, rank=2, antithetic=False)
    together, alone = members.weights(np.arange(16)), members.weights(np.array([11]))
    tiny.assert_identical(tiny.member_params(together, 11), tiny.member_params(alone, 0))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_dense_pair_shares_one_draw_in_any_order(dtype, monkeypatch):
    centre = {"matrix": jnp.array(np.random.default_rng(0).normal(size=(8, 6)), dtype)}
    members, draws, perturbed_copy = population(centre, rank=0), [], populations._draw_copy
    monkeypatch.setattr(populations, "_draw_copy", lambda *given: draws.append(1) or perturbed_copy(*given))

    def seen(order):
        return {str(member): np.array(members.weights(np.array([member])).params["matrix"]) for member in order}

    in_order = seen(range(4))
    assert len(draws) == 2
    tiny.assert_identical(seen([3, 3, 1, 2, 2, 0]), in_order)
    together = population(centre, rank=0).weights(np.arange(4)).perturbation["matrix"].tensors
    tiny.assert_identical({str(member): together[member] for member in range(4)}, in_order)
    slow = np.asarray(centre["matrix"], np.float32) - 0.5 * draw(pair=1, name="matrix", shape=(8, 6))
    np.testing.assert_allclose(in_order["3"].astype(np.float32), slow, atol=2e-2 if dtype == "bfloat16" else 1e-6)


def test_a_thousand_dense_bfloat16_members_leave_no_trace():
    start = np.random.default_rng(0).normal(size=(16, 16)).astype(jnp.bfloat16)
    centre = {"matrix": jnp.array(start)}
    members = population(centre, rank=0, population=1000)
    first = np.array(members.weights(np.array([0])).params["matrix"])
    for member in range(1000):
        members.weights(np.array([member]))
    tiny.assert_identical(centre, {"matrix": start})
    tiny.assert_identical(members.weights(np.array([0])).params, {"matrix": first})


def test_scales():
    start = {"a.mlp": np.full((2, 2), -3.0), "a.bias": np.zeros(2), "b.mlp": np.array([3.0, 4.0, 0.0, 0.0])}
    assert noise.tensor_scales(start, ESConfig(scale="relative")) == pytest.approx(
        {"a.mlp": 3, "a.bias": 0.01, "b.mlp": 2.5}
    )
    shapes = {"0.self_attn.q": (2, 2), "0.linear_attn.in": (2, 2), "0.self_attn.bias": (2,), "0.mlp.up": (2, 2)}
    by_default = noise.tensor_scales({name: np.full(shape, 2.0) for name, shape in shapes.items()}, ESConfig())
    assert list(by_default.values()) == [2, 2, 0.5, 0.5]
    assert noise.tensor_scales(start, ESConfig(scale="absolute", trainable="mlp")) == {"a.mlp": 1, "b.mlp": 1}
    for pattern, message in [("attn", "matches no tensor.*a.mlp"), ("*mlp*", "not a regular expression")]:
        with pytest.raises(UserError, match=message):
            noise.tensor_scales(start, ESConfig(trainable=pattern))


@pytest.mark.parametrize("weight", [1.03125, 1.0])
def test_both_members_of_a_pair_play_with_their_noise_on_average_in_bfloat16(weight):
    name, sigma, shape = "model.norm.weight", 1e-3, (400, 500)
    members = NoisyPopulation(
        {name: jnp.full(shape, weight, jnp.bfloat16)},
        {name: 1.0},
        stream_key(0, Stream.NOISE, 0),
        sigma,
        ESConfig(rank=0),
    )
    drawn = sigma * draw(shape=shape)
    for member, sign in [(0, 1), (1, -1)]:
        change = sign * (np.array(members.weights(np.array([member])).params[name], np.float32) - weight)
        for side in (drawn > 0, drawn < 0):
            assert change[side].mean() == pytest.approx(drawn[side].mean(), rel=0.03)
