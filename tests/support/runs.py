"""Small runs on the tiny model, in this process or as the real command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import esopt
from esopt.experiments.run import jsonl
from esopt.rl import seeds
from tests.support import tiny

ROOT = Path(__file__).parents[2]
ENVS = ROOT / "tests" / "support" / "envs.py"
CASES = ROOT / "tests" / "cases"
DEVICE_ENVS = ROOT / "tests" / "support" / "device_envs.py"

# A small policy on a device environment, with 128 episodes a step under every algorithm.
SMALL = {
    "env.name": f"{DEVICE_ENVS}:Echo",
    "env.horizon": 3,
    "tasks_per_step": 8,
    "eval_tasks": 48,
    "eval_every": 0,
    "budget.amount": None,
    "budget.evaluations": 0,
    "budget.target_reward": None,
    "small.clean_steps": 100,
    "small.flawed_steps": 100,
    "sweep.candidates": {},
    "sweep.tuning_seeds": [1000],
    "es.scale": "relative",
    "es.population": 16,
    "es.sigma_start": 0.3,
    "es.step_size": 0.2,
    **{
        f"{group}.{name}": value
        for group in ("grpo", "ppo")
        for name, value in [("group_size", 16), ("learning_rate", 0.01)]
    },
}


def small(**changes):
    return esopt.load_config("lock", SMALL | {name.replace("__", "."): value for name, value in changes.items()})


def settings(model_folder, **changes):
    """In `changes`, a double underscore stands for a dot."""
    return {
        "model.name": str(model_folder),
        "env.name": f"{ENVS}:Tripwire",
        "steps": 4,
        "tasks_per_step": 2,
        "eval_tasks": 4,
        "eval_every": 2,
        "checkpoint_every": 2,
        "sampling.temperature": 1.0,
        "es.population": 4,
        "es.sigma_start": 0.5,
        "es.sigma_end": 0.2,
        "rollout.max_context": 128,
    } | {name.replace("__", "."): value for name, value in changes.items()}


def config(model_folder, **changes):
    return esopt.load_config("quickstart", settings(model_folder, **changes))


def flags(model_folder, **changes):
    return as_flags("quickstart", settings(model_folder, **changes))


def as_flags(preset, overrides):
    spelt = {name: value if isinstance(value, str) else json.dumps(value) for name, value in overrides.items()}
    return [f"--config={preset}", *(f"--config.{name}={value}" for name, value in spelt.items())]


def start(*arguments, module="esopt", **environment):
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def command(*arguments, **environment):
    with start(*arguments, **environment) as process:
        out, err = process.communicate(timeout=300)
    return subprocess.CompletedProcess(arguments, process.returncode, out, err)


def metrics(workdir):
    rows = jsonl.read(workdir / "metrics.jsonl")
    return [{name: value for name, value in row.items() if not name.startswith("time/")} for row in rows]


def exported(workdir, write=esopt.export, **options):
    outs = (workdir.with_name(f"{workdir.name}-out{number}") for number in range(99))
    return tiny.read_tensors(write(workdir, next(out for out in outs if not out.exists()), **options))


def assert_same_run(workdir, reference):
    assert metrics(workdir) == metrics(reference)
    for name in ("history.jsonl", "episodes.jsonl"):
        assert jsonl.read(workdir / name) == jsonl.read(reference / name)
    tiny.assert_identical(exported(workdir), exported(reference))


def assert_close_weights(workdir, reference):
    ours, theirs = exported(workdir), exported(reference)
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=2e-5, err_msg=name)


def task_of(step, tasks=4):
    """For $TRIP_SEED, the new tasks of a step. ES's two pairs have two each, and GRPO has two in all."""
    return " ".join(map(str, seeds.training_tasks(0, step - 1, tasks)))


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def largest_file(checkpoint):
    return max((checkpoint / "params").rglob("d/*"), key=lambda path: path.stat().st_size)


def zero_4_kb(checkpoint):
    with (path := largest_file(checkpoint)).open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))
