"""A process that starts a backend takes the accelerator, which its children then lack."""

import os
import subprocess
import sys

from tests.support import runs

# The children are stand-ins. There is no platform of that name, so any backend but the CPU's raises.
PRELUDE = """
import concurrent.futures, itertools, os, sys
from unittest import mock
from esopt.launch import cli

os.environ["JAX_PLATFORMS"] = "unavailable"
from jax._src import xla_bridge
from esopt.core.target import Target
from esopt.experiments.bench import harness
from esopt.experiments.configs.presets.catalog import PRESETS
from esopt.experiments.run import devices
from esopt.experiments.sweep import runner

devices.of_a_child = lambda: devices.Devices(1, Target("gpu", 9))
harness.require = harness.setting = lambda *_: {}
runner._call = concurrent.futures.ProcessPoolExecutor = mock.Mock(side_effect=KeyboardInterrupt)

def check(status, *argv):
    assert cli.run(argv) == status and not xla_bridge.backends_are_initialized(), argv
"""
EVERY_COMMAND = """
launchers = [
    "local --processes=1",
    "slurm --minutes=9",
    "tpu --accelerator=v6e-1 --zone=z --project=p --minutes=9",
    "gke --image=i --accelerator=tpu-v6e-slice --topology=1x1 --minutes=9",
]
for preset, launcher in zip(PRESETS, itertools.cycle(launchers)):
    config, launch = f"--config={preset}", ["launch", *launcher.split(), "--dry_run", "--"]
    is_refused = preset == "eoh_tsp"  # As a sweep.
    check(1 if is_refused else 130, "sweep", config, f"--workdir={preset}", "--config.sweep.isolate=true")
    check(0, *launch, "train", config, "--workdir=gs://bucket/run")
    check(int(is_refused), *launch, "sweep", config, "--workdir=gs://bucket/run")

runner._call = lambda *_: 3  # To the end, with the report.
one_cell = ["--config.sweep.horizons=4", "--config.sweep.methods=grpo+skillgate"]
check(1, "sweep", "--config=skills", "--workdir=reported", *one_cell)
assert os.path.exists("reported/report.html")

for name in ("es", "agent", "memory", "growth", "grpo", "learn"):
    check(130, "bench", name, f"--model={sys.argv[1]}", "--dtype=auto")
check(130, "bench", "small")
with mock.patch("subprocess.run", side_effect=KeyboardInterrupt):
    for preset in ("lock", "skills"):
        check(130, "plan", f"--config={preset}", "--memory_gb=1")
"""
EAGER = """
import jax.numpy as jnp

KEYS = jnp.arange(3)

class Env:
    pass
"""


def python(code, *arguments, cwd):
    environment = os.environ | {"PYTHONPATH": str(runs.ROOT)}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    finished = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-3000:]


def test_no_parent_or_launcher_of_any_preset_starts_a_backend(model_folder, tmp_path):
    python(PRELUDE + EVERY_COMMAND, model_folder, cwd=tmp_path)


def test_arrays_that_a_users_file_makes_at_import_stay_on_the_parents_cpu(tmp_path):
    (tmp_path / "eager.py").write_text(EAGER)
    inner = ["sweep", "--config=quickstart", "--config.env.name=eager.py:Env", "--workdir=w"]
    python(f"{PRELUDE}assert cli.run({inner}) == 130 and os.environ['JAX_PLATFORMS'] == 'unavailable'", cwd=tmp_path)
    launch = ["launch", "slurm", "--minutes=9", "--dry_run", "--", *inner]
    before = PRELUDE.partition("from jax._src")[0]
    python(f"{before}assert cli.run({launch}) == 0 and os.environ['JAX_PLATFORMS'] == 'unavailable'", cwd=tmp_path)


def test_so_do_those_of_a_config_file_unless_the_cells_run_in_the_parent(tmp_path):
    (tmp_path / "eager.py").write_text(f"{EAGER}\nimport esopt\nget_config = lambda: esopt.load_config('lock')")
    before, inner = PRELUDE.partition("from jax._src")[0], ["sweep", "--config=eager.py", "--workdir=w"]
    for isolate, platforms in [("true", "cpu"), ("false", "unavailable")]:
        asks = f"cli.esopt.sweep = lambda *_: sys.exit(sys.modules['jax'].config.jax_platforms != {platforms!r})"
        python(f"{before}{asks}\ncli.run({[*inner, f'--config.sweep.isolate={isolate}']}); sys.exit(1)", cwd=tmp_path)
