"""Makes the stored runs of a new format: python -m tests.stored.making FOLDER [RUN ...]

FOLDER must hold `base` and `env.py`. Without names it makes all runs, and records the calls and flags too.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import esopt
from esopt.ask_tell import State
from esopt.core import checksums
from esopt.experiments.build import engines, factory
from esopt.experiments.run import jsonl, preemption
from esopt.launch.commands import COMMANDS
from esopt.launch.targets.command import TARGETS
from esopt.launch.targets.target import REQUIRED
from tests.support import tiny

_SHORT = {"steps": 4, "tasks_per_step": 2, "eval_tasks": 2, "eval_every": 2, "checkpoint_every": 2}
_SHORT |= {"transcripts": 1, "traces": 1}
_TEXT = _SHORT | {"model.name": "base", "env.name": "env.py:Bytes", "sampling.temperature": 1.0}
_TEXT |= {"rollout.max_context": 64, "rollout.chunk_size": 8}
_ES = {"es.population": 4, "es.sigma_start": 0.5}
_WRITER = {"writer.rewrites": 0, "writer.max_tokens": 4, "writer.max_context": 2048}
_QUICKSTARTS = {
    "es": _TEXT | _ES | {"es.optimizer": "sgd", "es.optimizer_args": {"momentum": 0.9}},
    "adapted": _TEXT | {"es.population": 8},
    "dense": _TEXT | _ES | {"es.rank": 0, "model.dtype": "bfloat16", "es.calibrate": True},
    "grpo": _TEXT | {"algorithm": "grpo", "grpo.group_size": 2, "grpo.kl_weight": 0.01},
    "ppo": _TEXT | {"algorithm": "ppo", "ppo.group_size": 2, "ppo.critic_warmup": 0},
    "combee": _TEXT | _WRITER | {"algorithm": "combee", "combee.learner": "gepa", "combee.validation_tasks": 2},
    "trace2skill": _TEXT | _ES | _WRITER | {"algorithm": "trace2skill", "trace2skill.traces": 2},
}
_SMALL = _SHORT | _ES | {"small.start": "random", "env.horizon": 1, "small.width": 6, "tasks_per_step": 32}
_EOH = {"steps": 4, "eval_tasks": 2, "checkpoint_every": 2, "traces": 1, "model.name": "base", "env.horizon": 5}
_EOH |= {"eoh.population": 2, "eoh.mutants": 2, "eoh.es": False, "writer.max_tokens": 4, "writer.max_context": 2048}
_SWEEP = {"steps": 1, "sweep.methods": ["es"], "sweep.seeds": [0], "sweep.trials": 0, "sweep.variance_batches": 0}
RUNS = {name: ("quickstart", overrides) for name, overrides in _QUICKSTARTS.items()}
RUNS |= {"small": ("sudoku_small", _SMALL), "eoh": ("eoh_tsp", _EOH)}
RUNS |= {"sweep": ("quickstart", _TEXT | _ES | _SWEEP | {"sweep.isolate": False})}


def surface():
    """What a user's program may rely on."""
    calls = {name: getattr(esopt, name) for name in esopt.__all__ if name not in ("Config", "UserError")}
    calls = {name: call for name, call in calls.items() if callable(call)}
    calls |= {f"ES.{name}": getattr(esopt.ES, name) for name in ("init", "ask", "tell")} | {"State": State}
    return {"calls": {name: _parameters(call) for name, call in calls.items()}, "flags": _flags()}


def _flags():
    """By command, whether each flag is required."""
    flags = {
        name: {flag: flag in own.required for flag in (*own.required, *own.optional)} for name, own in COMMANDS.items()
    }
    for name, target in TARGETS.items():
        flags[f"launch {name}"] = {field.name: field.default is REQUIRED for field in dataclasses.fields(target)}
    return flags


def _parameters(call):
    return [
        f"{own.kind.name.lower()} {own.replace(annotation=own.empty)}"
        for own in inspect.signature(call).parameters.values()
    ]


def digest(tensors):
    return hashlib.sha256(b"".join(name.encode() + tensors[name].tobytes() for name in sorted(tensors))).hexdigest()


def train_half(config, workdir, player=engines.rollout_fn_at):
    def stop_at_2(config, engine, step):
        if step == 2:
            raise preemption.Stopped
        return player(config, engine, step)

    with mock.patch.object(engines, "rollout_fn_at", stop_at_2), contextlib.suppress(preemption.Stopped):
        esopt.train(config, workdir)


def _write(name, content):
    """An entry a line, so that a change shows in a diff."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    Path(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(folder, *names):
    os.chdir(folder)
    made = {}
    for name in names or RUNS:
        preset, overrides = RUNS[name]
        config, made[name] = esopt.load_config(preset, overrides), {"preset": preset, "overrides": overrides}
        (esopt.sweep if name == "sweep" else train_half)(config, name)
        if name != "sweep" and factory.make(config).trains_weights:
            with tempfile.TemporaryDirectory() as out:
                made[name]["weights"] = digest(tiny.read_tensors(esopt.export(name, out)))
    for spare in ("tensorboard", "seed-0/checkpoints", "seed-0/model_files"):
        for path in list(Path().rglob(spare)):
            shutil.rmtree(path)
    for path in [*Path().rglob("report.html"), *Path().rglob(".lock")]:
        path.unlink()
    for path in [*Path().rglob("history.jsonl"), *Path().rglob("commit_success.txt")]:
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", "").replace(str(Path.home()), "~"))
    for path in Path().rglob("history.jsonl"):
        jsonl.rewrite(path, map(checksums.sealed, jsonl.read(path)))  # The header's paths have changed.
    _write("runs.json", made)
    if not names:
        Path("surface.json").write_text(json.dumps(surface(), indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
