"""What each command does, and which flags it takes. Heavy imports wait until a command runs."""

import importlib
import inspect
import json
from collections.abc import Sequence
from typing import Any

import esopt
from esopt.core.errors import UserError
from esopt.experiments.configs.load import load_config
from esopt.experiments.configs.presets.catalog import PRESETS
from esopt.experiments.configs.schema import fields
from esopt.launch import processes
from esopt.launch.command_flags import Command, Flag
from esopt.models.config import AUTO

_BENCHMARKS = (
    "es",
    "agent",
    "memory",
    "growth",
    "grpo",
    "sft",
    "small",
    "learn",
    "scaling",
    "cope",
    "combee",
    "tools",
    "device",
)


def _train(config: str, workdir: str, overrides: dict[str, Any]) -> str:
    # Check the config before waiting for other processes, unless that runs the user's code, which may start JAX.
    runs_code = config.endswith(".py") or ":" in overrides.get("algorithm", "")
    checked = None if runs_code else load_config(config, overrides)
    processes.join()
    return json.dumps(esopt.train(checked or load_config(config, overrides), workdir))


def _evaluate(overrides: dict[str, Any], config: str | None = None, workdir: str | None = None, **flags: Any) -> str:
    from esopt.experiments.evaluate import evaluation_config

    processes.join()
    return json.dumps(esopt.evaluate(evaluation_config(config, workdir, overrides), workdir, **flags))


def _sweep(config: str, workdir: str, overrides: dict[str, Any], **flags: Any) -> str:
    with processes.leaving_accelerators_free():
        resolved = load_config(config, overrides)
    if resolved.sweep.isolate:
        processes.stay_on_the_cpu()  # The user's environment may make arrays as it is imported here.
    else:
        processes.take_accelerators()  # The cells run in this process.
    return json.dumps(esopt.sweep(resolved, workdir, **flags))


def _report(argument: Sequence[str] = (), workdir: Sequence[str] = (), **flags: Any) -> str:
    if not (workdirs := [*workdir, *argument]) or not all(workdirs):
        raise UserError("`esopt report` needs a value for --workdir, which is the folder of a run or sweep.")
    return str(esopt.report(workdirs, **flags))


def _plan(config: str, overrides: dict[str, Any], **flags: Any) -> str:
    return json.dumps(esopt.plan(load_config(config, overrides), **flags))


def _data(argument: str | None = None, **columns: str) -> str:
    from esopt.experiments.reports.task_listing import listing

    if argument is None:
        raise UserError("Name a file of tasks, as in `esopt data train.csv`.")
    return listing(argument, **columns)


def _configs(argument: str | None = None) -> str:
    if argument is None:
        return "\n".join(f"{name:14} {preset.summary}" for name, preset in PRESETS.items())
    lines = []
    for name, field, value in fields(load_config(argument)):
        shown = value if isinstance(value, str) else json.dumps(value)
        choices = f" One of {', '.join(field.metadata['choices'])}." if field.metadata["choices"] else ""
        lines.append(f"--config.{name}={shown}\n    {field.metadata['help']}{choices}")
    return "\n".join(lines)


def _bench(argument: str | None = None, **flags: Any) -> str:
    if argument not in _BENCHMARKS:
        raise UserError(f"Name a benchmark, as in `esopt bench es`. There are {', '.join(_BENCHMARKS)}.")
    if flags.get("repeats", 1) < 1:
        raise UserError(f"--repeats must be at least 1, not {flags['repeats']}.")
    run = importlib.import_module(f"esopt.experiments.bench.{argument}").run
    if unused := flags.keys() - inspect.signature(run).parameters.keys():
        raise UserError(f"`esopt bench {argument}` has no use for --{min(unused)}. Leave it out.")
    if flags.get("dtype") == AUTO:
        flags["dtype"] = _dtype_of_children()
    return json.dumps(run(**flags))


def _dtype_of_children() -> str:
    from esopt.core import target
    from esopt.experiments.run import devices
    from esopt.models import dtypes

    with target.compiling_for(devices.of_a_child().target):
        return dtypes.resolve(AUTO)


COMMANDS = {
    "train": Command(
        _train, "Train, or resume or extend the run in --workdir. Prints the last metrics.", ("config", "workdir")
    ),
    "sweep": Command(
        _sweep,
        "Compare methods across horizons and seeds. Writes results.csv and report.html.",
        ("config", "workdir"),
        ("part",),
    ),
    "eval": Command(
        _evaluate,
        "Evaluate a config's model or a step of a run. Prints JSON.",
        (),
        ("config", "workdir", "step", "samples", "out", "model", "algorithm"),
    ),
    "export": Command(
        lambda **flags: str(esopt.export(**flags)),
        "Write a run's checkpoint as a Hugging Face folder.",
        ("workdir", "out"),
        ("dtype", "step", "adapter", "model", "algorithm"),
    ),
    "replay": Command(
        lambda **flags: str(esopt.replay(**flags)),
        "Write an ES run as a Hugging Face folder, from the base weights and the seed log alone.",
        ("workdir", "out"),
        ("dtype", "step", "model", "algorithm"),
    ),
    "generate": Command(
        lambda **flags: esopt.generate(**flags),
        "Print a model's greedy reply to one message.",
        ("model", "prompt"),
        ("max_new_tokens", "dtype"),
    ),
    "report": Command(
        _report,
        "Write the report.html of a run or sweep again, also while it goes on; or a page that compares several runs.",
        (),
        ("workdir", "out"),
        "[WORKDIR ...]",
        {
            "workdir": Flag("The folder of a run or sweep. Repeat it, or list the folders, to compare runs.", tuple),
            "out": Flag("The page that compares the runs. By default comparison.html.", str),
        },
    ),
    "plan": Command(
        _plan,
        "Tell what each device will hold and whether it fits, without loading weights. Prints JSON.",
        ("config",),
        ("device", "devices", "memory_gb", "processes"),
    ),
    "data": Command(
        _data,
        "Print a file's tasks as they are read, in JSON lines.",
        (),
        ("question_column", "answer_column", "context_column", "choices_column", "checker"),
        "FILE",
    ),
    "configs": Command(_configs, "List the presets, or one preset's fields with their help.", argument="[PRESET]"),
    "bench": Command(
        _bench,
        "Measure speed or memory beside a peer that does the same work. Prints JSON.",
        (),
        ("model", "dtype", "repeats", "workdir", "tasks", "sides", "minutes"),
        "|".join(_BENCHMARKS),
    ),
}
