"""Evolution strategies as an algorithm of the training loop: perturb, roll out, shape the rewards, and update."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import logging

from esopt import adaptation, pairs, probe, schedules, seed_log, shaping
from esopt.config import Adaptation, ESConfig, Noise
from esopt.core import user_code
from esopt.distributed import mesh, sharding
from esopt.models.decoder import Params
from esopt.noise import coefficients, tensor_scales
from esopt.population import NoisyPopulation
from esopt.rl import optimizers, seeds, ties, trajectory
from esopt.rl.algorithm import Algorithm, Footprint, RolloutFn, RunContext, StepInfo, StepReport
from esopt.rl.seeds import Stream
from esopt.rl.trajectory import Groups, Trajectory
from esopt.update import ESState, Memory, Updater

_BLIND_STEPS = 8  # Broken ties move a run that sees no reward. It is warned after so many steps.
_NO_REWARD = (
    "Every episode of %d steps has earned %.4g. ES is moving away from the replies that fail, but has seen no better "
    "one. Check the reward, or give partial rewards or easier tasks."
)


class Generation(NamedTuple):
    """A generation's rollouts, before the update."""

    number: int  # From 0.
    factor: float  # On σ's schedule.
    sigma: float
    fitness: np.ndarray  # [P]
    slots: pairs.Slots | None  # None if nothing adapts, or the members are one-sided.
    memory: Memory | None  # For the next generation.
    retried_share: float
    episodes: list[Trajectory]
    probes: list[Trajectory]  # As in `StepReport`.


@dataclasses.dataclass(kw_only=True, eq=False)
class EvolutionStrategy(Algorithm):
    """Seed-based ES. `dataclasses.replace` makes a variant of one. The update rule is in `esopt/update.py`."""

    noise: Noise = Noise()
    adapt: Adaptation | None = None  # None takes it from `noise` if that is a config's `es`, or else the defaults.
    shaping_fn: shaping.ShapingFn = shaping.zscore  # From the members' mean rewards [P] to their weights [P].
    sigma: float | schedules.Schedule = ESConfig().sigma  # The default is adapted, and yours is obeyed.
    step_size: float | None = None  # α, or the learning rate of an optimiser that is given by name. None adapts α.
    # None is the stateless update. A replay needs no code for an optax optimiser's name, such as "adam".
    optimizer: optax.GradientTransformation | str | None = None
    optimizer_args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    decay_to_start: float = 0.0
    step_size_setting: tuple[str, float] | None = None

    checks_finite = True

    def __post_init__(self) -> None:
        self._adapt = adapt = self.adapt or (self.noise if isinstance(self.noise, Adaptation) else Adaptation())
        self.custom_optimizer = None if isinstance(self.optimizer, str) else self.optimizer
        self._rule = ESConfig(
            **{field.name: getattr(self.noise, field.name) for field in dataclasses.fields(Noise)},
            step_size=self.step_size,
            optimizer=seed_log.CUSTOM_OPTIMIZER if self.custom_optimizer else self.optimizer,
            optimizer_args=dict(self.optimizer_args),
            decay_to_start=self.decay_to_start,
            calibrate=adapt.calibrate,
        )
        self._sigma = self.sigma if callable(self.sigma) else schedules.Anneal(self.sigma, self.sigma, "constant")
        probes = adapt.calibrate and (adapt.probed or not self.noise.antithetic)
        self._adapts_sigma = (adapt.calibrate or isinstance(self.sigma, schedules.Adapted)) and not probes
        self._adapts_step = self.step_size is None and self.optimizer is None
        self._has_own_tasks = self.noise.antithetic and not adapt.shared_tasks
        self._may_retry = self._has_own_tasks and adapt.retries
        self.episodes_per_task, self.probe_steps = self.noise.population, len(probe.FACTORS) * probes
        # The centre, a working copy for dense noise, and the two float32 moments of a typical optimiser.
        self.weight_copies = 1 + (self.noise.rank == 0 and not self.noise.host_center) + 4 * bool(self.optimizer)

    def check(self) -> None:
        shaping.member_weights(np.linspace(0, 1, self.noise.population), self.shaping_fn)
        user_code.scheduled(self._sigma, 0, 2)
        if self.custom_optimizer:
            optimizers.check(self.custom_optimizer)

    def setup(self, run: RunContext) -> None:
        self.run, self._scales = run, tensor_scales(run.model.weights, self.noise)
        self._updater = Updater(self._rule, run.seed, self._scales, run.model.weights, self.custom_optimizer)
        settings = seed_log.es_settings(self._rule, self._sigma, self.shaping_fn)
        self.history_header = seed_log.header(run.model, run.seed, settings, self._scales, self.custom_optimizer)

    def init(self, params: Params) -> ESState:
        state = self._updater.init(params)
        compares_pairs = self._adapts_sigma or self._adapts_step or self._adapt.break_ties or self._may_retry
        if not (self.noise.antithetic and compares_pairs):
            return state
        slots = self.noise.population // 2 * self.run.tasks_per_step
        room = max(self._may_retry * slots // 2, 1)  # Orbax saves no empty array.
        return state._replace(memory=Memory(jnp.full(2, jnp.nan), jnp.full(room, adaptation.NO_TASK, jnp.int32)))

    def step(self, state: ESState, info: StepInfo, rollout_fn: RolloutFn) -> tuple[ESState, StepReport]:
        return self.update(state, self.explore(state, info, rollout_fn))

    def explore(self, state: ESState, info: StepInfo, rollout_fn: RolloutFn) -> Generation:
        factor, probes = float(state.calibration), list[Trajectory]()
        if self.probe_steps and info.step == 0:
            factor, probes = self._probe(state.params, info, rollout_fn)
        sigma, memory = factor * info.scheduled(self._sigma, may_rise=False), jax.device_get(state.memory)
        shape = (self.noise.population // 2, self.run.tasks_per_step)
        tasks, is_retry = None, np.zeros(shape, bool)
        if self._has_own_tasks:
            by_pair, is_retry = adaptation.tasks(self.run.seed, info.step, shape, memory.retries if memory else ())
            tasks = by_pair.repeat(2, axis=0).tolist()
        with self._population(state.params, Stream.NOISE, info.step, sigma) as population:
            played = rollout_fn(population, tasks=tasks)

        returns, episodes, slots = _returns(played), list(itertools.chain(*played)), None
        fitness = pairs.fitness(returns) if self._has_own_tasks else shaping.fitness(returns)
        if memory is not None:
            seen = np.append(returns, memory.rewards)
            lowest, highest = span = np.array([np.nanmin(seen), np.nanmax(seen)], np.float32)
            slots = pairs.compare(played, returns, lowest, highest, self._adapt.break_ties)
            memory = memory._replace(rewards=span)
            if self._may_retry:
                memory = memory._replace(retries=adaptation.retries(slots, is_retry, info.step, len(memory.retries)))
        is_again = is_retry.repeat(2, axis=0).ravel() if is_retry.any() else None
        # Retries stay out of the step's scores, unless all other episodes were excluded.
        if is_again is not None and not np.isnan(returns.ravel()[~is_again]).all():
            episodes, probes = (list(itertools.compress(episodes, chosen)) for chosen in (~is_again, is_again))
        return Generation(info.step, factor, sigma, fitness, slots, memory, float(is_retry.mean()), episodes, probes)

    @contextlib.contextmanager
    def _population(self, params: Params, stream: Stream, step: int, sigma: float) -> Iterator[NoisyPopulation]:
        key = seeds.stream_key(self.run.seed, stream, step)
        population = NoisyPopulation(params, self._scales, key, sigma, self.noise)
        with population.in_play():
            yield population

    def _probe(self, params: Params, info: StepInfo, rollout_fn: RolloutFn) -> tuple[float, list[Trajectory]]:
        sigma, episodes = info.scheduled(self._sigma, may_rise=False), list[Trajectory]()

        def returns_at(factor: float) -> np.ndarray:
            with self._population(params, Stream.CALIBRATION, info.step, factor * sigma) as population:
                played = rollout_fn(population, draw=1)
            episodes.extend(itertools.chain(*played))
            return _returns(played)

        return probe.best_factor(returns_at), episodes

    def update(self, state: ESState, played: Generation) -> tuple[ESState, StepReport]:
        """Donates `state`."""
        generation, sigma, factor, slots = played.number, played.sigma, played.factor, played.slots
        # At σ = 0 all members are one policy, and any difference between them says nothing about the noise.
        weights = self._weights(played.fitness, slots) * (sigma > 0)
        by_pair = coefficients(weights, self.noise.antithetic)
        _warn_if_blind(played, has_moved=bool(by_pair.any()))
        if self._adapts_step:
            need, updates = 1 if slots is None else slots.need, generation - int(state.tied)
            step_size = self._adapt.step_factor * adaptation.step_size(sigma, by_pair, need, updates)
        else:  # A probe's factor is for α too.
            step_size = self._rule.learning_rate * (factor if self.probe_steps else 1)
        if slots is not None and self._adapts_sigma:
            factor = adaptation.sigma_factor(factor, slots)
        state = self._updater.apply(state, generation, weights, step_size)
        adapted = jax.device_put({"calibration": np.float32(factor), "memory": played.memory}, sharding.placement())
        state = state._replace(**adapted)
        metrics = {
            "es/sigma": sigma,
            "es/step_size": step_size,
            "es/reward_std": float(np.nanstd(played.fitness)) if np.isfinite(played.fitness).any() else 0.0,
            "es/retries": played.retried_share,
            "es/tied_pairs": float(np.mean(by_pair == 0)),
            "es/tied_populations": int(state.tied) / (generation + 1),
        }
        record = seed_log.record(generation, sigma, played.fitness, weights, step_size)
        return state, StepReport(played.episodes, metrics, record, played.probes)

    def _weights(self, fitness: np.ndarray, slots: pairs.Slots | None) -> np.ndarray:
        """[P] from `fitness` [P]. A shaping of the user's gets the rewards as they were earned."""
        is_relative = self._has_own_tasks and self.shaping_fn in shaping.BUILT_IN.values()
        rewards = pairs.against_partner(fitness) if is_relative else fitness
        weights = shaping.member_weights(rewards, self.shaping_fn, self.noise.antithetic)
        return weights if slots is None else pairs.with_ties_broken(weights, fitness, slots)

    def no_update(self, info: StepInfo) -> dict[str, Any]:
        """The seed log's record of a step in which no member played."""
        nobody = np.zeros(self.noise.population)
        return seed_log.record(info.step, 0.0, nobody * np.nan, nobody, 0.0)

    def footprint(self, run: RunContext, tasks: int, context: int) -> Footprint:
        params: Any = run.model.abstract_params
        key = seeds.abstract_keys()
        scales = tensor_scales(params, dataclasses.replace(self.noise, scale="absolute"))
        updater = Updater(self._rule, 0, scales, {}, self.custom_optimizer)
        state = sharding.abstract_by_name(sharding.weight_axes, jax.eval_shape(updater.init, params))
        # With the decay, an optimiser's changes wait on the device while the tensors move one by one.
        changes = [params[name].update(dtype=np.float32) for name in scales if self.optimizer and self.decay_to_start]
        return Footprint(
            {"optimizer": state._replace(params=None)},
            {"directions": changes},
            {f"update {index}": program for index, program in enumerate(updater.lower(state, key))},
            self.noise.population // mesh.replicas(),
            tasks,
            NoisyPopulation(params, scales, key, 1.0, self.noise),
        )

    def gradient_estimator(self) -> "EvolutionStrategy | None":
        if self.shaping_fn not in shaping.BUILT_IN.values():
            return None
        sigma = self._sigma(0, 1)
        plain = Adaptation(shared_tasks=self._adapt.shared_tasks, retries=False, break_ties=False)
        return EvolutionStrategy(
            noise=self.noise, adapt=plain, shaping_fn=shaping.centered, sigma=sigma, step_size=1 / sigma
        )


def _returns(played: Groups) -> np.ndarray:
    """[P, B]. Rewards that differ only by rounding are made equal in each column, where partners have the same task."""
    return trajectory.returns(list(zip(*played, strict=True))).T


def _warn_if_blind(played: Generation, has_moved: bool) -> None:
    slots, step = played.slots, played.number + 1
    is_solved = slots is not None and slots.is_settled.all() and not slots.is_stuck.any()
    if not has_moved and played.sigma > 0 and not is_solved:
        logging.log_first_n(logging.WARNING, "Step %d made no update: %s", 3, step, _why_tied(played.fitness))
    elif step == _BLIND_STEPS and slots and played.memory and slots.doubt.any() and not np.ptp(played.memory.rewards):
        logging.warning(_NO_REWARD, _BLIND_STEPS, played.memory.rewards[0])


def _why_tied(fitness: np.ndarray) -> str:
    if np.isnan(fitness).all():
        return "every pair lost an episode to an error of the environment."
    if ties.differ(fitness):
        return (
            f"the members earned from {np.nanmin(fitness):.4g} to {np.nanmax(fitness):.4g}, but within each pair "
            "both got the same weight. If es/tied_populations stays high, raise es.population or tasks_per_step, or "
            'report info["success"].'
        )
    return (
        f"the rewards were tied (mean {np.nanmean(fitness):.4g}), so no direction is better than another. If "
        'es/tied_populations stays high and the task is unsolved, report info["success"], or give partial rewards or '
        "easier tasks."
    )
