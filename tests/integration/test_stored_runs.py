"""A release's promises, and runs that it stopped after 2 of 4 steps. They bind later releases: never remake them."""

import json
import shutil

import numpy as np
import pytest

import esopt
from esopt import probe
from esopt.experiments import evaluate
from esopt.experiments.configs import pinning
from esopt.experiments.configs.schema import as_dict, as_json
from esopt.experiments.run import jsonl
from esopt.experiments.sweep import plan, runner
from esopt.experiments.sweep.store import Store
from tests.stored import making
from tests.support import runs, tiny

RELEASE = runs.ROOT / "tests" / "stored" / "version_1"
RUNS, SURFACE, PRESETS = (json.loads((RELEASE / f"{name}.json").read_text()) for name in ("runs", "surface", "presets"))
WITH_WEIGHTS = [name for name in RUNS if "weights" in RUNS[name]]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    folder = shutil.copytree(RELEASE, tmp_path / "stored")
    monkeypatch.chdir(folder)
    return folder


def same_command(name, **changes):
    return esopt.load_config(RUNS[name]["preset"], RUNS[name]["overrides"] | changes)


def assert_replays(workdir):
    if not any(RELEASE.parent.glob(f"*/{workdir.name}/history.jsonl")):
        return
    exported, replayed = runs.exported(workdir), runs.exported(workdir, esopt.replay)
    assert exported.keys() == replayed.keys()
    gaps = np.concatenate([np.abs(exported[name] - replayed[name]).ravel() for name in exported])
    assert np.isfinite(gaps).all()
    # Normals differ by rounding between machines, which can tip the stochastic rounding of a bfloat16 weight.
    assert (gaps > 2e-5).mean() <= (0.01 if workdir.name == "dense" else 0)


@pytest.mark.parametrize("name", WITH_WEIGHTS)
def test_the_checkpoint_and_the_seed_log_give_the_weights_of_that_time(stored, name):
    exported = runs.exported(stored / name)
    assert making.digest(exported) == RUNS[name]["weights"]
    start = tiny.read_tensors(stored / ("small/model_files" if name == "small" else "base"))
    assert all((exported[tensor] != start[tensor]).any() for tensor in start)
    assert_replays(stored / name)


def test_a_checkpoint_that_was_saved_under_brackets_opens(stored):
    workdir = (stored / "es").rename(stored / "es[1]")
    for part in workdir.glob("checkpoints/*/*/manifest.ocdbt"):  # As that release left it there.
        part.unlink()
        shutil.rmtree(part.with_name("d"))
    assert making.digest(runs.exported(workdir)) == RUNS["es"]["weights"]
    assert esopt.train(same_command("es"), workdir)["step"] == 4


@pytest.mark.parametrize("name", [*WITH_WEIGHTS, "combee", pytest.param("eoh", marks=pytest.mark.needs("sandbox"))])
def test_the_same_command_resumes_with_its_settings_whatever_the_defaults_are_now(stored, name, retuned, caplog):
    before, manifest = esopt.read_metrics(stored / name), json.loads((stored / name / "config.json").read_text())
    assert esopt.train(same_command(name), stored / name)["step"] == 4
    assert json.loads((stored / name / "config.json").read_text())["config"].items() >= manifest["config"].items()
    assert "seed=0" in caplog.text
    assert esopt.read_metrics(stored / name)[:3] == before and len(before) == 3
    assert_replays(stored / name)


@pytest.mark.parametrize(
    ("name", "left_out", "message"),
    [("es", "es.sigma_start", "es.sigma_start was 0.5"), ("dense", "model.dtype", 'model.dtype was "bfloat16"')],
)
def test_a_command_that_lacks_a_flag_does_not_continue_the_run(stored, name, left_out, message):
    overrides = {field: value for field, value in RUNS[name]["overrides"].items() if field != left_out}
    with pytest.raises(esopt.UserError, match=message):
        esopt.train(esopt.load_config("quickstart", overrides), name)


def test_a_runs_own_config_resumes_it(stored):
    with pytest.raises(esopt.UserError, match=r"--config=\S*es/config\.json"):
        esopt.train(same_command("es", seed=1), stored / "es")
    assert esopt.train(stored / "es/config.json", stored / "es")["step"] == 4


@pytest.mark.parametrize("workdir", ["dense", "anew"])
def test_the_config_of_a_run_that_probed_for_sigma_keeps_that_rule_and_pays_for_the_probes(stored, workdir):
    assert esopt.train("dense/config.json", workdir)["total/episodes"] == (4 + 6) * 4 * 2
    steps = jsonl.read(stored / workdir / "history.jsonl")[1:]
    factor = steps[0]["sigma"] / 0.5
    assert factor in probe.FACTORS and factor != 1 and steps[-1]["step_size"] == pytest.approx(0.03 * factor)


def test_a_run_and_a_sweep_with_cope_keep_their_loss(stored):
    path, earlier = stored / "grpo/config.json", {"cope.k": 3, "cope.reduction": "mean", "cope.own_turn": False}
    manifest = json.loads(path.read_text())
    manifest["config"] |= {"cope.weight": 0.1, "cope.k": 3}
    path.write_text(json.dumps(manifest))
    assert as_dict(esopt.load_config(path)).items() >= earlier.items()
    esopt.train(same_command("grpo", **{"cope.weight": 0.1}), "grpo")
    assert json.loads(path.read_text())["config"].items() >= earlier.items()
    config = runner._resumed(same_command("sweep", steps=8, **{"sweep.methods": "es,grpo+cope"}), Store("sweep"))
    assert plan.cells(config)[1].settings.items() >= (earlier | {"cope.weight": 0.1}).items()


def test_a_run_that_adapts_opens_and_resumes_with_the_tasks_that_were_waiting(tmp_path, monkeypatch):
    folder = shutil.copytree(RELEASE.with_name("version_2"), tmp_path / "stored")
    monkeypatch.chdir(folder)
    made, workdir = json.loads((folder / "runs.json").read_text())["adapted"], folder / "adapted"
    assert making.digest(runs.exported(workdir)) == made["weights"]
    assert esopt.train(esopt.load_config(made["preset"], made["overrides"]), workdir)["step"] == 4
    assert esopt.read_metrics(workdir)[3]["es/retries"] > 0
    assert_replays(workdir)


def test_a_runs_config_cannot_pass_for_that_of_another_algorithm(stored):
    with pytest.raises(esopt.UserError, match="hide the defaults of dapo"):
        esopt.load_config("grpo/config.json", {"algorithm": "dapo"})
    with pytest.raises(esopt.UserError, match="hide the defaults of dapo"):
        esopt.sweep(esopt.load_config("grpo/config.json", {"sweep.methods": "grpo,dapo"}), "compared")


def test_a_runs_config_gives_its_commit_but_no_say_over_the_sandbox_the_key_or_the_endpoint(stored):
    manifest, endpoint = json.loads((stored / "eoh/config.json").read_text()), {"writer.url": "http://127.0.0.1:1/v1"}
    manifest["config"] |= {"sandbox.disabled": True, "writer.key_variable": "OTHER", "writer.model": "m", **endpoint}
    (stored / "eoh/config.json").write_text(json.dumps(manifest | {"model_revision": "abc"}))
    with pytest.raises(esopt.UserError, match="None is contacted"):
        esopt.load_config("eoh/config.json")
    for config in (esopt.load_config("eoh/config.json", endpoint), evaluate.evaluation_config(None, "eoh", {})):
        assert (config.sandbox.disabled, config.writer.key_variable) == (False, "OPENAI_API_KEY")
    assert esopt.load_config("eoh/config.json", endpoint).model.revision == "abc"
    assert esopt.load_config("eoh/config.json", endpoint | {"model.name": "other"}).model.revision is None


def test_a_stored_run_is_extended_and_branched_from(stored):
    before = esopt.read_metrics("es")
    assert esopt.train(same_command("es", steps=8), "es")["step"] == 8
    assert [row["es/sigma"] for row in esopt.read_metrics("es")[1 : len(before)]] == [
        row["es/sigma"] for row in before[1:]
    ]
    saved, replayed = (runs.exported(stored / "es", write) for write in (esopt.export, esopt.replay))
    assert max(abs(saved[name] - replayed[name]).max() for name in saved) < 1e-5  # It began on another machine.
    branch = esopt.train(same_command("es", steps=0, **{"model.name": "es"}), "branch")
    assert branch["eval/reward"] == esopt.read_metrics("es")[-1]["eval/reward"]


def test_another_folder_gets_its_own_remedy(stored, monkeypatch):
    monkeypatch.chdir(stored / "es")
    with pytest.raises(esopt.UserError, match="Go to the folder where training began"):
        esopt.evaluate(workdir=".")
    assert evaluate.evaluation_config(None, ".", {"env.name": "../env.py:Bytes"}).env.name == "../env.py:Bytes"


def test_a_sweep_takes_another_seed_whatever_the_defaults_are_now(stored, retuned):
    before = (stored / "sweep/results.csv").read_text()
    assert [row["seed"] for row in esopt.sweep(same_command("sweep", **{"sweep.seeds": [0, 1]}), "sweep")] == [0, 1]
    after = (stored / "sweep/results.csv").read_text()
    assert all(new.startswith(f"{old},") for old, new in zip(before.splitlines(), after.splitlines(), strict=False))
    old, new = (json.loads((stored / f"sweep/cells/es/seed-{seed}/config.json").read_text()) for seed in (0, 1))
    assert new["config"].items() >= (old["config"] | {"seed": 1}).items()


CALLS = {
    "train": lambda: esopt.train(same_command("es"), "es"),
    "export": lambda: esopt.export("es", "out"),
    "replay": lambda: esopt.replay("es", "out"),
    "load": lambda: esopt.load_config("es/config.json"),
    "sweep": lambda: esopt.sweep(same_command("sweep"), "sweep"),
}
NEWER, FOREIGN = ('"version": 1', '"version": 99', "version 99"), ('"esopt-', '"other-', "")


def new_field(inside):
    return f'"{inside}": {{', f'"{inside}": {{"novelty": 1, ', "novelty.*upgrade"


@pytest.mark.parametrize(
    ("file", "calls", "edits"),
    [
        ("es/config.json", ["train", "export", "load"], [NEWER, FOREIGN, new_field("config")]),
        ("es/history.jsonl", ["train", "replay"], [NEWER, FOREIGN, new_field("es"), new_field("model")]),
        ("sweep/sweep.json", ["sweep"], [NEWER, FOREIGN]),
        ("sweep/cells/es/plan.json", ["sweep"], [new_field("settings"), ("{", '{"novelty": 1, ', "novelty.*upgrade")]),
    ],
)
def test_a_newer_or_unknown_format_is_refused_by_name(stored, file, calls, edits):
    def contents():
        return {path: content for path, content in runs.snapshot(stored).items() if path.name != ".lock"}

    text = (stored / file).read_text()
    for old, new, message in edits:
        (stored / file).write_text(text.replace(old, new, 1))
        before = contents()
        for call in calls:
            with pytest.raises(esopt.UserError, match=f"{file}.*{message}"):
                CALLS[call]()
        assert contents() == before


def test_calls_and_commands_keep_their_arguments():
    now = making.surface()
    generate = [parameter.replace("dtype='float32'", "dtype='auto'") for parameter in SURFACE["calls"]["generate"]]
    for name, parameters in (SURFACE["calls"] | {"generate": generate}).items():
        kept, added = now["calls"][name][: len(parameters)], now["calls"][name][len(parameters) :]
        assert all(old in (new, new.partition("=")[0]) for old, new in zip(parameters, kept, strict=True)), name
        assert all("=" in parameter for parameter in added), name
    for name, flags in SURFACE["flags"].items():
        assert flags.keys() <= now["flags"][name].keys(), name
        assert all(flags.get(flag) for flag, is_required in now["flags"][name].items() if is_required), name


def test_any_command_of_that_release_means_for_its_run_what_it_meant_then(retuned):
    for name, changes in PRESETS.items():
        preset, algorithm = name.split()
        config = pinning.restore(esopt.load_config(preset, {"algorithm": algorithm}), {}, {}, "config.json")
        now = as_json(as_dict(config))
        assert {field: now[field] for field in SURFACE["defaults"]} == SURFACE["defaults"] | changes, name
