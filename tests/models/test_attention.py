"""The kernels, interpreted, and plain attention in blocks, against one dense softmax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from esopt.core import target
from esopt.models import plain_attention
from esopt.models.errors import UserError
from esopt.models.kernels import fused, tpu, triton
from esopt.models.kernels.tiles import Mask

TOLERANCE = {"float32": 2e-5, "bfloat16": 4e-2}


@pytest.fixture(params=[triton, tpu], ids=["triton", "tpu"])
def kernels(request, monkeypatch):
    monkeypatch.setattr(fused, "kernels", lambda: request.param)
    monkeypatch.setattr(tpu, "_TILE", 128)


def inputs(queries, slots, width, dtype, gaps=False, lanes=2, rows=2):
    rng = np.random.default_rng(0)
    shapes = [(2, lanes, 2, queries, width), *[(2, rows, 2, slots, width)] * 2]
    scaled = zip(shapes, [width**-0.5, 2, 1], strict=True)
    arrays = [jnp.asarray(rng.normal(size=shape) * scale, dtype) for shape, scale in scaled]
    stop = np.sort(rng.integers(1, slots + 1, size=(2, lanes, queries, 1)), axis=2)
    stop[0, 0] = np.minimum(stop[0, 0], 5)
    stop[1, 0, queries // 2 :] = 0  # Padding.
    gap = np.sort(rng.integers(np.maximum(stop, 1), size=(2, *stop.shape)), axis=0) if gaps else ()
    return arrays[0], Mask(*map(jnp.int32, (stop, *gap))), *arrays[1:]


def dense(queries, mask, keys, values):
    slots = np.arange(keys.shape[3]).reshape(1, 1, 1, -1)
    visible = slots < np.maximum(mask.stop, 1)
    if mask.gap_start is not None:
        visible &= ~((np.asarray(mask.gap_start) <= slots) & (slots < np.asarray(mask.gap_stop)))
    queries, keys, values = (array.astype(jnp.float32) for array in (queries, keys, values))
    return jax.nn.softmax(jnp.where(visible[:, :, None], queries @ keys.mT, -jnp.inf)) @ values


def assert_equal_with_gradients(attend, arguments, dtype):
    queries, mask, keys, values = arguments
    weights = np.random.default_rng(1).normal(size=queries.shape) * np.asarray(mask.stop > 0)[:, :, None]

    def results(attend):
        def total(queries, keys, values):
            weighted = attend(queries, mask, keys, values) * weights.astype(np.float32)
            return weighted.sum(), weighted

        return jax.tree.leaves(jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(queries, keys, values))

    for ours, slow in zip(results(attend), results(dense), strict=True):
        slow = np.asarray(slow, np.float32)
        np.testing.assert_allclose(np.asarray(ours, np.float32), slow, atol=TOLERANCE[dtype] * np.abs(slow).max())


@pytest.mark.parametrize(
    ("queries", "slots", "width", "dtype", "gaps"),
    [(300, 330, 6, "float32", True), (3, 70, 32, "float32", False), (140, 260, 256, "bfloat16", False)],
)
def test_kernels_and_their_gradients(kernels, queries, slots, width, dtype, gaps):
    arguments = inputs(queries, slots, width, dtype, gaps)
    assert_equal_with_gradients(lambda *given: fused.attend(*given, None), arguments, dtype)


@pytest.mark.parametrize(("queries", "splits"), [(4, 1), (4, 3), (200, 1)])
def test_a_lane_reads_its_own_row_and_no_tile_past_its_length(kernels, monkeypatch, queries, splits):
    monkeypatch.setattr(triton, "_splits", lambda *_: splits)
    queries, mask, keys, values = inputs(queries, 640, 16, "float32", lanes=3, rows=4)
    rows = np.array([[3, 0, 0], [1, 2, 0]])
    slow = dense(queries, mask, *(np.take_along_axis(held, rows[..., None, None, None], 1) for held in (keys, values)))
    values = values.at[0, 3, :, 128:].set(np.nan).at[0, 1:3].set(np.nan)
    ours = jax.jit(lambda: fused.attend(queries, mask, keys, values, jnp.asarray(rows)))()
    assert np.isfinite(ours).all()
    np.testing.assert_allclose(np.where(mask.stop[:, :, None] > 0, ours - slow, 0), 0, atol=2e-5)


def test_plain_attention_in_blocks(monkeypatch):
    monkeypatch.setattr(plain_attention, "_SCORES_OF_A_HEAD", 16 * 70)
    assert_equal_with_gradients(plain_attention.attend, inputs(50, 70, 8, "float32", gaps=True), "float32")


def test_plain_attention_holds_no_whole_matrix_of_scores():
    tokens = 16384
    arrays = [jax.ShapeDtypeStruct((1, 1, 1, tokens, 8), "float32")] * 3
    mask = Mask(jnp.arange(1, tokens + 1).reshape(1, 1, -1, 1))
    gradient = jax.grad(lambda arrays: plain_attention.attend(arrays[0], mask, *arrays[1:]).sum())
    assert jax.jit(gradient).lower(arrays).compile().memory_analysis().temp_size_in_bytes < 4 * tokens**2 / 8


def test_auto_is_fused_where_the_kernels_run():
    for stated, expected in [(("cpu",), False), (("tpu",), True), (("gpu", 7), False)]:
        with target.compiling_for(target.Target(*stated)):
            assert fused.is_chosen("auto") == expected and not fused.is_chosen("plain")
    assert fused.is_chosen("fused")
    with target.compiling_for(target.Target("gpu", 7)), pytest.raises(UserError, match=r"Ampere.*attention=plain"):
        fused.is_chosen("fused")
