"""Where arrays lie on a mesh of population x model devices.

Everything here reads the mesh of the enclosing `jax.set_mesh`. On one device there is none, and nothing here has any
effect. A rule only ever shards an axis that the mesh divides, so every model runs on every mesh.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from esopt.core import target

POPULATION, MODEL = "population", "model"

Axes = tuple[str | tuple[str, ...] | None, ...]  # For each axis of an array, the mesh axes that it is split over.
Shape = tuple[int, ...]
Tree = TypeVar("Tree")

# As in Megatron, a block's first matrices are split by output and its last by input: one all-reduce for each pair.
_SPLIT_BY_INPUT = re.compile(r"\.(o_proj|out_proj|down_proj)\.")
_LAYER_BIAS = re.compile(r"_proj\.bias$")


def shards(axis: str) -> int:
    return jax.sharding.get_abstract_mesh().shape.get(axis, 1)


def model_axes(shape: Shape, preferred: tuple[int, ...]) -> Axes:
    """Splits the first of the `preferred` axes that the model axis divides."""
    chosen = next((axis for axis in preferred if shape[axis] % shards(MODEL) == 0), None)
    return tuple(MODEL if axis == chosen and shards(MODEL) > 1 else None for axis in range(len(shape)))


def weight_axes(name: str, shape: Shape) -> Axes:
    by_input = bool(_SPLIT_BY_INPUT.search(name))
    if len(shape) == 2:
        return model_axes(shape, (1, 0) if by_input else (0, 1))
    return model_axes(shape, (0,) if len(shape) == 1 and _LAYER_BIAS.search(name) and not by_input else ())


def spread_axes(name: str, shape: Shape) -> Axes:
    """For what no forward pass reads, such as gradients and their moments: split over the population axis too."""
    axes, count = weight_axes(name, shape), shards(POPULATION)
    if count > 1 and len(shape) == 2:
        for index in sorted(range(2), key=lambda index: axes[index] is not None):
            if shape[index] % (count * (shards(MODEL) if axes[index] else 1)) == 0:
                return (*axes[:index], (MODEL, POPULATION) if axes[index] else POPULATION, *axes[index + 1 :])
    return axes


def member_axis(members: int) -> str | None:
    return POPULATION if shards(POPULATION) > 1 and members % shards(POPULATION) == 0 else None


def constrain(array: jax.Array, axes: Axes) -> jax.Array:
    if jax.sharding.get_abstract_mesh().empty:
        return array
    return jax.lax.with_sharding_constraint(array, PartitionSpec(*axes))


def by_rows(array: jax.Array, rest: Axes = ()) -> jax.Array:
    """[P, B, ...], with its members split over the population axis, or else its rows."""
    members, rows = map(member_axis, array.shape[:2])
    return constrain(array, (members, None if members else rows, *rest))


def replicated(tree: Tree) -> Tree:
    """For results that the host reads, since a process can read only its own devices."""
    return jax.tree.map(functools.partial(constrain, axes=()), tree)


def by_name(rule: Callable[[str, Shape], Axes], tree: Tree) -> Tree:
    """Constrains each leaf by the innermost dictionary key above it, which is its tensor's name if it has one."""

    def place(path: tuple[Any, ...], leaf: jax.Array) -> jax.Array:
        keys = [str(step.key) for step in path if isinstance(step, jax.tree_util.DictKey)]
        return constrain(leaf, rule(keys[-1] if keys else "", jnp.shape(leaf)))

    return jax.tree.map_with_path(place, tree)


def paced(results: Tree) -> Tree:
    """For a loop that starts many programs. Simulated CPU devices deadlock in a collective once 32 are queued."""
    simulated = target.current().is_cpu and not jax.sharding.get_abstract_mesh().empty
    return jax.block_until_ready(results) if simulated else results


def placement(axes: Axes = ()) -> jax.sharding.Sharding:
    """Outside `jit`."""
    mesh = jax.sharding.get_mesh()
    if mesh.empty:
        return jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    return NamedSharding(mesh, PartitionSpec(*axes))


def put_weight(name: str, shape: Shape, read: Callable[[Any], np.ndarray]) -> jax.Array:
    """`read` is given a tuple of slices, and only those of this process's devices."""
    if jax.sharding.get_mesh().empty:
        return jax.device_put(read((slice(None),) * len(shape)), may_alias=False)
    return jax.make_array_from_callback(shape, placement(weight_axes(name, shape)), read)


def abstract_weight(name: str, shape: Shape, dtype: str) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=placement(weight_axes(name, shape)))


def abstract_outputs(function: Callable[..., Any], *arguments: Any) -> Any:
    """Like `jax.eval_shape`, but with the shardings, which on a mesh only the compiler knows."""
    if not jax.sharding.get_mesh().empty:
        return jax.jit(function).lower(*arguments).compile().out_info
    outputs = jax.eval_shape(function, *arguments)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=placement()), outputs)
