"""`esopt bench cope`: what CoPE adds to a step of GRPO, all along a run of the `sokoban` preset.

At every step each side starts from a copy of the same state and plays the same episodes. The run continues from the
state that CoPE reaches.
"""

import statistics
from typing import Any

import jax
import jax.numpy as jnp

from esopt.core.timing import stopwatch
from esopt.experiments.build import engines, factory, warm_start
from esopt.experiments.configs.load import load_config
from esopt.experiments.run import progress
from esopt.rl.algorithm import StepInfo

_SIDES = {"grpo": {}, "cope_k0": {"cope.weight": 0.01, "cope.k": 0}, "cope_k2": {"cope.weight": 0.01, "cope.k": 2}}


def run(repeats: int = 3) -> dict[str, Any]:
    config = load_config("sokoban", {"collapse.every": 0})
    seconds: dict[str, list[float]] = {name: [] for name in _SIDES}
    successes = []
    with engines.open_env(config, "train") as env:
        model = warm_start.find_model(config)
        sides = {name: factory.set_up(load_config(config, changes), model) for name, changes in _SIDES.items()}
        engine, state = engines.build_engine(config, "train", env, model, 1), sides["grpo"].init(model.weights.load())
        for step in progress.bar(range(config.steps)):
            timed: dict[str, list[float]] = {name: [] for name in sides}
            for name in list(sides) * repeats:
                copy = jax.block_until_ready(jax.tree.map(jnp.copy, state))
                with stopwatch() as read:
                    rollout_fn = engines.rollout_fn_at(config, engine, step)
                    after, report = sides[name].step(copy, StepInfo(step, config.steps), rollout_fn)
                    timed[name].append(read()["time/work_seconds"])
            state = after
            successes.append(statistics.fmean(bool(episode.success) for episode in report.episodes))
            for name, timings in timed.items():
                seconds[name].append(statistics.median(timings))

    def summary(steps: slice) -> dict[str, float]:
        means = {name: statistics.fmean(timings[steps]) for name, timings in seconds.items()}
        plain = means.pop("grpo")
        ratios = {f"{name}_ratio": round(mean / plain, 3) for name, mean in means.items()}
        return {"success": round(statistics.fmean(successes[steps]), 3), "grpo_seconds": round(plain, 4), **ratios}

    size = config.steps // 4
    return summary(slice(None)) | {"quarters": [summary(slice(part * size, (part + 1) * size)) for part in range(4)]}
