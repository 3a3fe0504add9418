import json
import sys

import pytest

import esopt
from esopt.core.errors import PeerLost
from esopt.distributed import multihost
from esopt.experiments.configs import mesh_shape
from esopt.experiments.run import storage
from esopt.launch import cli
from tests.support import runs


@pytest.mark.parametrize(
    ("changes", "devices", "shape"),
    [({}, 1, (1, 1)), ({}, 8, (8, 1)), ({"mesh.model": 4}, 8, (2, 4)), ({"algorithm": "grpo"}, 3, (3, 1))],
)
def test_the_population_axis_takes_the_devices_that_are_left(changes, devices, shape):
    assert mesh_shape.shape(esopt.load_config("quickstart", changes), devices) == shape


@pytest.mark.parametrize(
    ("changes", "devices", "message"),
    [
        ({"mesh.model": 3}, 4, "do not fit 4 devices.* to 4 x 1, 2 x 2 or 1 x 4"),
        ({"mesh.population": 2}, 4, "do not fit 4 devices"),
        ({}, 6, "es.population to 12 or 18, or .* to 2 x 3 or 1 x 6"),
        ({}, 3, "es.population to 12 or 18, or .* to 1 x 3"),
        ({"es.antithetic": False}, 3, "es.population to 15 or 18"),
        ({}, 32, "es.population to 32, or .* to 16 x 2, "),
    ],
)
def test_a_refusal_names_the_numbers_that_work(changes, devices, message):
    with pytest.raises(esopt.UserError, match=message):
        mesh_shape.shape(esopt.load_config("quickstart", {"es.population": 16} | changes), devices)


@pytest.mark.parametrize("call", [esopt.train, esopt.sweep, lambda config, _: esopt.evaluate(config)])
def test_a_mesh_is_refused_before_anything_is_loaded_or_created(tmp_path, call):
    with pytest.raises(esopt.UserError, match="do not fit 1 device:"):
        call(runs.config(tmp_path / "no model", mesh__model=2, steps=40), tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "variables",
    [{"ESOPT_PROCESSES": "2"}, {"ESOPT_COORDINATOR": "127.0.0.1:1", "ESOPT_PROCESSES": "2", "ESOPT_PROCESS_ID": "2"}],
)
def test_half_a_cluster_is_refused(monkeypatch, capsys, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cli.run(["eval", "--config=quickstart"]) == 1
    assert "Cannot join other processes with ESOPT_COORDINATOR=" in capsys.readouterr().err


def test_a_schedulers_variables_alone_join_nothing(model_folder, monkeypatch):
    monkeypatch.setattr("jax.distributed.initialize", lambda *_, **__: pytest.fail("It looked for a cluster."))
    for name in ("SLURM_JOB_ID", "SLURM_NTASKS", "SLURM_STEP_NODELIST", "OMPI_COMM_WORLD_SIZE", "TPU_WORKER_ID"):
        monkeypatch.setenv(name, "2")
    assert cli.run(["eval", *runs.flags(model_folder)]) == 0


def test_a_peer_that_dies_in_a_save_is_not_a_bad_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(multihost, "count", lambda: 2)
    monkeypatch.setattr(multihost, "gather", lambda value: [value] * 2)
    monkeypatch.setattr(multihost._channel, "broken", False)
    with pytest.raises(PeerLost), multihost.all_at_once(), storage.writing(tmp_path):
        raise TimeoutError("Timeout waiting at barrier. RPC: /xla.coordination.CoordinationService/Barrier")


def test_a_plan_says_what_does_not_fit(capsys):
    flags = ["--config=lock", "--config.es.trainable=lm_head", "--devices=16", "--processes=16", "--memory_gb=1e-6"]
    assert cli.run(["plan", *flags]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert not plan["fits"] and plan["mesh"] == {"population": 16, "model": 1}
    assert plan["always_gb"]["weights"] == pytest.approx(4 * plan["parameters"] / 1e9, abs=1e-6)


@pytest.mark.parametrize(
    "flags", [["--devices=0"], ["--devices=4", "--processes=3"], ["--devices=1", "--memory_gb=nan"]]
)
def test_a_plan_for_no_machine_is_refused(capsys, flags):
    assert cli.run(["plan", "--config=lock", "--memory_gb=1", *flags]) == 1
    assert "Cannot plan" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"), [([], "needs --device"), (["--device=v100"], "Use one of a100, h100, h200")]
)
def test_a_plan_needs_a_known_device_or_its_memory(capsys, flags, message):
    assert cli.run(["plan", "--config=lock", *flags]) == 1
    assert message in capsys.readouterr().err


def test_a_plan_for_a_gpu_names_the_missing_extra(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax_cuda13_plugin", None)
    assert cli.run(["plan", "--config=lock", "--device=h100"]) == 1
    assert "cuda-compile" in capsys.readouterr().err
