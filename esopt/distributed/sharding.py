"""Where arrays lie on a mesh of population x model devices.

Everything here reads the mesh of the enclosing `jax.set_mesh`. On one device there is none, and nothing here has any
effect. A rule only ever shards an axis that the mesh divides, so every model runs on every mesh.

On the whole mesh of several replicas, the population axis consists of two mesh axes. So take its name from
`member_axis`, and its size from `shards`.
"""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from esopt.core import target
from esopt.distributed import mesh
from esopt.distributed.mesh import MODEL, POPULATION, REPLICA

Axes = tuple[str | tuple[str, ...] | None, ...]  # For each axis of an array, the mesh axes that it is split over.
Shape = tuple[int, ...]
Rule = Callable[[str, Shape], Axes]  # From a tensor's name and shape.
Tree = TypeVar("Tree")

# As in Megatron, a block's first matrices are split by output and its last by input: one all-reduce for each pair.
_SPLIT_BY_INPUT = re.compile(r"\.(o_proj|out_proj|down_proj)\.")
_LAYER_BIAS = re.compile(r"_proj\.bias$")


def _size(*names: str) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape.get(name, 1) for name in names)


def _population_axes() -> tuple[str, ...]:
    return tuple(name for name in (REPLICA, POPULATION) if _size(name) > 1)


def _entry(names: tuple[str, ...]) -> str | tuple[str, ...] | None:
    return names if len(names) > 1 else next(iter(names), None)


def shards(axis: str) -> int:
    return _size(REPLICA, POPULATION) if axis == POPULATION else _size(axis)


def model_axes(shape: Shape, preferred: tuple[int, ...]) -> Axes:
    """Splits the first of the `preferred` axes that the model axis divides."""
    chosen = next((axis for axis in preferred if shape[axis] % shards(MODEL) == 0), None)
    return tuple(MODEL if axis == chosen and shards(MODEL) > 1 else None for axis in range(len(shape)))


def weight_axes(name: str, shape: Shape) -> Axes:
    by_input = bool(_SPLIT_BY_INPUT.search(name))
    if len(shape) == 2 and ".lora_" not in name:  # Adapters are too small to split.
        return model_axes(shape, (1, 0) if by_input else (0, 1))
    return model_axes(shape, (0,) if len(shape) == 1 and _LAYER_BIAS.search(name) and not by_input else ())


def spread_axes(name: str, shape: Shape) -> Axes:
    """Shards over the population axis too. It is for arrays that rollouts do not use, such as gradients and moments.

    If that axis divides no dimension, as with three hosts, its two mesh axes are tried one at a time.
    Vectors are too small to be worth a collective.
    """
    names: list[tuple[Any, ...]] = [(axis,) if axis else () for axis in weight_axes(name, shape)]

    def add(*more: str) -> bool:
        for index in sorted(range(len(shape)), key=lambda index: len(names[index])):
            if shape[index] % _size(*names[index], *more) == 0:
                names[index] += more
                return True
        return False

    if len(shape) > 1 and not add(*_population_axes()):
        for axis in sorted(_population_axes(), key=_size, reverse=True):
            add(axis)
    return tuple(map(_entry, names))


def member_axis(members: int) -> str | tuple[str, ...] | None:
    """The population's mesh axes if they divide `members`, and otherwise None."""
    return _entry(_population_axes()) if members % shards(POPULATION) == 0 else None


def constrain(array: jax.Array, axes: Axes) -> jax.Array:
    if jax.sharding.get_abstract_mesh().empty:
        return array
    return jax.lax.with_sharding_constraint(array, PartitionSpec(*axes))


def by_rows(array: jax.Array, rest: Axes = ()) -> jax.Array:
    """Splits [P, B, ...] over the population axis: by member if that axis divides P, and otherwise by row."""
    members, rows = map(member_axis, array.shape[:2])
    return constrain(array, (members, None if members else rows, *rest))


def replicated(tree: Tree) -> Tree:
    """For results that the host reads, since a process can read only its own devices."""
    return jax.tree.map(functools.partial(constrain, axes=()), tree)


def by_replica(array: jax.Array) -> jax.Array:
    """Splits a result [replicas x P, ...] so that each replica's hosts can read their own P rows."""
    return constrain(array, (REPLICA,) if _size(REPLICA) > 1 else ())


def _map_by_name(place: Callable[[Any, Axes], Any], rule: Rule, tree: Tree) -> Tree:
    def visit(path: tuple[Any, ...], leaf: Any) -> Any:
        keys = [str(step.key) for step in path if isinstance(step, jax.tree_util.DictKey)]
        return place(leaf, rule(keys[-1] if keys else "", np.shape(leaf)))

    return jax.tree.map_with_path(visit, tree)


def by_name(rule: Rule, tree: Tree) -> Tree:
    """Shards each leaf by `rule`. Its name is the innermost dictionary key on its path."""
    return _map_by_name(constrain, rule, tree)


def abstract_by_name(rule: Rule, tree: Tree) -> Tree:
    """The shapes, types and shardings that `by_name` would give."""
    return _map_by_name(lambda leaf, axes: _abstract(leaf, placement(axes)), rule, tree)


def _abstract(leaf: Any, sharding: jax.sharding.Sharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)


@jax.jit  # So that all tensors of one shape share a trace.
def take_rows(tree: Any, rows: jax.Array) -> Any:
    """Leaves [S, R, ...] -> [S, W, ...], for `rows` [S, W]. Under vmap, each of the S shards reads only its own."""
    return jax.vmap(lambda shard, rows: jax.tree.map(lambda leaf: leaf.at[rows].get(mode="clip"), shard))(tree, rows)


def paced(results: Tree) -> Tree:
    """Waits for `results` on simulated CPU devices, which deadlock in a collective once 32 programs are queued."""
    simulated = target.current().is_cpu and not jax.sharding.get_abstract_mesh().empty
    return jax.block_until_ready(results) if simulated else results


def placement(axes: Axes = ()) -> jax.sharding.Sharding:
    """The sharding for `axes` on the current mesh, for use outside `jit`."""
    if (entered := jax.sharding.get_mesh()).empty:
        return jax.sharding.make_single_device_sharding(mesh.current().local.devices.item())
    return NamedSharding(entered, PartitionSpec(*axes))


def put_weight(name: str, shape: Shape, read: Callable[[Any], np.ndarray], rule: Rule = weight_axes) -> jax.Array:
    """Loads a weight by calling `read` with tuples of slices, only for the shards on this process's devices."""
    if jax.sharding.get_mesh().empty:
        return jax.device_put(read((slice(None),) * len(shape)), may_alias=False)
    return jax.make_array_from_callback(shape, placement(rule(name, shape)), read)


def abstract_weight(name: str, shape: Shape, dtype: str) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=placement(weight_axes(name, shape)))


def abstract_outputs(function: Callable[..., Any], *arguments: Any) -> Any:
    """Like `jax.eval_shape`, but with the shardings, which on a mesh only the compiler knows."""
    if jax.sharding.get_mesh().empty:
        return jax.tree.map(lambda leaf: _abstract(leaf, placement()), jax.eval_shape(function, *arguments))
    outputs = jax.jit(function).lower(*arguments).compile().out_info
    return jax.tree.map(lambda leaf: _abstract(leaf, leaf.sharding), outputs)
