"""Named configs, and the defaults that each algorithm brings."""

from collections.abc import Mapping

from esopt.experiments.configs.presets import paper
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

_SMALL = {
    "model.name": "small",
    "model.dtype": "float32",  # As they were tuned. At this size bfloat16 saves nothing.
    "checkpoint_every": 0,
    **PLAIN_ES,
    "es.population": 16,
    "small.layers": 1,
    "small.rope_theta": 1e30,
    **each(GRADIENTS, kl_weight=0.0, remat=False, micro_batch_tokens=4096),
}

_SUDOKU_SMALL = {
    **_SMALL,
    "steps": 30,
    "tasks_per_step": 32,
    "eval_tasks": 1024,
    "eval_every": 10,
    "env.name": "sudoku_small",
    "small.start": "flawed",
    "small.imitation_horizons": (5, 10, 15),
    "es.population": 32,
    "es.sigma_start": 0.08,
    "es.sigma_end": 0.02,
    "es.step_size": 0.04,
    **each(GRADIENTS, learning_rate=3e-4, schedule="cosine"),
}

_SUDOKU_GRADIENTS = {"steps": 120, "eval_every": 40}  # As many episodes as ES plays.


def _es_candidates(*sigmas_and_steps: tuple[float, float]) -> list[Settings]:
    return [each(("es",), sigma_start=sigma, sigma_end=sigma / 4, step_size=step) for sigma, step in sigmas_and_steps]


_HORIZON = {
    **_SUDOKU_SMALL,
    "budget.evaluations": 10,
    "collapse.every": 0,
    "sweep.methods": ("es", "es_constant", "grpo", "ppo", "grpo+cope", "grpo+snr", "ppo+snr"),
    "sweep.horizons": (5, 10, 15),
    "sweep.seeds": (0, 1, 2, 3, 4),
    "sweep.trials": 4,
    "sweep.candidates": dict.fromkeys(
        ("es", "es_constant"), _es_candidates((0.08, 0.04), (0.08, 0.015), (0.16, 0.03), (0.04, 0.008))
    ),
    "sweep.variance_batches": 40,
}

_NOISE_VARIANTS = {
    "one_sided": {"es.antithetic": False},
    "rank_4": {"es.rank": 4},
    "rank_16": {"es.rank": 16},
    "dense": {"es.rank": 0},
}

_ES_NOISE = {
    **_SUDOKU_SMALL,
    "budget.evaluations": 30,
    "budget.target_reward": 0.85,
    "sweep.methods": ("es", *_NOISE_VARIANTS),
    "sweep.variants": _NOISE_VARIANTS,
    "sweep.seeds": tuple(range(10)),
    "sweep.trials": 4,
    "sweep.tuning_seeds": (1000, 1001, 1002),
    "sweep.candidates": {
        method: _es_candidates((0.08, 0.04), (0.08, 0.08), (0.16, 0.08), (0.16, 0.16))
        for method in ("es", *_NOISE_VARIANTS)
    },
    "sweep.variance_batches": 100,
}

_LOCK = {
    **_SMALL,
    "steps": 256,
    "tasks_per_step": 1,
    "eval_tasks": 16,
    "eval_every": 2,
    "budget.evaluations": 128,
    "budget.target_reward": 0.9,
    "env.name": "lock",
    "small.width": 16,
    "small.heads": 1,
    "es.scale": "absolute",  # The sizes of random weights say nothing about how far they have to move.
    "es.schedule": "constant",
    "es.sigma_start": 0.1,
    "es.step_size": 0.1,
    **each(GRADIENTS, learning_rate=1e-2, group_size=16),
    **each(("ppo",), head_learning_rate=0.02, value_weight=0.1, critic_warmup=0),
    "sweep.horizons": (0, 16, 64, 256),
    "sweep.seeds": tuple(range(8)),
    "sweep.trials": 4,
    "sweep.tuning_seeds": (1000, 1001, 1002),
    "sweep.candidates": {"es": _es_candidates((0.1, 0.1), (0.1, 0.2), (0.2, 0.1), (0.05, 0.05))},
    "sweep.variance_batches": 200,
}

_LOCK_MLP = {
    **_SMALL,
    "steps": 64,
    "tasks_per_step": 1,
    "eval_tasks": 1024,
    "eval_every": 1,
    "budget.evaluations": 1024,  # So that a sweep, too, evaluates after every step.
    "budget.target_reward": 0.9,
    "env.name": "lock",
    "env.args": {"skills": 1, "distinct": True},
    "env.eval_args": {"horizon": 0},  # Filler cannot change the expected reward of a policy without memory.
    **each(("sampling", "eval_sampling"), temperature=1.0),
    "small.width": 16,
    "small.heads": 0,
    "rollout.chunk_size": 1024,
    **each(("es",), population=64, shared_tasks=False, retries=False, scale="absolute", schedule="constant"),
    **each(("es",), sigma_start=0.1, step_size=1.0),
    **each(GRADIENTS, learning_rate=0.03, group_size=64, micro_batch_tokens=32768),
    **each(("ppo",), head_learning_rate=0.02, value_weight=0.1, critic_warmup=0),
    "sweep.horizons": (0, 256, 1024, 4096),
    "sweep.seeds": tuple(range(9)),  # The fewest whose interval leaves out a seed that sticks at a wrong key.
    "sweep.tuning_seeds": (1000, 1001),
    "sweep.tuning_tasks": 64,  # Validation tasks are training's, with all their filler.
}

_GRID = {
    **_SMALL,
    "steps": 100,
    "tasks_per_step": 32,
    "eval_tasks": 1024,
    "eval_every": 20,
    "collapse.every": 10,
    "collapse.tasks": 32,
    "collapse.samples": 256,
    "es.population": 8,
    "es.scale": "absolute",
    "es.sigma_start": 0.1,
    "es.sigma_end": 0.025,
    "es.step_size": 0.05,
    **each(GRADIENTS, learning_rate=1e-2, schedule="cosine", entropy_weight=1e-3, clip_high=0.28),
    "sweep.methods": ("grpo", "grpo+snr", "ppo", "ppo+snr"),
    "sweep.seeds": (0, 1, 2, 3, 4),
}

_SOKOBAN = _GRID | {
    "env.name": "sokoban_small",
    "ppo.head_learning_rate": 0.5,  # Returns run up to 11.
    "ppo.value_clip": 5.0,
    "ppo.value_weight": 0.05,
    "sweep.methods": ("grpo", "grpo+cope_k0", "grpo+cope", "grpo+snr", "ppo", "ppo+snr"),
}

_SKILLS = {
    **_SMALL,
    "steps": 60,
    "tasks_per_step": 16,
    "eval_tasks": 512,
    "eval_every": 10,
    "env.name": "skills",
    "small.start": "flawed",
    "small.width": 64,
    "small.heads": 2,
    "small.flawed_steps": 6000,
    "small.imitation_horizons": (1, 1, 1, 1, 1, 1, 1, 16),  # In long episodes, the choice is too little of the loss.
    # Slips in execution show only in sampled episodes.
    **each(("sampling", "eval_sampling"), temperature=1.0),
    "es.population": 32,
    "es.sigma_start": 0.1,
    "es.sigma_end": 0.025,
    "es.step_size": 0.2,
    **each(GRADIENTS, learning_rate=3e-3, schedule="cosine", reduction="token_mean", clip_high=0.28),
    "sweep.methods": ("grpo", "grpo+skillgate", "es"),
    "sweep.horizons": (4, 16, 48),
    "sweep.candidates": {"es": _es_candidates((0.1, 0.2), (0.2, 0.1), (0.1, 0.05))},
    "sweep.seeds": (0, 1, 2, 3, 4),
}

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
    "sudoku_small": Preset(
        "A small policy drops a bad habit in Sudoku with 10 blanks. Minutes on a CPU.", _SUDOKU_SMALL, _SUDOKU_GRADIENTS
    ),
    "horizon": Preset(
        "A sweep: ES, GRPO and PPO, with add-ons too, on sudoku_small at 5, 10 and 15 blanks.",
        _HORIZON,
        _SUDOKU_GRADIENTS,
    ),
    "horizon_smoke": Preset(
        "ES, GRPO and PPO at a size that only shows that it runs. Minutes on a CPU.",
        _HORIZON
        | {
            "steps": 6,
            "eval_tasks": 256,
            "budget.evaluations": 3,
            "small.flawed_steps": 1500,
            "small.imitation_horizons": (10,),
            "sweep.methods": ("es", "es_constant", "grpo", "ppo"),
            "sweep.horizons": (5, 10),
            "sweep.seeds": (0, 1, 2),
            "sweep.trials": 2,
            "sweep.tuning_share": 0.5,
            "sweep.variance_batches": 4,
        },
        {"steps": 24},
    ),
    "es_noise": Preset("A sweep: what one-sided noise and higher ranks cost to reach 85% on sudoku_small.", _ES_NOISE),
    "lock": Preset("A small policy trains until a lock pays 0.9. As a sweep: what filler turns cost.", _LOCK),
    "lock_mlp": Preset("A sweep: how much filler it takes for ES to overtake GRPO and PPO, with no memory.", _LOCK_MLP),
    "sokoban": Preset(
        "A small policy learns Sokoban by GRPO. As a sweep: CoPE and the SNR filter.", _SOKOBAN, algorithm="grpo"
    ),
    "frozen_lake": Preset(
        "A small policy learns FrozenLake by GRPO. As a sweep: the SNR filter.",
        _GRID | {"env.name": "frozen_lake_small", "steps": 40},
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
    "skills": Preset(
        "A small policy learns which skill to read, by GRPO. As a sweep: beside SkillGate and ES.",
        _SKILLS,
        algorithm="grpo",
    ),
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
