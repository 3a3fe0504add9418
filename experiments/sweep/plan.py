"""From a config to the cells of its sweep. Whatever can be refused is refused here, before anything runs."""

import dataclasses
import itertools
import re
from collections.abc import Mapping
from typing import Any

from absl import logging

from esopt.core.errors import UserError, did_you_mean
from esopt.experiments.build import factory, warm_start
from esopt.experiments.configs import load
from esopt.experiments.configs.load import from_settings, load_config
from esopt.experiments.configs.schema import (
    EVALUATION,
    GROUP_OF,
    Config,
    as_dict,
    as_json,
    collapse_every,
    run_settings,
    why_ignored,
)
from esopt.experiments.run import manifest
from esopt.experiments.run.budget import Budget
from esopt.prompts.learner import PromptLearner
from esopt.rl.algorithm import Algorithm
from esopt.rl.envs import registry
from esopt.rl.policy_gradient.add_ons import COPE_WEIGHT

_METHODS: dict[str, dict[str, Any]] = {
    **{algorithm: {"algorithm": algorithm} for algorithm in GROUP_OF if algorithm != "sft"},
    "es_constant": {"algorithm": "es", "es.schedule": "constant"},
}
# What `METHOD+NAME` turns on, unless the user has set that add-on's switch.
_ADD_ONS: dict[str, dict[str, Any]] = {
    "cope": {"cope.weight": COPE_WEIGHT},
    "cope_k0": {"cope.weight": COPE_WEIGHT, "cope.k": 0},
    "imitation": {"cope.weight": COPE_WEIGHT, "cope.imitate": True},
    "skillgate": {"skillgate.weight": 0.2},
    "snr": {"snr.top_p": 0.9},
}
_WEIGHT_OF_A_MEAN = 0.1  # For CoPE with cope.reduction=mean, which is far smaller than the sum.
# Fields that all methods must share.
_SHARED = (*EVALUATION, "budget.", "collapse.", "eval_every", "seed", "small.", "steps", "sweep.")
_CURVE_POINTS = 8
_NO_STEP_LIMIT = 10**9


@dataclasses.dataclass(frozen=True)
class Cell:
    """One method at one horizon. It is plain JSON, so that another process can run it without the presets."""

    method: str
    horizon: int | None
    settings: dict[str, Any]  # The config of its runs, before the seed and the tuned values are set.
    candidates: list[dict[str, Any]]
    tuning_seeds: list[int]
    tuning_share: float
    task_digests: dict[str, str | None]
    seeds: list[int]
    variance_batches: int
    tuning_tasks: int | None = None
    keep_weights: bool = True

    @property
    def name(self) -> str:
        return _cell_name(self.method, self.horizon)

    def config(self, changes: Mapping[str, Any]) -> Config:
        return load_config(from_settings(self.settings), changes)


def cells(config: Config) -> list[Cell]:
    config = _with_named_methods(config)
    sweep = config.sweep
    if sweep.trials and (shared := set(sweep.seeds) & set(sweep.tuning_seeds)):
        raise UserError(f"Seed {min(shared)} is in both sweep.seeds and sweep.tuning_seeds. Tune on other seeds.")
    chosen = load.choices(config)
    for name in ("algorithm", "seed"):
        if name in chosen:
            logging.warning("%s is ignored in a sweep; see sweep.methods and sweep.seeds.", name)
    if stray := chosen.get("sweep.candidates", {}).keys() - set(sweep.methods):
        logging.warning("sweep.candidates of %s are ignored, since sweep.methods does not list it.", min(stray))
    methods = {method: _changed(config, _overrides(config, method), f"the method {method}") for method in sweep.methods}
    shared_settings = {
        "steps": _NO_STEP_LIMIT,
        "budget.amount": _budget(config, next(iter(methods.values()))),
        "budget.evaluations": config.budget.evaluations or _CURVE_POINTS,
        "collapse.every": max(map(collapse_every, methods.values())),
        "eval_every": chosen.get("eval_every", 0),
        "keep_checkpoints": chosen.get("keep_checkpoints", 1),
    }
    horizons = sweep.horizons
    if "sweep.horizons" not in chosen:
        if "sweep.axis" in chosen:
            raise UserError(f"Give the values of {sweep.axis} to sweep, as in --config.sweep.horizons=2,4,8.")
        if sweep.axis in chosen:
            horizons = ()  # The user's one horizon, and not the preset's list.
    points: list[int | None] = [*sorted(horizons)] or [_configured_horizon(config)]
    planned = []
    for horizon, (method, base) in itertools.product(points, methods.items()):
        name = _cell_name(method, horizon)
        of_cell = _changed(base, sweep.cells[name], f"sweep.cells of {name}") if name in sweep.cells else base
        planned.append(_cell(method, horizon, load_config(of_cell, shared_settings | _at_horizon(of_cell, horizon))))
    if stray := chosen.get("sweep.cells", {}).keys() - {cell.name for cell in planned}:
        logging.warning("sweep.cells of %s are ignored, since the sweep has no such cell.", min(stray))
    return planned


def _with_named_methods(config: Config) -> Config:
    """Makes each method that is given as `FILE.py:name` a variant of that name."""
    addresses = {method: method.rpartition(":") for method in config.sweep.methods if ":" in method}
    variants: dict[str, Any] = {}
    for source, _, method in addresses.values():
        name = method.partition("+")[0]
        settings = {"algorithm": f"{source}:{name}"}
        if (_METHODS | config.sweep.variants | variants).get(name, settings) != settings:
            raise UserError(f"Two methods are named {name}. Rename one, or give it another name in sweep.variants.")
        variants[name] = settings
    methods = [method.rpartition(":")[2] for method in config.sweep.methods]
    changes = {"sweep.methods": methods, "sweep.variants": config.sweep.variants | variants}
    return load_config(config, changes) if variants else config


def _cell_name(method: str, horizon: int | None) -> str:
    return method if horizon is None else f"{method}-{horizon}"


def _overrides(config: Config, method: str) -> Any:
    known = _METHODS | config.sweep.variants
    base, add_ons = _parts(config, method)
    settings = known.get(base, _METHODS.get(base.lower()))
    if settings is None or not _ADD_ONS.keys() >= set(add_ons):
        raise UserError(
            f"sweep.methods names {method!r}.{did_you_mean(method, known)} Use {', '.join(known)}, each with any of "
            f"+{' +'.join(_ADD_ONS)} after it. Or name your own as FILE.py:Factory, "
            "or define it in sweep.variants."
        )
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.+-]{0,39}", method):  # It names a folder, and a spreadsheet's cell.
        raise UserError(f"Name the method {method!r} with a letter and up to 39 more letters, digits or _ . + -")
    if not isinstance(settings, dict):
        return settings  # `_changed` refuses it.
    return {"algorithm": "es"} | _add_on_settings(config, add_ons) | settings


def _parts(config: Config, method: str) -> tuple[str, list[str]]:
    base, *add_ons = [method] if method in config.sweep.variants else method.split("+")
    return base, [name.lower() for name in add_ons]


def _add_on_settings(config: Config, add_ons: list[str]) -> dict[str, Any]:
    """An add-on that some method names is off in the others, whatever the config says."""
    named = {name for method in config.sweep.methods for name in _parts(config, method)[1]}
    plain = as_dict(Config())
    settings: dict[str, Any] = {}
    for name in sorted(named & _ADD_ONS.keys()):
        (switch, value), *others = _ADD_ONS[name].items()
        group = switch.partition(".")[0]
        if group == "cope" and config.cope.reduction == "mean":
            value = _WEIGHT_OF_A_MEAN
        given = [f"{group}.{field}" for field in getattr(config, group).switches]
        if name in add_ons:
            settings |= dict(others) | ({} if given else {switch: value})
        elif not any(switch in _ADD_ONS[other] for other in add_ons):
            settings |= {field: plain[field] for field in given}
    return settings


def _changed(config: Config, changes: Any, source: str) -> Config:
    if not isinstance(changes, dict):
        raise UserError(f'In {source}: give overrides such as {{"es.step_size": 0.1}}, not {changes!r}.')
    if unfair := [name for name in changes if name.startswith(_SHARED)]:
        raise UserError(f"In {source}: all methods must share {unfair[0]}. Set it on the config itself.")
    try:
        changed = load_config(config, changes)
        factory.checked(changed)
    except UserError as error:
        raise UserError(f"In {source}: {error}") from error
    return changed


def _budget(config: Config, first_method: Config) -> float:
    """By default, what the first method plays in `steps`. Prompt learners have batches of any size."""
    first = config if isinstance(factory.make(config), PromptLearner) else first_method
    if first.budget.amount is not None:
        return first.budget.amount
    if first.budget.unit != "episodes" or not first.steps:
        raise UserError(f"A sweep needs a budget of {first.budget.unit} for each run. Set --config.budget.amount.")
    return first.steps * first.tasks_per_step * factory.make(first).episodes_per_task


def _check_affordable(method: str, config: Config, algorithm: Algorithm, share: float) -> None:
    least = Budget(config, algorithm).episodes_of(algorithm.warmup_steps + 1)
    if config.budget.unit == "episodes" and (given := (config.budget.amount or 0) * share) < least:
        raise UserError(
            f"{method} needs {least} episodes for its first update, and a {'trial' if share < 1 else 'run'} has "
            f"{given:g}. Raise steps or budget.amount{', or sweep.tuning_share' if share < 1 else ''}."
        )


def _configured_horizon(config: Config) -> int | None:
    axis = config.sweep.axis
    return config.env.horizon if axis == "env.horizon" else config.env.args.get(axis.removeprefix("env.args."))


def _at_horizon(config: Config, horizon: int | None) -> dict[str, Any]:
    axis = config.sweep.axis
    if horizon is not None and (reason := config.env.mix and why_ignored(config, ".".join(axis.split(".")[:2]))):
        raise UserError(f"sweep.horizons sets {axis}, but {reason}. Let a part inherit it, or sweep each by itself.")
    if axis == "env.horizon" or horizon is None:
        return {} if horizon is None else {axis: horizon}
    return {"env.args": config.env.args | {axis.removeprefix("env.args."): horizon}}


def _candidates(method: str, config: Config, algorithm: Algorithm) -> list[dict[str, Any]]:
    trials, given = config.sweep.trials, config.sweep.candidates.get(method)
    chosen = load.choices(config)
    from_preset = "sweep.candidates" not in chosen
    if given and from_preset and (len(given) < trials or any(chosen.keys() & candidate.keys() for candidate in given)):
        logging.log_first_n(
            logging.WARNING, "The preset's sweep.candidates do not fit your settings, so only step sizes are tuned.", 1
        )
        given = None
    if given is None and not trials:
        return []
    if given is None:
        if not (setting := algorithm.step_size_setting):
            raise UserError(
                f"{method} has no step size to tune. Give it sweep.candidates, or set --config.sweep.trials=0."
            )
        powers = ((trial + 1) // 2 * (-1) ** trial for trial in range(trials))  # 0, -1, 1, -2, ...
        return [{setting[0]: float(f"{setting[1] * 3.0**power:.3g}")} for power in powers]
    if not isinstance(given, list) or len(given) < trials:
        raise UserError(
            f"sweep.candidates of {method} must list {trials} sets of overrides, since every method gets sweep.trials "
            "trials. Add some, or lower sweep.trials."
        )
    for candidate in given[:trials]:
        if _changed(config, candidate, f"sweep.candidates of {method}").algorithm != config.algorithm:
            raise UserError(f"sweep.candidates of {method} change its algorithm. Make that a method of its own.")
    return given[:trials]


def _cell(method: str, horizon: int | None, config: Config) -> Cell:
    for env in config.env.by_prefix.values():
        registry.factory(env, "eval")
    warm_start.check_small(config)
    algorithm = factory.make(config)
    if not algorithm.episodes_per_task:
        raise UserError(
            f"A sweep compares methods that play episodes. Run {method} with `esopt train`, and branch from it."
        )
    if not algorithm.has_common_start:
        raise UserError(f"A sweep compares success from one start, which {method} does not have. Run `esopt train`.")
    sweep, candidates = config.sweep, _candidates(method, config, algorithm)
    _check_affordable(method, config, algorithm, 1.0)
    for candidate in candidates:
        trial = load_config(config, candidate)
        _check_affordable(method, trial, factory.make(trial), sweep.tuning_share)
    return Cell(
        method=method,
        horizon=horizon,
        settings=as_json(run_settings(config) | {"seed": 0}),
        candidates=candidates,
        tuning_seeds=list(sweep.tuning_seeds),
        tuning_share=sweep.tuning_share,
        tuning_tasks=sweep.tuning_tasks,
        task_digests=manifest.task_digests(config),
        keep_weights=sweep.keep_weights,
        seeds=list(sweep.seeds),
        variance_batches=sweep.variance_batches if algorithm.gradient_estimator() else 0,
    )
