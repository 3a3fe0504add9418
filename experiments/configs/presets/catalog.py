"""Named configs, and the defaults that each algorithm brings."""

from collections.abc import Mapping

from esopt.experiments.configs.presets import comparisons, paper, small_policies
from esopt.experiments.configs.presets.preset import GRADIENTS, PLAIN_ES, Preset, Settings, each

VARIANTS: Mapping[str, Settings] = {
    # For all of them, unless the preset says otherwise.
    "policy_gradients": {"sampling.temperature": 1.0, "tasks_per_step": 4},
    "dr_grpo": {"grpo.advantage": "centered", "grpo.reduction": "episode_sum", "grpo.kl_weight": 0.0},
    "dapo": {"grpo.reduction": "token_mean", "grpo.clip_high": 0.28, "grpo.kl_weight": 0.0, "grpo.max_draws": 4},
    "sft": {"tasks_per_step": 16},
    "combee": {"tasks_per_step": 4},
    "trace2skill": {"tasks_per_step": 4, "es.population": 16},
    # A whole program is far more sensitive to noise than a reply of one token.
    "eoh": {
        **PLAIN_ES,
        **each(("es",), antithetic=False, sigma_start=0.02, sigma_end=0.0, step_size=0.01),
        "traces": 100,
    },
}

_SHORT_RUN = {"steps": 24, "eval_every": 8, "checkpoint_every": 8}
_FINE_TUNING = each(GRADIENTS, learning_rate=2e-5)

_BATCHINGS = {
    name: {"algorithm": "combee", "combee.aggregation": aggregation, "tasks_per_step": size}
    for name, aggregation, size in [
        ("sequential", "combee", 1),  # Below four records, all aggregations but summarize are one plain update.
        *((f"{aggregation}_{size}", aggregation, size) for size in (16, 64) for aggregation in ("naive", "combee")),
    ]
}
_WRITING_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

PRESETS = {
    "quickstart": Preset(
        "SmolLM2-135M-Instruct learns to keep a running total over three turns. Minutes on a CPU.",
        _SHORT_RUN | _FINE_TUNING | {"env.name": "running_total", "steps": 16},
        {"steps": 8, "eval_every": 4},
    ),
    "qa": Preset(
        "SmolLM2-135M-Instruct learns to answer the questions in env.train_file. Runs on a CPU.",
        _SHORT_RUN | _FINE_TUNING | {"env.name": "qa"},
    ),
    "miniwob": Preset(
        "SmolLM2-135M-Instruct learns to click the right button in MiniWoB++. Runs on a CPU, with Chromium.",
        {
            **_SHORT_RUN,
            "steps": 16,
            "env.name": "miniwob",
            "env.args": {"tasks": "click-button", "actions": ["click"], "turns": 1},
            "env.on_error": "exclude",
            "rollout.chunk_size": 64,  # Each episode holds a tab.
            **_FINE_TUNING,
        },
    ),
    "reasoning_gym": Preset(
        "SmolLM2-135M-Instruct on reasoning-gym's syllogisms. Minutes on a CPU.",
        {
            **_SHORT_RUN,
            **_FINE_TUNING,
            "steps": 16,
            "eval_tasks": 128,
            "env.name": "reasoning_gym",
            "env.args": {"name": "syllogism", "reasoning": False},
        },
    ),
    "textarena": Preset(
        "SmolLM2-135M-Instruct plays TextArena's Guess the Number. Runs on a CPU.",
        {
            **_SHORT_RUN,
            **_FINE_TUNING,
            "env.name": "textarena",
            "env.args": {"name": "GuessTheNumber-v0", "max_new_tokens": 32},
        },
    ),
    "scienceworld": Preset(
        "Qwen2.5-7B-Instruct learns ScienceWorld by GRPO. Needs Java, and accelerators.",
        {
            "model.name": "Qwen/Qwen2.5-7B-Instruct",
            "eval_tasks": 200,
            "env.name": "scienceworld",
            "env.max_turns": 30,
            "rollout.max_context": 8192,
        },
        algorithm="grpo",
    ),
    "countdown": Preset(
        "SmolLM2-135M-Instruct on Countdown with small numbers, by GRPO.",
        {
            "steps": 10,
            "eval_every": 5,
            "env.name": "countdown_easy",
            "collapse.every": 5,
            "collapse.samples": 16,
            **_FINE_TUNING,
        },
        algorithm="grpo",
    ),
    **comparisons.PRESETS,
    **small_policies.PRESETS,
    **paper.PRESETS,
    "combee": Preset(
        "SmolLM2-360M-Instruct writes a playbook of hidden rules. As a sweep: beside naive and sequential updates.",
        {
            "model.name": _WRITING_MODEL,
            "env.name": "parcels",
            "steps": 8,
            "tasks_per_step": 8,
            "eval_tasks": 32,
            "eval_every": 4,
            "checkpoint_every": 1,
            "writer.temperature": 0.3,  # A small model miscopies facts at more.
            "budget.evaluations": 1,
            "sweep.methods": tuple(_BATCHINGS),
            "sweep.variants": _BATCHINGS,
            "sweep.trials": 0,
        },
        algorithm="combee",
    ),
    "trace2skill": Preset(
        "ES on the quickstart's task, then a skill distilled from its episodes, and the four cells of weights x skill.",
        _SHORT_RUN | {"env.name": "running_total"},
        algorithm="trace2skill",
    ),
    "eoh_tsp": Preset(
        "SmolLM2-360M-Instruct evolves a heuristic for the travelling salesman. Needs bubblewrap.",
        {
            "model.name": _WRITING_MODEL,
            "env.name": "tsp",
            "steps": 13,
            "eval_every": 4,
            "checkpoint_every": 4,
            "eoh.programs": ("trivial",),
        },
        algorithm="eoh",
    ),
}
