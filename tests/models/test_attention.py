"""The kernels, interpreted, and plain attention in blocks, against one dense softmax."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from esopt.core import target
from esopt.core.errors import UserError
from esopt.models import plain_attention
from esopt.models.kernels import fused, mosaic_gpu, splits, tpu, triton
from esopt.models.kernels.tiles import Mask

TOLERANCE = {"float32": 2e-5, "bfloat16": 4e-2}


@pytest.fixture(params=[triton, tpu], ids=["triton", "tpu"])
def kernels(request, monkeypatch):
    if target.current().platform not in ("cpu", "tpu" if request.param is tpu else "gpu"):
        pytest.skip("Only a CPU interprets another platform's kernels.")
    monkeypatch.setattr(fused, "kernels", lambda: request.param)
    monkeypatch.setattr(tpu, "_TILE", 128)


def inputs(queries, slots, width, dtype, gaps=False, batch=2, rows=2):
    rng = np.random.default_rng(0)
    shapes = [(2, batch, 2, queries, width), *[(2, rows, 2, slots, width)] * 2]
    scaled = zip(shapes, [width**-0.5, 2, 1], strict=True)
    arrays = [jnp.asarray(rng.normal(size=shape) * scale, dtype) for shape, scale in scaled]
    stop = np.sort(rng.integers(1, slots + 1, size=(2, batch, queries, 1)), axis=2)
    stop[0, 0] = np.minimum(stop[0, 0], 5)
    stop[1, 0, queries // 2 :] = 0  # Padding.
    gap = np.sort(rng.integers(np.maximum(stop, 1), size=(2, *stop.shape)), axis=0) if gaps else ()
    return arrays[0], Mask(*map(jnp.int32, (stop, *gap))), *arrays[1:]


def with_window(arguments, window):
    queries, mask, keys, values = arguments
    return queries, mask._replace(start=jnp.maximum(mask.stop - window, 0)), keys, values


def dense(queries, mask, keys, values):
    slots = np.arange(keys.shape[3]).reshape(1, 1, 1, -1)
    visible = slots < np.maximum(mask.stop, 1)
    if mask.gap_start is not None:
        visible &= ~((np.asarray(mask.gap_start) <= slots) & (slots < np.asarray(mask.gap_stop)))
    if mask.start is not None:
        visible &= slots >= np.asarray(mask.start)
    queries, keys, values = (array.astype(jnp.float32) for array in (queries, keys, values))
    with jax.default_matmul_precision("highest"):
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


@pytest.mark.cpu
def test_hoppers_taller_tiles_and_their_gradients():
    with target.compiling_for(target.current()._replace(compute_capability=9)):
        arguments = inputs(140, 260, 256, "bfloat16", gaps=True)
        assert_equal_with_gradients(lambda *given: fused.attend(*given, None), arguments, "bfloat16")


@pytest.mark.parametrize(("queries", "parts"), [(4, 1), (4, 3), (200, 1)])
def test_a_slot_reads_its_own_row_and_no_tile_past_its_length(kernels, monkeypatch, queries, parts):
    monkeypatch.setattr(splits, "count", lambda *_: parts)
    assert_slots_read_their_rows(queries, 16, "float32")


def assert_slots_read_their_rows(queries, width, dtype):
    queries, mask, keys, values = inputs(queries, 640, width, dtype, batch=3, rows=4)
    rows = np.array([[3, 0, 0], [1, 2, 0]])
    slow = dense(queries, mask, *(np.take_along_axis(held, rows[..., None, None, None], 1) for held in (keys, values)))
    values = values.at[0, 3, :, 128:].set(np.nan).at[0, 1:3].set(np.nan)
    ours = jax.jit(lambda: fused.attend(queries, mask, keys, values, jnp.asarray(rows)))()
    assert np.isfinite(ours).all()
    np.testing.assert_allclose(np.where(mask.stop[:, :, None] > 0, ours - slow, 0), 0, atol=TOLERANCE[dtype])


def test_kernels_and_their_gradients_in_a_window(kernels):
    arguments = with_window(inputs(300, 330, 6, "float32", gaps=True), 70)
    assert_equal_with_gradients(lambda *given: fused.attend(*given, None), arguments, "float32")


@pytest.mark.parametrize("parts", [1, 3])
def test_a_slot_reads_no_tile_before_its_window(kernels, monkeypatch, parts):
    monkeypatch.setattr(splits, "count", lambda *_: parts)
    assert_nothing_is_read_before_the_window(fused.attend, 16, "float32")


@pytest.mark.cpu
def test_plain_attention_reads_no_span_before_the_window():
    assert_nothing_is_read_before_the_window(plain_attention.attend_to_cache, 16, "float32")


def assert_nothing_is_read_before_the_window(attend, width, dtype):
    queries, _, keys, values = inputs(4, 640, width, dtype)
    stop = jnp.broadcast_to(jnp.array([406, 520, 640, 0])[:, None], (2, 2, 4, 1)).at[1, 1].set(0)
    _, mask, _, _ = arguments = with_window((queries, Mask(stop), keys, values), 150)
    ours = jax.jit(attend)(queries, mask, keys, values.at[..., :256, :].set(np.nan), jnp.array([[0, 1], [0, 1]]))
    assert np.isfinite(ours).all()
    np.testing.assert_allclose(np.where(stop[:, :, None] > 0, ours - dense(*arguments), 0), 0, atol=TOLERANCE[dtype])


def test_no_kernel_reads_outside_the_cache(monkeypatch):
    """The TPU's own interpreter raises on such a read, and it fills fresh memory with NaN."""
    monkeypatch.setattr(fused, "kernels", lambda: tpu)
    queries, mask, keys, values = inputs(4, 128, 16, "float32")
    mask, rows = Mask(mask.stop + 500), jnp.array([[0, 2], [0, 2]])
    with pltpu.force_tpu_interpret_mode():
        ours = jax.jit(fused.attend)(queries, mask, keys, values, rows)
    np.testing.assert_allclose(ours, dense(queries, mask, keys, values), atol=2e-5)


@pytest.fixture
def mosaic(monkeypatch):
    """The interpreter raises on a race, and on a read out of bounds."""
    if jax.__version_info__ < (0, 12, 1):
        pytest.skip("This JAX uses Triton, and cannot interpret the kernels for Mosaic GPU.")
    monkeypatch.setattr(fused, "kernels", lambda: mosaic_gpu)


@pytest.mark.parametrize(("queries", "slots", "width", "gaps"), [(130, 190, 40, True), (70, 100, 256, False)])
def test_mosaic_gpu_and_its_gradients(mosaic, queries, slots, width, gaps):
    arguments = jax.tree.map(lambda array: array[:, :1], inputs(queries, slots, width, "bfloat16", gaps))
    assert_equal_with_gradients(lambda *given: fused.attend(*given, None), arguments, "bfloat16")


@pytest.mark.parametrize("parts", [1, 3])
def test_mosaic_gpu_reads_chosen_rows_to_their_lengths(mosaic, monkeypatch, parts):
    monkeypatch.setattr(splits, "count", lambda *_: parts)
    assert_slots_read_their_rows(4, 128, "bfloat16")


def test_mosaic_gpu_in_a_window(mosaic, monkeypatch):
    arguments = with_window(jax.tree.map(lambda array: array[:, :1], inputs(130, 190, 40, "bfloat16", True)), 40)
    assert_equal_with_gradients(lambda *given: fused.attend(*given, None), arguments, "bfloat16")
    monkeypatch.setattr(splits, "count", lambda *_: 3)
    assert_nothing_is_read_before_the_window(fused.attend, 64, "bfloat16")


@pytest.mark.parametrize(("width", "dtype", "window"), [(64, "bfloat16", None), (256, "float32", 100)])
def test_the_kernels_lower_for_a_tpu(width, dtype, window):
    with jax.default_matmul_precision("high"):  # A user's choice, which the kernels cannot follow.
        assert lowered("tpu", target.Target("tpu"), width, dtype, window).count("@tpu_custom_call") == 4


@pytest.mark.parametrize("window", [None, 100])
def test_the_kernels_lower_for_a_gpu_without_a_warning(window):
    gpu = jax.sharding.AbstractDevice("NVIDIA H100", None, "cuda")
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=gpu)
    with jax.sharding.use_abstract_mesh(mesh), warnings.catch_warnings(action="error"):
        text = lowered("cuda", target.Target("gpu", 9), 128, "bfloat16", window)
    assert (text.count("xla.gpu.triton"), text.count("@mosaic_gpu")) == ((4, 0) if fused._has_triton() else (0, 5))


def lowered(platform, stated, width, dtype, window):
    """Decoding, and a forward and backward pass."""
    arguments = inputs(512, 1024, width, dtype, gaps=True)
    queries, mask, keys, values = with_window(arguments, window) if window else arguments

    def both(queries, keys, values):
        few = jax.tree.map(lambda bound: bound[:, :, :4], Mask(mask.stop, start=mask.start))
        decoded = fused.attend(queries[..., :4, :], few, keys, values, jnp.zeros((2, 2), int))
        return decoded, jax.grad(lambda arrays: fused.attend(arrays[0], mask, *arrays[1:], None).sum())(
            (queries, keys, values)
        )

    with target.compiling_for(stated):
        return jax.jit(both).trace(queries, keys, values).lower(lowering_platforms=(platform,)).as_text()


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
            assert fused.is_chosen("auto", "float32") == expected and not fused.is_chosen("plain", "float32")
    assert fused.is_chosen("fused", "float32")
    with target.compiling_for(target.Target("gpu", 7)), pytest.raises(UserError, match=r"Ampere.*attention=plain"):
        fused.is_chosen("fused", "float32")


def test_without_triton_a_gpu_has_kernels_only_for_bfloat16(monkeypatch):
    with target.compiling_for(target.Target("gpu", 8)):
        monkeypatch.setattr(fused, "_has_triton", lambda: True)
        assert fused.is_chosen("auto", "float32") and fused.kernels() is triton
        monkeypatch.setattr(fused, "_has_triton", lambda: False)
        assert fused.is_chosen("auto", "bfloat16") and fused.kernels() is mosaic_gpu
        assert not fused.is_chosen("auto", "float32")
        with pytest.raises(UserError, match=r"dtype=bfloat16.*attention=plain"):
            fused.is_chosen("fused", "float32")
