"""From `env.*` settings to a function that makes the environment."""

import functools
import inspect
from typing import Any, Literal

from esopt.core import user_code
from esopt.core.errors import UserError, did_you_mean
from esopt.rl.config import TOOL_OF, WITH_QUESTIONS, EnvConfig

Split = Literal["train", "eval"]

BUILT_IN = {
    "running_total": "esopt.rl.envs.text.running_total:RunningTotal",
    "sudoku": "esopt.rl.envs.text.sudoku:Sudoku",
    "sudoku_small": "esopt.rl.envs.device.sudoku_small:SmallSudoku",
    "lock": "esopt.rl.envs.device.lock:Lock",
    "sokoban": "esopt.rl.envs.text.sokoban:Sokoban",
    "sokoban_small": "esopt.rl.envs.device.grids_small:SmallSokoban",
    "frozen_lake": "esopt.rl.envs.text.frozen_lake:FrozenLake",
    "frozen_lake_small": "esopt.rl.envs.device.grids_small:SmallFrozenLake",
    "countdown": "esopt.rl.envs.text.countdown:Countdown",
    "countdown_easy": "esopt.rl.envs.text.countdown:EasyCountdown",
    "skills": "esopt.rl.envs.device.skills:Skills",
    "parcels": "esopt.rl.envs.text.parcels:Parcels",
    "route": "esopt.rl.envs.text.route:Route",
    "stories": "esopt.rl.envs.text.stories:Stories",
    "word_problems": "esopt.rl.envs.text.word_problems:WordProblems",
    "qa": "esopt.rl.envs.text.qa:QA",
    "math": "esopt.rl.envs.tools.tool_loop:Math",
    "docvqa": "esopt.rl.envs.tools.tool_loop:DocVQA",
    "miniwob": "esopt.rl.envs.web.envs:MiniWoB",
    "webarena": "esopt.rl.envs.web.envs:WebArena",
    "gym": "esopt.rl.envs.adapters.gym_text:GymText",
    "reasoning_gym": "esopt.rl.envs.adapters.reasoning:ReasoningGym",
    "textarena": "esopt.rl.envs.adapters.arena:TextArena",
    "scienceworld": "esopt.rl.envs.adapters.science:ScienceWorld",
    "tsp": "esopt.rl.envs.heuristics.constructive:TSP",
    "knapsack": "esopt.rl.envs.heuristics.constructive:Knapsack",
    "admissible_set": "esopt.rl.envs.heuristics.admissible:AdmissibleSet",
    "tsp_aco": "esopt.rl.envs.heuristics.colonies:AntTSP",
    "cvrp_aco": "esopt.rl.envs.heuristics.colonies:AntCVRP",
    "bin_packing_aco": "esopt.rl.envs.heuristics.colonies:AntBinPacking",
}


def address(config: EnvConfig) -> str:
    return BUILT_IN.get(config.name.lower(), config.name)


def load(config: EnvConfig) -> Any:
    if config.name.lower() not in BUILT_IN and ":" not in config.name:
        raise UserError(
            f"Unknown environment {config.name!r}.{did_you_mean(config.name, BUILT_IN)} Set env.name to your own, as "
            f"path/to/file.py:Factory or module:Factory, or to one of {', '.join(BUILT_IN)}."
        )
    return user_code.load(address(config))


def factory(config: EnvConfig, split: Split) -> functools.partial:
    """A user's factory gets only the arguments that the config gives; a built-in one may also get `split` and `config`.

    If the environment uses a tool, the caller must still pass it, as the argument that `TOOL_OF` names.
    """
    make, built_in, tool = load(config), config.name.lower() in BUILT_IN, TOOL_OF.get(config.name.lower())
    wanted = inspect.signature(make).parameters.copy() if built_in else {}
    task_file = config.train_file if split == "train" else config.eval_file
    named: dict[str, Any] = {
        "split": split if "split" in wanted else None,
        "config": config if "config" in wanted else None,
        "horizon": config.horizon,
        "task_file": None if config.name.lower() in WITH_QUESTIONS else task_file,
    }
    arguments = {name: value for name, value in named.items() if value is not None}
    if twice := arguments.keys() & config.args.keys() - {"split"}:
        raise UserError(
            f"{min(twice)} is given twice: in env.args, and by its own field or a sweep. Take it out of env.args."
        )
    arguments |= config.args
    if split == "eval":
        arguments |= config.eval_args
    try:
        (signature := inspect.signature(make)).bind(**arguments | ({tool: None} if tool else {}))
    except TypeError as error:
        raise UserError(
            f"The environment {config.name} cannot be made from the config: {error}. Its arguments come from "
            "env.args, env.horizon (as horizon) and env.train_file or env.eval_file (as task_file)."
        ) from error
    except ValueError:
        pass  # A compiled class has no signature to check.
    else:
        for name, parameter in signature.parameters.items():
            if parameter.annotation in (bool, "bool") and isinstance(arguments.get(name), str):  # Any text is true.
                raise UserError(f"{name} in env.args must be true or false, not {arguments[name]!r}.")
    return functools.partial(make, **arguments)


def problems() -> str:
    return ", ".join(name for name, source in BUILT_IN.items() if ".heuristics." in source)


def is_problem(config: EnvConfig) -> bool:
    """Whether it is a problem of heuristic design."""
    return not config.mix and bool(getattr(load(config), "is_problem", False))


def is_on_device(config: EnvConfig) -> bool:
    """Asks the factory, since a text environment may be made only on its own thread."""
    return not config.mix and bool(getattr(load(config), "on_device", False))
