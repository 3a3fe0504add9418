"""What the training loop asks of an algorithm, and what it gives to one."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from esopt.core import user_code
from esopt.distributed import sharding
from esopt.models.config import LoRAConfig, SamplingConfig
from esopt.models.decoder import Params
from esopt.models.model import Model
from esopt.rl import seeds
from esopt.rl.rollout.engine import Population, Tasks
from esopt.rl.trajectory import Groups, Trajectory


class RolloutFn(Protocol):
    def __call__(
        self,
        policy: Params | Population,
        group_size: int = 1,
        draw: int = 0,
        *,
        document: str | None = None,
        tasks: Tasks | None = None,
    ) -> Groups:
        """Plays each of this step's tasks `group_size` times. Each `draw` has other tasks.

        For params, it returns a list for each task. For a population, it returns a list for each member.
        `tasks` names other seeds: one list, or one for each member. A prompt learner gives the agent's `document`.
        """


class RunContext(NamedTuple):
    model: Model
    seed: int = 0
    sampling: SamplingConfig = SamplingConfig(temperature=1.0)  # Of the training episodes.
    is_on_device: bool = False  # Whether the environment is a device environment.
    env: Any = None  # The open training environment.
    resources: contextlib.ExitStack | None = None  # It is closed when the run ends.
    tasks_per_step: int = 1


class StepInfo(NamedTuple):
    """Where in the run a step is. It has a random `key` for the step, and `scheduled(f)` gives a schedule's value."""

    step: int  # Updates made so far.
    total_steps: int  # Under a budget this is an estimate, which may change from step to step.
    check_stop: Callable[[], None] = lambda: None  # For long work outside rollouts. It raises to abandon the step.
    seed: int = 0
    extensions: tuple[tuple[int, int], ...] = ()  # Each time the run was made longer: its step and total_steps then.

    @property
    def key(self) -> jax.Array:
        """A random key that depends only on the run's seed and the step."""
        return seeds.stream_key(self.seed, seeds.Stream.ALGORITHM, self.step)

    def scheduled(self, schedule: Callable[[int, int], float], may_rise: bool = True) -> float:
        """`schedule(step, total_steps)`, without a jump where the run was extended.

        Over a quarter of the remaining steps, it moves from the last value before the extension to the longer run's
        schedule. Unless it `may_rise`, a decay waits at that value instead, until the schedule comes down to it.
        """
        value = user_code.scheduled(schedule, self.step, self.total_steps)
        if not (earlier := [(step, total) for step, total in self.extensions if 0 < step <= self.step]):
            return value
        start, total_before = earlier[-1]
        last = self._replace(step=start - 1, total_steps=total_before).scheduled(schedule, may_rise)
        if not may_rise and 0 < user_code.scheduled(schedule, self.total_steps - 1, self.total_steps) <= last:
            value = min(value, last)
        remaining = 1 - (self.step - start + 1) / max((self.total_steps - start) / 4, 2)
        return value + max(remaining, 0) * (last - value)


class StepReport(NamedTuple):
    """What a step tells the loop."""

    episodes: Sequence[Trajectory]  # Those on the step's tasks, used for the update or not.
    metrics: Mapping[str, float] = MappingProxyType({})
    history: dict[str, Any] | None = None  # This step's line of history.jsonl.
    probes: Sequence[Trajectory] = ()  # No fair sample of the tasks, such as retries. They count in budgets only.


class Footprint(NamedTuple):
    """What training adds to the memory of inference, as abstract arrays by the name of the part."""

    always: dict[str, Any]
    in_update: dict[str, Any]
    programs: dict[str, jax.stages.Lowered]  # Of the update. They run one after another.
    members: int  # That one replica plays.
    episodes: int  # Of each of those members.
    population: Any = None  # An abstract NoisyPopulation, if the members have noise.
    adapters: Mapping[str, Any] = MappingProxyType({})  # LoRA's, which rollouts use too.


class Algorithm:
    """A training method: an `init` and `step` pair over an immutable state, and what the loop must know about it.

    Subclass it, write those two methods, and set the attributes whose defaults do not fit. Keep the constructor free of
    arrays, since it also runs where only the config is checked.
    """

    trains_weights: bool = True  # If not, checkpoints leave the weights out.
    lora: LoRAConfig | None = None  # If it trains only adapters. Checkpoints then leave the base weights out.
    is_policy_gradient: bool = False  # If so, it gets a preset's settings for GRPO, and greedy sampling is refused.
    episodes_per_task: int = 1  # In a step; 0 if it plays none. A sweep's default budget is computed from it.
    step_size_setting: tuple[str, float] | None = None  # The config field that a sweep tunes, and its value.
    weight_copies: float = 1  # About how many times the model's size it holds during rollouts.
    add_ons: Sequence[Any] = ()  # An add-on that the config turns on is refused unless one here has its name.
    probe_steps: int = 0  # The cost, in steps, of what it plays before its first update.
    warmup_steps: int = 0  # First steps, in which the policy does not move.
    checks_finite: bool = False  # Whether its step refuses weights that are not finite. If not, the loop does.
    has_common_start: bool = True  # Whether it starts from the config's model, so that a sweep can compare it.
    history_header: dict[str, Any] | None = None  # The first line of history.jsonl, if it keeps a history.
    run: RunContext  # From `setup` on. It has the `model`, the `seed` and the training's `sampling`.

    def check(self) -> None:
        """Tries the functions that it was given on made-up inputs, and raises UserError if one is wrong."""

    def setup(self, run: RunContext) -> None:
        """Called once the model is known, before `init` or a resume."""
        self.run = run

    def init(self, params: Params) -> Any:
        """The first state, with all that a resume needs: a NamedTuple with `params` and any other pytrees of arrays."""
        raise NotImplementedError

    def step(self, state: Any, info: StepInfo, rollout_fn: RolloutFn, /) -> tuple[Any, StepReport]:
        """Makes one update. It may donate `state`, but only after its last rollout, since that may fail."""
        raise NotImplementedError

    def abstract_state(self, params: Params) -> Any:
        """The shapes, types and shardings of `init(params)`, from abstract `params`."""
        try:
            return sharding.abstract_outputs(self.init, params)
        except jax.errors.JAXTypeError:  # It reads values, so it cannot be traced.
            ones = jax.tree.map(lambda leaf: jnp.ones(leaf.shape, leaf.dtype, device=leaf.sharding), params)
            return sharding.abstract_outputs(lambda state: state, self.init(ones))

    def reference(self) -> Params | None:
        """The starting weights on the whole mesh, if it holds them anyway. The first call loads them."""
        return None

    def footprint(self, run: RunContext, tasks: int, context: int) -> Footprint | None:
        """For `esopt plan`, with so many `tasks` in a step and episodes of `context` tokens. No weights are read."""
        return None

    def gradient_estimator(self) -> "Algorithm | None":
        """A variant whose step adds an estimate of the gradient of the mean return to the weights, if there is one."""
        return None
