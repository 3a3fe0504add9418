"""Sweeps that compare methods on a language model. Each task and budget was fixed by running GRPO on a tuning seed."""

from esopt.experiments.configs.presets.preset import GRADIENTS, Preset, each

_COMMON = {
    "steps": 8,
    "eval_tasks": 64,
    "eval_every": 2,
    "checkpoint_every": 0,
    "budget.evaluations": 4,
    "sweep.keep_weights": False,  # With Adam's moments, a run's take 1.6 GB.
    "ppo.critic_warmup": 0,  # It would take a quarter of PPO's budget.
    **each(GRADIENTS, learning_rate=2e-5, kl_weight=0.0, remat=False),  # As fast as they can be.
}

PRESETS = {
    "horizon_lm": Preset(
        "A sweep: ES, GRPO, PPO and CoPE on SmolLM2-135M-Instruct, as sampled tokens that do not matter are added.",
        {
            **_COMMON,
            "env.name": "stories",
            "sweep.methods": ("es", "grpo", "ppo", "grpo+cope"),
            "sweep.horizons": (0, 7, 31),
        },
    ),
    "cope_lm": Preset(
        "SmolLM2-135M-Instruct learns to follow a route by GRPO. As a sweep: beside CoPE and its two ablations.",
        _COMMON | {"env.name": "route", "sweep.methods": ("grpo", "grpo+cope", "grpo+cope_k0", "grpo+imitation")},
        algorithm="grpo",
    ),
    "collapse_lm": Preset(
        "SmolLM2-135M-Instruct reasons about word problems, by GRPO. As a sweep: collapse, and RAGEN-2's filter.",
        {
            **_COMMON,
            "steps": 16,
            "eval_every": 4,
            "env.name": "word_problems",
            "collapse.every": 2,
            "collapse.tasks": 6,
            "collapse.samples": 12,
            **each(GRADIENTS, entropy_weight=1e-3, clip_high=0.28),  # RAGEN-2's, which has no KL term.
            "sweep.methods": ("grpo", "grpo+snr"),
        },
        algorithm="grpo",
    ),
}
