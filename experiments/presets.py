"""Named configs, and configs in a user's own file."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from esopt.experiments.config import Config
from esopt.experiments.overrides import override
from esopt.models.errors import UserError, did_you_mean
from esopt.rl import user_code


class Preset(NamedTuple):
    summary: str
    settings: Mapping[str, Any]


_PAPER_SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}

PRESETS = {
    "quickstart": Preset(
        "SmolLM2-135M-Instruct learns to keep a running total over three turns. Minutes on a CPU.",
        {"steps": 24, "eval_every": 8, "checkpoint_every": 8, "env.name": "running_total"},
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
            **{
                f"{group}.{name}": value
                for group in ("sampling", "eval_sampling")
                for name, value in _PAPER_SAMPLING.items()
            },
            "es.population": 32,
            "es.rank": 0,
            "es.antithetic": False,
            "es.scale": "absolute",
            "es.sigma_start": 1e-3,
            "es.sigma_end": 2.5e-4,
            "es.step_size": 5e-4,
        },
    ),
}


def load_config(source: str | os.PathLike[str] | Config, overrides: Mapping[str, Any] | None = None) -> Config:
    """A preset, a `.py` file that defines `get_config()`, or a Config, changed by dotted names.

    For example `load_config("quickstart", {"es.population": 32})`.
    """
    return override(source if isinstance(source, Config) else _find(os.fspath(source)), overrides or {})


def _find(source: str) -> Config:
    if source.lower() in PRESETS:
        return override(Config(), PRESETS[source.lower()].settings)
    if not source.endswith(".py"):
        raise UserError(
            f"Unknown preset {source!r}.{did_you_mean(source, PRESETS)} "
            f"Set --config to one of {', '.join(PRESETS)}, or to a .py file that defines get_config()."
        )
    get_config = user_code.load(f"{source}:get_config")
    with user_code.running(source):
        config = get_config()
    if not isinstance(config, Config):
        raise UserError(f"get_config() in {source} returned a {type(config).__name__}. Return esopt.load_config(...).")
    return config
