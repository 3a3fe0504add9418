"""From `env.*` settings to a function that makes the environment."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

from esopt.models.errors import UserError, did_you_mean
from esopt.rl import user_code
from esopt.rl.config import EnvConfig
from esopt.rl.envs.protocol import TextEnv

Split = Literal["train", "eval"]

BUILT_IN = {
    "running_total": "esopt.rl.envs.running_total:RunningTotal",
    "sudoku": "esopt.rl.envs.sudoku:Sudoku",
}


def factory(config: EnvConfig, split: Split) -> Callable[[], TextEnv]:
    """A user's factory gets only the arguments that the config gives; a built-in one also gets `split`."""
    built_in = BUILT_IN.get(config.name.lower())
    if not built_in and ":" not in config.name:
        raise UserError(
            f"Unknown environment {config.name!r}.{did_you_mean(config.name, BUILT_IN)} Set env.name to "
            f"{', '.join(BUILT_IN)}, or to your own as path/to/file.py:Factory or module:Factory."
        )
    make = user_code.load(built_in or config.name)
    named: dict[str, Any] = {
        "split": split if built_in else None,
        "horizon": config.horizon,
        "task_file": config.train_file if split == "train" else config.eval_file,
    }
    arguments = {name: value for name, value in named.items() if value is not None} | config.args
    if split == "eval":
        arguments |= config.eval_args
    try:
        inspect.signature(make).bind(**arguments)
    except TypeError as error:
        raise UserError(
            f"The environment {config.name} cannot be made from the config: {error}. Its arguments come from "
            "env.args, env.horizon (as horizon) and env.train_file or env.eval_file (as task_file)."
        ) from error
    except ValueError:
        pass  # A compiled class has no signature to check.
    return functools.partial(make, **arguments)
