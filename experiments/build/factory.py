"""From `config.algorithm` to the algorithm, ours or the user's, with the checks that it keeps its contract."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from esopt.core import user_code
from esopt.core.errors import Diverged, UserError
from esopt.distributed import sharding
from esopt.experiments.build import algorithms, prompt_learners
from esopt.experiments.configs import validate
from esopt.experiments.configs.schema import GROUP_OF, PROMPT_LEARNERS, Config
from esopt.models import lora
from esopt.models.decoder import Params
from esopt.models.model import Model
from esopt.rl.algorithm import Algorithm, RunContext, StepReport
from esopt.rl.envs import registry
from esopt.rl.trajectory import Trajectory

_FACTORY = "Factory(config, **algorithm_args), which returns an esopt.Algorithm"
_STEP = "step(state, info, rollout_fn), which returns the next state and an esopt.StepReport"
_RESERVED = ("best/", "eval/", "total/", "time/")
_is_finite = jax.jit(lambda tensor: jnp.isfinite(tensor).all())


def make(config: Config) -> Algorithm:
    """Makes the algorithm without reading a model. `checked` also validates it against the config."""
    if group := GROUP_OF.get(config.algorithm):
        return getattr(prompt_learners if group in PROMPT_LEARNERS else algorithms, group)(config)
    try:
        factory = user_code.load(config.algorithm)
    except UserError as error:
        raise UserError(f"--config.algorithm={config.algorithm}: {error}") from error
    with user_code.calling(factory, _FACTORY):
        _check_arguments(factory, config)
        algorithm = factory(config, **config.algorithm_args)
    if not isinstance(algorithm, Algorithm):
        raise UserError(f"{config.algorithm} returned a {type(algorithm).__name__}. Write it as {_FACTORY}.")
    for name, form, count in (("init", "init(params), which returns the first state", 1), ("step", _STEP, 3)):
        if getattr(type(algorithm), name) is getattr(Algorithm, name):
            raise UserError(f"{config.algorithm} has no method {name}. Write it as {form}.")
        signature = inspect.signature(getattr(algorithm, name))
        try:
            signature.bind(*range(count))
        except TypeError as error:
            raise UserError(f"{config.algorithm} has the method {name}{signature}. Write it as {form}.") from error
    return algorithm


def _check_arguments(factory: Any, config: Config) -> None:
    """Refuses `algorithm_args` that the factory does not take, and text in place of a number."""
    parameters = inspect.signature(factory).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    defaults = {name: parameters[name].default for name in list(parameters)[1:]}
    for name, value in config.algorithm_args.items():
        if name not in defaults and not takes_any:
            takes = f"Choose from {', '.join(defaults)}" if defaults else "Leave it out"
            raise UserError(f"{config.algorithm} has no parameter for --config.algorithm_args.{name}. {takes}.")
        is_annotated_as_text = name in defaults and "str" in str(parameters[name].annotation)
        if isinstance(value, str) and type(defaults.get(name)) in (int, float) and not is_annotated_as_text:
            raise UserError(f"--config.algorithm_args.{name} must be a number like its default, not {value!r}.")


def checked(config: Config) -> Algorithm:
    validate.check_environment(config)
    algorithm = make(config)
    validate.check_algorithm(config, algorithm)
    algorithm.check()
    return algorithm


def context(config: Config, model: Model) -> RunContext:
    is_on_device = registry.is_on_device(config.env)
    return RunContext(model, config.seed, config.sampling, is_on_device, tasks_per_step=config.tasks_per_step)


def set_up(config: Config, model: Model) -> Algorithm:
    """Makes and sets up an algorithm outside a run. It gets the model, but no environment."""
    algorithm = make(config)
    algorithm.setup(context(config, model))
    return algorithm


def as_stored(state: Any) -> Any:
    """`state` with its numbers as device arrays, which is how a resume would restore them."""
    if "params" not in getattr(state, "_fields", ()) or not isinstance(state.params, dict):
        raise UserError(
            f"An algorithm's state must be a NamedTuple whose field `params` holds the weights, not a "
            f"{type(state).__name__}. Correct its init and step."
        )

    def convert(path: jax.tree_util.KeyPath, leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array):
            return leaf
        if not isinstance(leaf, int | float | np.number | np.bool_ | np.ndarray):
            raise UserError(f"state{jax.tree_util.keystr(path)} is a {type(leaf).__name__}. Keep only arrays in it.")
        return jnp.asarray(np.asarray(leaf))

    return jax.tree.map_with_path(convert, state)


def stored_params(algorithm: Algorithm, params: Params) -> Params:
    """Those that a checkpoint holds."""
    return {} if not algorithm.trains_weights else lora.adapters(params) if algorithm.lora else params


def form_of(state: Any) -> dict[str, str]:
    leaves = jax.tree.leaves_with_path(state)
    return {f"state{jax.tree_util.keystr(path)}": f"{leaf.dtype}{list(leaf.shape)}" for path, leaf in leaves}


def checked_step(result: Any, before: dict[str, str], plays: bool = True) -> tuple[Any, StepReport]:
    """Checks a step's `result`. The state must keep the shapes and dtypes in `before`, or a resume would fail."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], StepReport)):
        raise UserError(f"The algorithm's step returned a {type(result).__name__}. Write it as {_STEP}.")
    state, report = as_stored(result[0]), result[1]
    if (after := form_of(state)) != before:
        name = min(name for name in before | after if before.get(name) != after.get(name))
        raise UserError(
            f"The algorithm's step turned {name} from {before.get(name, 'nothing')} into {after.get(name, 'nothing')}, "
            "so the run could not resume. Keep the shapes and types that init gives."
        )
    if (plays and not report.episodes) or not all(isinstance(episode, Trajectory) for episode in report.episodes):
        raise UserError("A StepReport needs one flat list of the episodes that the step played. Flatten its groups.")
    return state, report._replace(metrics={name: _number(name, value) for name, value in report.metrics.items()})


def check_finite(params: Params, step: int) -> None:
    if not all(sharding.paced(_is_finite(tensor)) for tensor in params.values()):
        raise Diverged(
            f"Step {step} made a weight NaN or infinite, and was not saved. Take smaller steps in a new run."
        )


def _number(name: Any, value: Any) -> float:
    if not isinstance(name, str) or name == "step" or name.startswith(_RESERVED):
        raise UserError(f"A step cannot report the metric {name!r}. Name it as in mine/loss.")
    if np.ndim(value) or not hasattr(value, "__float__"):
        raise UserError(f"The metric {name} is not one number. Report its mean, for example.")
    return value if type(value) is int else float(value)
