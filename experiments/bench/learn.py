"""`esopt bench learn`: the episodes and seconds that each method needs for a fixed held-out score, on six tasks."""

import collections
import itertools
import math
import statistics
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tqdm

from esopt.core.errors import UserError, did_you_mean, writing_to
from esopt.core.timing import stopwatch
from esopt.experiments.bench import harness
from esopt.experiments.bench.tasks import SUITE, Task
from esopt.experiments.bench.workload import DEFAULT_MODEL
from esopt.experiments.configs.load import load_config
from esopt.experiments.configs.presets.preset import PLAIN_ES
from esopt.experiments.configs.schema import Config, as_json, run_settings
from esopt.experiments.run import jsonl
from esopt.models.hf import hub
from esopt.rl.envs import registry

_PRESET = "quickstart"
_PEERS = ("torch", "transformers")
_FIRST_SEED = 100  # No default was chosen on these seeds.
_MOST_EPISODES = 2048  # A run then gives up. Schedules hold their last value.


class _Side(NamedTuple):
    settings: Mapping[str, Any]
    module: str = "jax_sides"
    stops_at_target: bool = True  # If not, it takes its config's steps.
    evaluate_every: int = 64  # Episodes. Evaluations are not timed.


def _policy_gradient(name: str, settings: Mapping[str, Any]) -> _Side:
    """It is evaluated after every step, since it may need only one or two."""
    return _Side({"algorithm": name, f"{name}.remat": False, **settings}, evaluate_every=1)


_RELEASE_0_1 = {**PLAIN_ES, "steps": 24, "tasks_per_step": 4, "es.population": 16}
_RELEASE_0_1 |= {"es.sigma_start": 0.06, "es.step_size": 0.03}
_SIDES = {
    "es": _Side({}),
    "es_0_1": _Side(_RELEASE_0_1),
    "grpo": _policy_gradient("grpo", {}),
    "grpo_lora": _policy_gradient("grpo", {"lora.rank": 8}),
    "ppo": _policy_gradient("ppo", {}),
    "dense": _Side(_RELEASE_0_1 | {"es.rank": 0}),
    "pytorch_loop": _Side(_RELEASE_0_1 | {"es.rank": 0}, "torch_side"),
    "es_twice_as_long": _Side({"steps": 32}, stops_at_target=False),
    # Each of these takes one part out of the default.
    "shared_tasks": _Side({"es.shared_tasks": True, "es.population": 8, "tasks_per_step": 4}),
    "even_noise": _Side({"es.scale": "relative", "es.sigma_start": 0.03, "es.calibrate": True}),
    "no_broken_ties": _Side({"es.break_ties": False}),
    "no_retries": _Side({"es.retries": False}),
    "fixed_sigma": _Side({"es.sigma_start": 0.06}),
    "fixed_step": _Side({"es.step_size": 0.06}),
}


def _train(side: _Side, task: Task, config: Config) -> dict[str, Any]:
    module, device = harness.enter(side.module)
    learner: harness.Learner = module.learner(config)
    scores, step, episodes, seconds, compiling = {0: learner.evaluate()[task.metric]}, 0, 0, 0.0, 0.0
    at_target: dict[str, float] | None = {"episodes": 0, "seconds": 0.0} if scores[0] >= task.target else None
    while (episodes < _MOST_EPISODES and not at_target) if side.stops_at_target else step < config.steps:
        with stopwatch() as read:
            episodes += learner.step(step)
            whole, work = read().values()
        step, seconds, compiling = step + 1, seconds + work, compiling + whole - work
        if episodes >= max(scores) + side.evaluate_every:
            scores[episodes] = score = learner.evaluate()[task.metric]
            tqdm.tqdm.write(
                f"{episodes} episodes, {seconds:.0f} seconds: held-out {task.metric} {score:.1%}", sys.stderr
            )
            if score >= task.target and not at_target:
                at_target = {"episodes": episodes, "seconds": round(seconds, 1)}
    return {
        "device": device,
        "reached": at_target is not None,
        **(at_target or {"episodes": episodes, "seconds": round(seconds, 1)}),
        "compile_seconds": round(compiling, 1),
        "score_by_episodes": {str(played): round(score, 3) for played, score in scores.items()},
    }


def _chosen(flag: str, names: str, known: Collection[str]) -> list[str]:
    chosen = list(dict.fromkeys(name.strip() for name in names.split(",")))
    for name in chosen:
        if name not in known:
            raise UserError(f"--{flag} has no {name!r}.{did_you_mean(name, known)} Choose from {', '.join(known)}.")
    return chosen


def run(
    model: str = DEFAULT_MODEL,
    dtype: str = "float32",
    repeats: int = 5,
    workdir: str | None = None,
    tasks: str = ",".join(SUITE),
    sides: str = "es,es_0_1,grpo",
) -> dict[str, Any]:
    """`repeats` is the number of seeds. Finished runs are kept in a `workdir`, from which the command continues."""
    task_names, side_names = _chosen("tasks", tasks, SUITE), _chosen("sides", sides, _SIDES)
    peers = _PEERS if "pytorch_loop" in side_names else ()
    harness.require(*peers)
    if peers and task_names != ["running_total"]:
        raise UserError("pytorch_loop plays only the quickstart's task. Give --tasks=running_total.")
    shared = {"model.name": model, "model.dtype": dtype}
    for task in task_names:
        registry.factory(load_config(_PRESET, shared | SUITE[task].settings).env, "eval")
    hub.locate(model)
    setting, log = harness.setting(*peers), Path(workdir, "learn.jsonl") if workdir else None
    if log:
        with writing_to(log):
            log.parent.mkdir(parents=True, exist_ok=True)
    earlier = jsonl.read(log) if log else []
    runs: dict[str, dict[str, list[dict[str, Any]]]] = {task: {side: [] for side in side_names} for task in task_names}
    seeds = range(_FIRST_SEED, _FIRST_SEED + repeats)
    for seed, task, side in tqdm.tqdm(list(itertools.product(seeds, task_names, side_names)), unit="run"):
        config = load_config(_PRESET, {**shared, **SUITE[task].settings, **_SIDES[side].settings, "seed": seed})
        machine = setting if _SIDES[side].module == "torch_side" else harness.setting()
        protocol = {"side": side, "target": SUITE[task].target, "evaluate_every": _SIDES[side].evaluate_every}
        identity = as_json({**protocol, **run_settings(config), **machine})
        result = next((row["result"] for row in earlier if row.get("run") == identity), None)
        if result is None:
            with harness.new_process() as process:
                result = process.submit(_train, _SIDES[side], SUITE[task], config).result()
            if log:
                jsonl.rewrite(log, earlier := [*earlier, {"run": identity, "result": result}])
        runs[task][side].append(result)
        harness.check_alike({name: done[-1]["device"] for name, done in runs[task].items() if done})
    medians = {task: {side: _medians(done) for side, done in by_side.items()} for task, by_side in runs.items()}
    return {"medians": medians, "episodes_over_es": _over_es(runs), "runs": runs, **setting}


def _medians(runs: list[dict[str, Any]]) -> dict[str, float | None]:
    """A median is None if it depends on a run that gave up."""
    medians: dict[str, float | None] = {"reached": sum(run["reached"] for run in runs)}
    for cost in ("episodes", "seconds"):
        median = statistics.median(run[cost] if run["reached"] else math.inf for run in runs)
        medians[cost] = median if math.isfinite(median) else None
    return medians


def _over_es(runs: Mapping[str, Mapping[str, list[dict[str, Any]]]]) -> dict[str, float]:
    """By side, the geometric mean over the reporting tasks of its median episodes over ES's. A miss counts its all."""
    ratios = collections.defaultdict(list)
    for by_side in (by_side for task, by_side in runs.items() if SUITE[task].is_for_reporting and "es" in by_side):
        medians = {side: statistics.median(run["episodes"] for run in done) for side, done in by_side.items()}
        for side in medians.keys() - {"es"} if medians["es"] else ():  # Some models begin on target.
            ratios[side].append(medians[side] / medians["es"])
    return {side: round(statistics.geometric_mean(ratios[side]), 2) for side in sorted(ratios)}
