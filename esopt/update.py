"""The ES update, a function of the member weights and the step size alone, so that a seed log can repeat it.

With P members of weight w_i and unit noise e_i, and for a tensor of scale s:

    direction = sum_i w_i e_i / P
    tensor += s * step_size * direction - decay_to_start * (tensor - start)

This is Agentic ESOpt's rule, with no division by σ. An optax optimiser takes the place of the product with
the step size, and sees each tensor in units of s.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from esopt import noise, stacking
from esopt.config import ESConfig
from esopt.core import bits, target
from esopt.core.errors import Diverged
from esopt.distributed import jit, sharding
from esopt.models.decoder import Params
from esopt.rl import optimizers
from esopt.rl.seeds import Stream, fold_paths, stream_key
from esopt.stacking import Layout


class Memory(NamedTuple):
    """What the pairs of earlier generations have shown."""

    rewards: jax.Array  # [2] float32, the lowest and the highest so far.
    retries: jax.Array  # int32, tasks for the next generation.


class ESState(NamedTuple):
    params: Params  # The centre.
    optimizer: optax.OptState  # Empty for the stateless update.
    tied: jax.Array  # [] int32, generations so far that gave no signal.
    calibration: jax.Array  # [] float32, the factor on σ.
    memory: Memory | None = None


class _Step(NamedTuple):
    """What one generation's update of N tensors is computed from."""

    noise_key: jax.Array
    rounding_key: jax.Array
    hashes: Any  # [N, 2] uint32, of the tensors' names.
    coefficients: Any  # [pairs] float32
    sizes: Any  # [N] float32, the factor on the direction or on the optimiser's change.


def _directions(
    layouts: tuple[Layout, ...], rank: int, key: jax.Array, hashes: jax.Array, coefficients: jax.Array
) -> list[jax.Array]:
    """Each tensor's float32 direction, from a generation's `key`, names' `hashes` [N, 2] and pairs' `coefficients`."""
    keys = noise.pair_keys(key, hashes, jnp.arange(len(coefficients)))

    def make(layout: Layout, index: jax.Array) -> noise.Sum:
        terms = (keys[index], coefficients, layout.shape, rank)
        if noise.is_factored(layout.shape, rank):  # All are held at once, so they stay factored.
            return noise.scaled_noise(*terms, (None, *layout.axes))
        return noise.weighted_sum(*terms, layout.axes)

    return stacking.generate(make, lambda _, __, total: noise.expand(total), layouts, entry_bytes=0 if rank else 4)


directions = jit.Program(_directions, static_argnums=(0, 1))


class _Operands(NamedTuple):
    change: jax.Array | None = None  # From an optimiser. Without it, the tensor moves along the direction.
    start: jax.Array | None = None  # For the decay.


def _move(
    layouts: tuple[Layout, ...],
    rank: int,
    decay: float,
    tensors: list[jax.Array],
    operands: list[_Operands],
    step: _Step,
) -> tuple[list[jax.Array], jax.Array]:
    """The new tensors, and whether each is finite [N]."""
    noise_keys = noise.pair_keys(step.noise_key, step.hashes, jnp.arange(len(step.coefficients)))
    rounding_keys = fold_paths(step.rounding_key, step.hashes)

    def move(layout: Layout, index: jax.Array, tensor: jax.Array, given: _Operands) -> tuple[jax.Array, jax.Array]:
        value = tensor.astype(jnp.float32)
        if given.start is not None:
            value -= decay * (value - given.start.astype(jnp.float32))
        delta: noise.Sum | None = given.change
        if delta is None:
            delta = noise.weighted_sum(noise_keys[index], step.coefficients, layout.shape, rank, layout.axes)
        value = noise.add(value, step.sizes[index], delta, layout.axes)
        if layout.dtype == jnp.bfloat16:  # So that updates far below its spacing add up.
            value = bits.round_stochastically(value, jax.random.bits(rounding_keys[index], value.shape, jnp.uint16))
        # Fused with the sum, the random bits would take several times as long to compile.
        value = stacking.unfused(sharding.constrain(value, layout.axes))
        return value, jnp.isfinite(value.sum(dtype=jnp.float32))

    flat = {layout: Layout((noise.LONGEST_PADDED,), layout.dtype, (None,)) for layout in layouts if _is_padded(layout)}
    inputs = [
        _padded(given) if layout in flat else given
        for layout, given in zip(layouts, zip(tensors, operands, strict=True), strict=True)
    ]
    moved, finite = stacking.overwrite(move, [flat.get(layout, layout) for layout in layouts], inputs)
    restored = [
        sharding.constrain(tensor[: layout.size].reshape(layout.shape) if layout in flat else tensor, layout.axes)
        for layout, tensor in zip(layouts, moved, strict=True)
    ]
    return restored, sharding.replicated(finite)


def _is_padded(layout: Layout) -> bool:
    """On an accelerator, small vectors such as norms and biases are padded to one length, to share one compiled loop.

    Padding leaves their noise as it is. The length is fixed, so that a replay of only some tensors gives the same.
    """
    return len(layout.shape) != 2 and layout.size <= noise.LONGEST_PADDED and not target.current().is_cpu


@jax.jit
def _padded(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.pad(leaf.ravel(), (0, noise.LONGEST_PADDED - leaf.size)), tree)


_move_program = jit.Program(_move, static_argnums=(0, 1, 2), donate_argnums=3)


class Updater:
    """Applies the update rule. Without the decay that is one program, which each process runs on its own mesh.

    `scales` names the tensors that are trained. `start` has the starting weights, which only the decay reads.
    An `optimizer` replaces the one that the config names.
    """

    def __init__(
        self,
        config: ESConfig,
        seed: int,
        scales: Mapping[str, float],
        start: Mapping[str, np.ndarray],
        optimizer: optax.GradientTransformation | None = None,
    ) -> None:
        self._config, self._seed, self._scales, self._start, self._optimizer = config, seed, scales, start, optimizer
        if optimizer is None and config.optimizer is not None:
            self._optimizer = optimizers.named(config.optimizer, config.learning_rate, config.optimizer_args, "es")
        self._units = np.array(list(scales.values()), np.float32)
        self._changes_program = jit.Program(self._changes, donate_argnums=1)
        self._optimise_program = jit.Program(self._optimise, donate_argnums=(0, 1))

    def init(self, params: Params) -> ESState:
        state: optax.OptState = ()
        if self._optimizer is not None:
            in_units = {name: params[name].astype(jnp.float32) / scale for name, scale in self._scales.items()}
            state = optimizers.initial_state(self._optimizer, in_units, sharding.weight_axes)
        return ESState(params, state, jnp.int32(0), jnp.float32(1))

    def apply(self, state: ESState, generation: int, weights: np.ndarray, step_size: float | None = None) -> ESState:
        """Donates `state`. Without a signal nothing moves: no decay, and no step on old momentum.

        This generation's `step_size` replaces the config's.
        """
        config, coefficients = self._config, noise.coefficients(weights, self._config.antithetic)
        if not coefficients.any():
            return state._replace(tied=state.tied + 1)
        if not self._scales:  # A replay may ask for frozen tensors only.
            return state
        keys = [stream_key(self._seed, stream, generation) for stream in (Stream.NOISE, Stream.ROUNDING)]
        names, optimizer_state = list(self._scales), state.optimizer
        tensors = [state.params[name] for name in names]
        step = self._step(keys, coefficients, config.learning_rate if step_size is None else step_size)
        if config.decay_to_start:
            changes = [None] * len(names)
            if self._optimizer is not None:
                changes, optimizer_state = self._changes_program(tensors, optimizer_state, step, self._units)
            tensors, finite = self._move_with_decay(tensors, changes, step)
        elif self._optimizer is not None:
            tensors, optimizer_state, finite = self._optimise_program(tensors, optimizer_state, step, self._units)
        else:
            operands = [_Operands()] * len(names)
            tensors, finite = _move_program(_layouts(names, tensors), config.rank, 0.0, tensors, operands, step)
        if not (finite := np.asarray(finite)).all():
            raise Diverged(
                f"The update of step {generation + 1} made {names[finite.argmin()]} NaN or infinite, and was not "
                "saved. Start a new run with a smaller es.step_size, or check es.optimizer_args."
            )
        return state._replace(params=state.params | dict(zip(names, tensors, strict=True)), optimizer=optimizer_state)

    def lower(self, state: ESState, key: Any) -> list[jax.stages.Lowered]:
        """The programs that `apply` runs, for a `state` and a generation's `key` that may be abstract.

        The decay runs a program for each tensor. Of those, only the largest tensor's is given.
        """
        config, names = self._config, list(self._scales)
        tensors = [state.params[name] for name in names]
        step = self._step([key, key], noise.coefficients(np.ones(config.population), config.antithetic), 1.0)
        programs, decay = [], config.decay_to_start
        if self._optimizer is not None:
            program = self._changes_program if decay else self._optimise_program
            programs.append(program.lower(tensors, state.optimizer, step, self._units))
            if not decay:
                return programs
        operands = [_Operands()] * len(names)
        if decay:
            largest = max(range(len(names)), key=lambda place: tensors[place].size)
            names, tensors, step = [names[largest]], [tensors[largest]], _of_one(step, largest)
            change: Any = jax.ShapeDtypeStruct(tensors[0].shape, np.float32, sharding=tensors[0].sharding)
            operands = [_Operands(None if self._optimizer is None else change, tensors[0])]
        return [*programs, _move_program.lower(_layouts(names, tensors), config.rank, decay, tensors, operands, step)]

    def _step(self, keys: list[Any], coefficients: np.ndarray, size: float) -> _Step:
        if self._optimizer is not None:  # Its change already holds the config's rate.
            size = size / self._config.learning_rate if self._config.learning_rate else 1
        sizes = np.array([scale * size for scale in self._scales.values()], np.float32)
        return _Step(keys[0], keys[1], noise.name_hashes(self._scales), coefficients, sizes)

    def _move_with_decay(
        self, tensors: list[jax.Array], changes: list[Any], step: _Step
    ) -> tuple[list[jax.Array], np.ndarray]:
        """Empties `changes`. Waits for each tensor, so that the device holds only one starting tensor at a time."""
        rank, decay, moved, finite = self._config.rank, self._config.decay_to_start, [], []
        for place, (name, tensor) in enumerate(zip(self._scales, tensors, strict=True)):
            operands = _Operands(changes.pop(0), sharding.put_weight(name, tensor.shape, self._start[name].__getitem__))
            layouts = _layouts([name], [tensor])
            (tensor,), is_finite = _move_program(layouts, rank, decay, [tensor], [operands], _of_one(step, place))
            moved.append(tensor)
            finite.append(is_finite.item())
            del operands
        return moved, np.array(finite)

    def _changes(
        self, tensors: list[jax.Array], state: optax.OptState, step: _Step, units: jax.Array
    ) -> tuple[list[jax.Array], optax.OptState]:
        """What the optimiser adds to each tensor, in its `units` [N], and the optimiser's next state."""
        assert self._optimizer is not None
        names = list(self._scales)
        layouts = _layouts(names, tensors)
        ascent = _directions(layouts, self._config.rank, step.noise_key, step.hashes, step.coefficients)
        descent = {name: -direction for name, direction in zip(names, ascent, strict=True)}  # optax minimises.
        params = {name: tensors[place].astype(jnp.float32) / units[place] for place, name in enumerate(names)}
        changes, state = sharding.by_name(sharding.weight_axes, self._optimizer.update(descent, state, params))
        return [changes[name] for name in names], state

    def _optimise(
        self, tensors: list[jax.Array], state: optax.OptState, step: _Step, units: jax.Array
    ) -> tuple[list[jax.Array], optax.OptState, jax.Array]:
        changes, state = self._changes(tensors, state, step, units)
        layouts, operands = _layouts(list(self._scales), tensors), [_Operands(change) for change in changes]
        tensors, finite = _move(layouts, self._config.rank, 0.0, tensors, operands, step)
        return tensors, state, finite


def _layouts(names: Sequence[str], tensors: Sequence[Any]) -> tuple[Layout, ...]:
    return tuple(map(Layout.of_weight, names, tensors))


def _of_one(step: _Step, place: int) -> _Step:
    return step._replace(hashes=step.hashes[[place]], sizes=step.sizes[[place]])
