"""Presets that train a small policy in a device environment."""

from esopt.experiments.configs.presets.preset import GRADIENTS, PLAIN_ES, Preset, Settings, each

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
    "transcripts": 0,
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
    "sweep.tuning_seeds": (1000, 1001, 1002),
    "sweep.isolate": False,  # Starting a process takes longer than most cells.
    "sweep.tuning_share": 0.625,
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

_SKILLS_LONG = {
    **_SKILLS,
    "tasks_per_step": 8,
    "eval_tasks": 1024,
    "transcripts": 2,
    "env.horizon": 1000,
    "small.imitation_horizons": (1, 1, 1, 1, 1, 1, 1, 64),
    "env.args": {"checked": 2, "luck": 0.6},
    "env.eval_args": {"horizon": 2, "luck": 0.0},  # The rest of an episode would only add noise to the score.
    **each(GRADIENTS, learning_rate=1e-3, micro_batch_tokens=1024),
    "sweep.methods": ("grpo", "grpo+skillgate"),
    "sweep.horizons": (60, 250, 1000),
    "sweep.candidates": {},
    "sweep.tuning_tasks": 512,
}

PRESETS = {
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
    "skills": Preset(
        "A small policy learns which skill to read, by GRPO. As a sweep: beside SkillGate and ES.",
        _SKILLS,
        algorithm="grpo",
    ),
    "skills_long": Preset(
        "A sweep: GRPO and SkillGate when a skill's name is a tiny part of a long episode that luck often decides.",
        _SKILLS_LONG,
        algorithm="grpo",
    ),
}
