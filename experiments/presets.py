"""Named configs, and the defaults that each algorithm brings."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from esopt.experiments.config import GROUP_OF

Settings = Mapping[str, Any]


class Preset(NamedTuple):
    summary: str
    settings: Settings
    policy_gradients: Settings = {}  # Fields that all algorithms read, where GRPO and PPO need other values than ES.


_VARIANTS: Mapping[str, Settings] = {
    "dr_grpo": {"grpo.advantage": "centered", "grpo.reduction": "episode_sum", "grpo.kl_weight": 0.0},
    "dapo": {"grpo.reduction": "token_mean", "grpo.clip_high": 0.28, "grpo.kl_weight": 0.0, "grpo.max_draws": 4},
}


def defaults(preset: str | None, algorithm: str) -> dict[str, Any]:
    found = PRESETS[preset] if preset else Preset("", {})
    if GROUP_OF[algorithm] == "es":
        return dict(found.settings)
    return {"sampling.temperature": 1.0, **found.settings, **found.policy_gradients, **_VARIANTS.get(algorithm, {})}


def _each(groups: tuple[str, ...], **settings: Any) -> dict[str, Any]:
    return {f"{group}.{name}": value for group in groups for name, value in settings.items()}


_GRADIENTS = ("grpo", "ppo")

_SMALL = {
    "model.name": "small",
    "small.layers": 1,
    "small.rope_theta": 1e30,
    **_each(_GRADIENTS, kl_weight=0.0, remat=False, micro_batch_tokens=4096),
}

_SUDOKU_SMALL = {
    **_SMALL,
    "steps": 100,
    "tasks_per_step": 32,
    "eval_tasks": 1024,
    "eval_every": 20,
    "checkpoint_every": 100,
    "env.name": "sudoku_small",
    "env.horizon": 10,
    "small.start": "flawed",
    "small.imitation_horizons": (5, 10, 15),
    "es.population": 32,
    "es.sigma_start": 0.08,
    "es.sigma_end": 0.02,
    "es.step_size": 0.04,
    **_each(_GRADIENTS, learning_rate=1e-3, schedule="cosine"),
}

_LOCK = {
    **_SMALL,
    "steps": 100,
    "tasks_per_step": 1,
    "eval_tasks": 16,
    "checkpoint_every": 0,
    "env.name": "lock",
    "env.horizon": 16,
    "small.width": 16,
    "small.heads": 1,
    "es.schedule": "constant",
    **_each(_GRADIENTS, learning_rate=1e-2, group_size=16),
}

PRESETS = {
    "quickstart": Preset(
        "SmolLM2-135M-Instruct learns to keep a running total over three turns. Minutes on a CPU.",
        {
            "steps": 24,
            "eval_every": 8,
            "checkpoint_every": 8,
            "env.name": "running_total",
            **_each(_GRADIENTS, learning_rate=2e-5),
        },
        {"tasks_per_step": 8},
    ),
    "sudoku_paper": Preset(
        "Agentic ESOpt's text Sudoku with the paper's settings, on Qwen3-4B. Needs an accelerator.",
        {
            "steps": 100,
            "tasks_per_step": 32,
            "eval_tasks": 32,
            "model.name": "Qwen/Qwen3-4B",
            "model.dtype": "bfloat16",
            "model.chat_args": {"enable_thinking": False},
            "env.name": "sudoku",
            **_each(("sampling", "eval_sampling"), temperature=0.7, top_p=0.8, top_k=20, presence_penalty=1.5),
            "es.population": 32,
            "es.rank": 0,
            "es.antithetic": False,
            "es.scale": "absolute",
            "es.sigma_start": 1e-3,
            "es.sigma_end": 2.5e-4,
            "es.step_size": 5e-4,
            **_each(_GRADIENTS, minibatches=4, micro_batch_tokens=8192),
        },
    ),
    "sudoku_small": Preset(
        "A small policy drops a bad habit in Sudoku with 10 blanks. Minutes on a CPU.", _SUDOKU_SMALL
    ),
    "lock": Preset("A small policy opens a combination lock. As a sweep: what filler turns cost.", _LOCK),
}
