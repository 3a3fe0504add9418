"""The experiments of Agentic ESOpt, with its settings."""

from typing import Any

from esopt.experiments.configs.presets.preset import GRADIENTS, PLAIN_ES, Preset, each


def _es(steps: int, population: int, sigmas: tuple[float, float], step_size: float) -> dict[str, Any]:
    """Each member plays as many tasks as there are members."""
    settings = each(("es",), population=population, sigma_start=sigmas[0], sigma_end=sigmas[1], step_size=step_size)
    return {"steps": steps, "tasks_per_step": population, **settings}


_COMMON = {
    "model.name": "Qwen/Qwen3.5-4B",
    "model.dtype": "bfloat16",
    "model.chat_args": {"enable_thinking": False},
    **each(("sampling", "eval_sampling"), temperature=0.7, top_p=0.8, top_k=20, presence_penalty=1.5),
    **PLAIN_ES,
    **each(("es",), rank=0, antithetic=False, scale="absolute"),
    **each(GRADIENTS, minibatches=4, micro_batch_tokens=8192),
}

_SUDOKU = _COMMON | _es(100, 32, (1e-3, 2.5e-4), 5e-4) | {"env.name": "sudoku", "eval_tasks": 32}

_HORIZON = _SUDOKU | {
    "sweep.methods": ("es", "es_constant", "grpo", "ppo"),
    "sweep.horizons": (5, 10, 15),
    "sweep.trials": 0,
    "sweep.cells": {
        "es-15": {"es.sigma_start": 7e-4, "es.sigma_end": 5e-4},
        "es_constant-15": {"es.sigma_start": 5e-4},
    },
}

_WITH_TOOLS = _COMMON | {
    **each(("sampling", "eval_sampling"), temperature=1.0, top_p=1.0, top_k=40, presence_penalty=2.0),
    **each(GRADIENTS, minibatches=1),
    "rollout.max_context": 32768,
    "sandbox.seconds": 20.0,
    "env.on_error": "exclude",
}

_WEBARENA = _COMMON | {
    "model.name": "Qwen/Qwen3.5-27B",
    "es.schedule": "constant",
    "env.name": "webarena",
    "env.timeout": 600.0,  # Signing in and judging are slow.
    "env.on_error": "exclude",
    "web.browsers": 8,
    "rollout.max_context": 16384,
}

PRESETS = {
    "sudoku_paper": Preset("Agentic ESOpt's text Sudoku on Qwen3.5-4B. Needs a GPU of 40 GB.", _SUDOKU),
    "horizon_paper": Preset(
        "A sweep: that paper's ES, GRPO and PPO on it at 5, 10 and 15 blanks. Needs 4 GPUs of 80 GB.", _HORIZON
    ),
    "math": Preset(
        "That paper's math with a shell, on env.train_file and Qwen3.5-4B. Needs a GPU of 80 GB, and bubblewrap.",
        _WITH_TOOLS | _es(25, 16, (1e-3, 5e-4), 5e-4) | {"env.name": "math"},
        {"steps": 300, "tasks_per_step": 20},
    ),
    "docvqa": Preset(
        "Its DocVQA, on env.train_file and Qwen3.5-4B. Needs a GPU of 80 GB, bubblewrap and Tesseract.",
        _WITH_TOOLS | _es(40, 16, (1e-3, 5e-4), 5e-4) | {"env.name": "docvqa"},
        {"steps": 180, "tasks_per_step": 4},
    ),
    "webarena": Preset(
        "Its WebArena-Lite on Qwen3.5-27B. Needs 4 GPUs of 80 GB with mesh.model=4, Chromium and your own sites.",
        _WEBARENA | _es(70, 8, (1.5e-3, 1.5e-3), 2.5e-4),
    ),
}
