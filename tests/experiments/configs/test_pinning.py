"""Runs and sweeps keep the defaults and the type that they began with."""

import dataclasses
import json
import shutil
from unittest import mock

import pytest

import esopt
from esopt.core import target
from esopt.core.target import Target
from esopt.experiments.build import source_run
from esopt.experiments.configs import pinning
from esopt.experiments.configs.presets import catalog
from esopt.experiments.configs.schema import as_dict, as_json
from esopt.experiments.run import jsonl
from esopt.experiments.sweep import plan
from esopt.models import dtypes
from tests.stored import making
from tests.support import runs, tiny

SWEEP = {"steps": 1, "sweep.horizons": [1], "sweep.seeds": [0], "sweep.variance_batches": 0, "sweep.isolate": False}


def manifest(workdir):
    return json.loads((workdir / "config.json").read_text())


@pytest.fixture(scope="module")
def unbroken(model_folder, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken") / "run"
    esopt.train(runs.config(model_folder), workdir)
    return workdir


@pytest.fixture(scope="module")
def half(model_folder, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("half") / "run"
    making.train_half(runs.config(model_folder), workdir)
    return workdir


@pytest.fixture
def begun(half, tmp_path):
    return shutil.copytree(half, tmp_path / "run")


@pytest.mark.parametrize(
    ("stated", "dtype"),
    [
        (Target("cpu"), "float32"),
        (Target("gpu", 7), "float32"),
        (Target("gpu", 9), "bfloat16"),
        (Target("tpu"), "bfloat16"),
    ],
)
def test_auto_is_bfloat16_where_the_device_has_it(stated, dtype):
    with target.compiling_for(stated):
        assert dtypes.resolve(esopt.load_config("quickstart").model.dtype) == dtype
        assert dtypes.resolve(esopt.load_config("horizon").model.dtype) == "float32"


def test_the_same_command_resumes_after_the_defaults_have_changed(model_folder, unbroken, begun, retuned, caplog):
    esopt.train(runs.config(model_folder), begun)
    runs.assert_same_run(begun, unbroken)
    assert manifest(begun) == manifest(unbroken)
    assert all(kept in caplog.text for kept in ("seed=0", 'es.shaping="zscore"', 'model.dtype="float32"'))
    scores = esopt.evaluate(runs.config(model_folder), begun)
    assert scores.items() <= esopt.read_metrics(begun)[-1].items() and "not the run's own" not in caplog.text


def test_a_resume_from_its_config_file_leaves_the_runs_own_command_working(model_folder, begun, retuned):
    esopt.train(esopt.load_config(begun / "config.json", {"eval_every": 4}), begun)
    assert esopt.train(runs.config(model_folder), begun)["step"] == 4


def test_another_command_is_refused(model_folder, begun, retuned):
    settings = runs.settings(model_folder)
    others = {
        "seed was 0 and is now 5": esopt.load_config("quickstart", settings | {"seed": 5}),  # The new default.
        "seed was 0 and is now 1": dataclasses.replace(runs.config(model_folder), seed=1),
        'algorithm was "es"': esopt.load_config("qa", settings | {"mesh.model": 1}),
        "steps was 4 and is now 16": esopt.load_config(
            "quickstart", {k: settings[k] for k in settings if k != "steps"}
        ),
        'model.dtype was "float32"': esopt.load_config("quickstart", settings | {"model.dtype": "bfloat16"}),
    }
    for message, config in others.items():
        with pytest.raises(esopt.UserError, match=message):
            esopt.train(config, begun)


def test_a_replaced_value_still_counts_once_it_has_become_the_default(begun, model_folder, monkeypatch):
    preset, settings = catalog.PRESETS["quickstart"], runs.settings(model_folder)
    monkeypatch.setitem(catalog.PRESETS, "quickstart", preset._replace(settings=preset.settings | {"steps": 4}))
    del settings["steps"]
    config = dataclasses.replace(esopt.load_config("quickstart", settings), steps=4)
    assert pinning.resume(config, manifest(begun), "config.json").steps == 4


def test_stored_defaults_have_no_say_over_code_the_sandbox_or_the_endpoint(begun):
    stored = manifest(begun)
    planted = {"env.name": "x.py:Env", "sandbox.disabled": True, "writer.url": "http://127.0.0.1:1", "unknown": 1}
    for layer in ("fields", "settings"):
        stored["defaults"][layer] |= planted | {"steps": 9}
    config = pinning.resume(esopt.load_config("quickstart"), stored, "config.json")
    assert (config.steps, config.env.name) == (9, "running_total")
    assert not config.sandbox.disabled and config.writer.url is None
    with pytest.raises(esopt.UserError, match=r"config\.json is damaged"):
        pinning.resume(config, stored | {"defaults": []}, "config.json")


@pytest.mark.parametrize(
    ("name", "value", "is_pinned"),
    [
        ("sweep.variants", {"mine": {"algorithm": "grpo", "steps": 3}}, True),
        ("sweep.variants", {"mine": {"algorithm": "combee", "writer.url": "http://127.0.0.1:1"}}, False),
        ("sweep.variants", {"mine": {"sandbox": {"disabled": True}}}, False),
        ("sweep.cells", {"es-5": {"writer.key_variable": "SECRET"}}, False),
        ("sweep.candidates", {"es": [{"sandbox.disabled": True}]}, False),
        ("env.args", {"digits": 2}, True),
        ("env.args", {"task_file": "secrets"}, False),
        ("env.eval_args", {"make": "module:function"}, False),
        ("eoh.programs", ["../mine.py"], False),
    ],
)
def test_nor_through_the_fields_that_hold_other_settings(begun, name, value, is_pinned):
    stored, config = manifest(begun), esopt.load_config("quickstart")
    stored["config"][name] = stored["defaults"]["settings"][name] = value
    stored["defaults"]["settings"]["steps"] = 9
    resumed = as_json(as_dict(pinning.resume(config, stored, "config.json")))
    assert (resumed["steps"], resumed[name]) == (9, value if is_pinned else as_json(as_dict(config))[name])


def test_a_run_begun_in_bfloat16_stays_in_it_on_a_cpu(model_folder, tmp_path):
    workdir, reference = tmp_path / "run", tmp_path / "reference"
    with mock.patch.object(Target, "has_bfloat16", True):
        making.train_half(runs.config(model_folder), workdir)
    assert manifest(workdir)["config"]["model.dtype"] == "bfloat16"
    assert jsonl.read(workdir / "history.jsonl")[0]["model"]["dtype"] == "bfloat16"
    esopt.train(runs.config(model_folder), workdir)
    last = esopt.train(runs.config(model_folder, model__dtype="bfloat16"), reference)
    runs.assert_same_run(workdir, reference)
    tiny.assert_identical(runs.exported(workdir, esopt.replay), runs.exported(reference))
    assert esopt.evaluate(workdir=workdir).items() <= last.items()
    auto = runs.config(model_folder, model__dtype="auto")
    assert pinning.resume(auto, manifest(workdir), "config.json").model.dtype == "bfloat16"
    distilling = esopt.load_config("trace2skill", {"trace2skill.source": workdir, "model.dtype": "auto"})
    assert source_run.inherit(distilling).model.dtype == "bfloat16"
    with pytest.raises(esopt.UserError, match="float32, bfloat16; not 'auto'"):
        esopt.export(workdir, tmp_path / "out", dtype="auto")


def test_a_sweep_gives_new_cells_its_own_defaults_and_type(model_folder, tmp_path, request):
    def command(**changes):
        return runs.config(model_folder, **SWEEP | {"sweep.methods": ["es"], "sweep.trials": 0} | changes)

    two_methods = {"sweep.methods": ["es", "es_constant"]}
    (first,) = esopt.sweep(command(), tmp_path)
    request.getfixturevalue("retuned")
    assert esopt.sweep(command(**two_methods), tmp_path)[0] == first
    old, new = (manifest(tmp_path / f"cells/{name}-1/seed-0")["config"] for name in ("es", "es_constant"))
    assert new == old | {"es.schedule": "constant"} and new["model.dtype"] == "float32"
    assert esopt.sweep(command(**{"model.dtype": "auto"}), tmp_path) == [first]
    with pytest.raises(esopt.UserError, match=r"es\.step_size was null and is now 0\.123"):
        esopt.sweep(command(**{"es.step_size": 0.123}), tmp_path)


def test_parts_that_begin_together_cannot_differ_in_type(model_folder, tmp_path, monkeypatch):
    config, cells = runs.config(model_folder, **SWEEP, sweep__methods=["es"], sweep__trials=0), plan.cells

    def after_another_part(planned):
        monkeypatch.setattr(plan, "cells", cells)
        with mock.patch.object(Target, "has_bfloat16", True):
            esopt.sweep(config, tmp_path, part="2/2")
        return cells(planned)

    monkeypatch.setattr(plan, "cells", after_another_part)
    with pytest.raises(esopt.UserError, match="run this command again"):
        esopt.sweep(config, tmp_path, part="1/2")
    esopt.sweep(config, tmp_path, part="1/2")
    assert manifest(tmp_path / "cells/es-1/seed-0")["config"]["model.dtype"] == "bfloat16"
