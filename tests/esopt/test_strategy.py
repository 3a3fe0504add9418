"""The host centre."""

import gc

import jax
import numpy as np
import pytest

import esopt
from esopt.algorithm import EvolutionStrategy
from esopt.config import ESConfig
from esopt.rl.algorithm import RunContext, StepInfo
from tests.support import runs, tiny


def device_bytes():
    return sum(array.nbytes for array in jax.live_arrays() if array.sharding.memory_kind == "device")


@pytest.mark.parametrize(("host_center", "copies"), [(False, 2), (True, 1)])
def test_the_copies_on_the_device_and_a_failure_that_loses_nothing(model, host_center, copies):
    strategy, measured = EvolutionStrategy(noise=ESConfig(rank=0, host_center=host_center)), []
    strategy.setup(RunContext(model))
    gc.collect()  # Or the garbage of earlier tests counts as idle, and is freed halfway.
    idle, state = device_bytes(), strategy.init(model.weights.load())
    size = device_bytes() - idle

    def rollout_fn(population, tasks):
        for member in range(3):
            weights = population.weights(np.array([member]))
            measured.append((device_bytes() - idle) / size)
        raise esopt.UserError(f"tripped with {len(weights.params)} tensors in hand")

    with pytest.raises(esopt.UserError, match="tripped") as held_traceback:
        strategy.step(state, StepInfo(0, 1), rollout_fn)
    assert measured == pytest.approx([copies] * 3, abs=0.02)
    assert held_traceback and (device_bytes() - idle) / size == pytest.approx(1, abs=0.02)
    assert {tensor.sharding.memory_kind for tensor in state.params.values()} == {"device"}
    tiny.assert_identical(state.params, dict(model.weights))


def test_a_host_center_changes_no_bit_in_bfloat16(model_folder, tmp_path):
    for name, on_host in [("device", False), ("host", True)]:
        settings = {"es__rank": 0, "es__trainable": "mlp", "model__dtype": "bfloat16", "steps": 2}
        last = esopt.train(runs.config(model_folder, es__host_center=on_host, **settings), tmp_path / name)
    assert last["weights/distance"] > 0
    tiny.assert_identical(runs.exported(tmp_path / "host"), runs.exported(tmp_path / "device"))
