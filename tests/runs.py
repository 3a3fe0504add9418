"""Small runs on the tiny model, in this process or as the real command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import esopt
from esopt.experiments import jsonl
from tests import tiny

ROOT = Path(__file__).parent.parent
ENVS = ROOT / "tests" / "envs.py"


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
    spelt = {name: v if isinstance(v, str) else json.dumps(v) for name, v in settings(model_folder, **changes).items()}
    return ["--config=quickstart", *(f"--config.{name}={value}" for name, value in spelt.items())]


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", "esopt", *map(str, arguments)],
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
        assert (workdir / name).read_text() == (reference / name).read_text()
    tiny.assert_identical(exported(workdir), exported(reference))


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
