import csv
import json
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import esopt
from esopt.core.errors import Diverged
from esopt.experiments import train
from esopt.experiments.run import storage
from esopt.experiments.sweep import cell as cells
from esopt.experiments.sweep import plan, variance
from esopt.experiments.sweep.results import Results
from esopt.experiments.sweep.store import Store
from esopt.launch import cli
from esopt.rl import seeds
from tests.support import runs
from tests.support.runs import DEVICE_ENVS

SWEEP = {
    "env.name": f"{DEVICE_ENVS}:Fragile",
    "steps": 3,
    "budget.evaluations": 2,
    "sweep.methods": ["es", "grpo"],
    "sweep.horizons": [1, 2],
    "sweep.seeds": [0, 1],
    "sweep.trials": 2,
    "sweep.tuning_tasks": 24,
    "sweep.variance_batches": 4,
    "sweep.isolate": False,
}
ALONE = SWEEP | {"sweep.methods": ["es"], "sweep.seeds": [0], "sweep.trials": 0, "sweep.variance_batches": 0}


def table(workdir):
    with (workdir / "results.csv").open() as file:
        return list(csv.DictReader(file))


def untimed(rows):
    return [{name: value for name, value in row.items() if name not in ("seconds", "peak_memory_mb")} for row in rows]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("sweep")
    esopt.sweep(runs.small(**SWEEP), workdir)
    return workdir


def test_every_run_has_a_row_with_the_same_budget_and_start(finished):
    header = "method,horizon,seed,start_success,success,episodes,tokens,seconds,peak_memory_mb,start_reward,reward,"
    assert (finished / "results.csv").read_text().startswith(header)
    rows = table(finished)
    assert [(row["horizon"], row["method"], row["seed"]) for row in rows] == [
        (horizon, method, seed) for horizon in "12" for method in ("es", "grpo") for seed in "01"
    ]
    assert {row["episodes"] for row in rows} == {"384"}
    assert len({(row["horizon"], row["start_success"]) for row in rows}) == 2
    assert all(float(row["seconds"]) > 0 and float(row["peak_memory_mb"]) > 50 for row in rows)
    last = runs.metrics(finished / "cells" / "grpo-2" / "seed-1")[-1]
    assert (float(rows[-1]["success"]), int(rows[-1]["tokens"])) == (
        last["eval/success"],
        last["total/generated_tokens"],
    )


def test_tuning_sees_neither_the_reported_seeds_nor_their_tasks(finished):
    for cell in (finished / "cells").iterdir():
        tuning = json.loads((cell / "tuning.json").read_text())
        best = max(tuning["trials"], key=lambda trial: (trial["success"], trial["reward"]))
        assert len(tuning["trials"]) == 2 and tuning["chosen"] == best["overrides"]
        assert tuning["chosen"].items() <= json.loads((cell / "seed-0" / "config.json").read_text())["config"].items()
        for trial in (cell / "trial-0-seed-1000", cell / "trial-1-seed-1000"):
            tasks = [json.loads(line)["task_seed"] for line in (trial / "episodes.jsonl").read_text().splitlines()]
            assert min(tasks) >= seeds.FIRST_VALIDATION_SEED and runs.metrics(trial)[-1]["eval/episodes"] == 24
        assert runs.metrics(cell / "seed-0")[-1]["eval/episodes"] != 24


@pytest.mark.draws
def test_the_report_stands_alone_and_keeps_text_as_text(finished):
    page = esopt.report(finished).read_text()
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page and "://" not in page
    assert page.count("<img") == page.count('<img src="data:') == 5
    assert page.count("too few seeds") == 2 and "from random weights" in page


def test_areas_are_taken_up_to_the_cost_that_every_run_reached(finished):
    results = Results(Store(finished))
    curves = {"es": [(0, 0.0), (1, 0.2), (3, 1.0)], "grpo": [(0, 0.0), (2, 0.8)]}
    for findings in results.at(1):
        for run in findings.runs.values():
            run["curve"] = [{"seconds": spent, "success": score} for spent, score in curves[findings.cell.method]]
    areas = results.curve_means(1, "seconds")
    assert results.common_cost(1, "seconds") == 2
    assert (areas["es"].median, areas["grpo"].median) == pytest.approx((0.25, 0.4))


def test_a_resume_does_only_what_is_missing(finished, tmp_path, monkeypatch):
    workdir, done, run_to_end = shutil.copytree(finished, tmp_path / "copy"), [], train.run_to_end
    monkeypatch.setattr(
        train, "run_to_end", lambda config, run, quiet: done.append(run.path) or run_to_end(config, run, quiet)
    )
    shutil.rmtree(workdir / "cells" / "es-2" / "seed-1")
    esopt.sweep(runs.small(**SWEEP), workdir)
    assert done == [workdir / "cells" / "es-2" / "seed-1"] and untimed(table(workdir)) == untimed(table(finished))
    assert len(esopt.sweep(runs.small(**SWEEP | {"sweep.seeds": [0, 1, 2]}), workdir)) == 12 and len(done) == 5

    before = runs.snapshot(workdir)
    with pytest.raises(esopt.UserError, match=r"grpo\.clip_low was 0\.2 and is now 0\.3"):
        esopt.sweep(runs.small(**SWEEP, grpo__clip_low=0.3), workdir)
    assert runs.snapshot(workdir) == before


def test_weights_are_dropped_only_from_runs_that_end_with_that_setting(finished, tmp_path):
    workdir = shutil.copytree(finished, tmp_path / "copy")
    more = {"sweep.methods": ["es"], "sweep.horizons": [1], "sweep.seeds": [0, 1, 2], "sweep.keep_weights": False}
    assert len(esopt.sweep(runs.small(**SWEEP | more), workdir)) == 3
    assert sorted(path.parent.name for path in workdir.glob("cells/es-1/*/checkpoints")) == ["seed-0", "seed-1"]
    with pytest.raises(esopt.UserError, match=r"only with sweep\.keep_weights"):
        esopt.export(workdir / "cells/es-1/seed-2", tmp_path / "model")


@pytest.mark.parametrize(("first", "then"), [(1.0, 0.5), (0.5, 1.0)])
def test_a_resume_cannot_switch_an_add_on(tmp_path, first, then):
    settings = ALONE | {"sweep.methods": ["grpo"], "sweep.horizons": [1], "steps": 1}
    esopt.sweep(runs.small(**settings, snr__top_p=first), tmp_path)
    with pytest.raises(esopt.UserError, match=f"snr.top_p was {first} and is now {then}"):
        esopt.sweep(runs.small(**settings, snr__top_p=then), tmp_path)


def test_runs_on_an_edited_environment_are_not_ranked_with_earlier_ones(tmp_path, capsys):
    file = shutil.copy(DEVICE_ENVS, tmp_path / "mine.py")
    settings = ALONE | {"env.name": f"{file}:Echo", "sweep.horizons": [1]}
    esopt.sweep(runs.small(**settings), tmp_path / "sweep")
    assert "was edited" not in capsys.readouterr().err
    file.write_text(file.read_text() + "# Edited.\n")
    esopt.sweep(runs.small(**settings), tmp_path / "sweep")
    assert "was edited" in capsys.readouterr().err
    esopt.sweep(runs.small(**settings | {"sweep.seeds": [0, 1]}), tmp_path / "sweep")
    assert "mixed inputs" in (tmp_path / "sweep" / "report.html").read_text()


def test_only_a_trial_that_diverges_loses_for_good(finished, tmp_path, monkeypatch):
    workdir = shutil.copytree(finished, tmp_path / "copy")
    cell = workdir / "cells" / "es-1"
    shutil.rmtree(cell / "trial-0-seed-1000")
    shutil.rmtree(cell / "seed-0")
    (cell / "tuning.json").unlink()
    monkeypatch.setattr(train, "run_to_end", mock.Mock(side_effect=[MemoryError, Diverged("NaN"), OSError]))
    with pytest.raises(esopt.UserError, match="es-1, tuning, failed: Out of memory"):
        esopt.sweep(runs.small(**SWEEP), workdir)
    with pytest.raises(esopt.UserError, match="es-1, seed 0"):
        esopt.sweep(runs.small(**SWEEP), workdir)
    tuning = json.loads((cell / "tuning.json").read_text())
    assert tuning["trials"][0]["failure"] == "NaN" and tuning["chosen"] == tuning["trials"][1]["overrides"]


def test_tuning_prefers_a_slow_candidate_to_one_that_is_fast_or_never_arrives(tmp_path, monkeypatch):
    needed = [(900, 900), (10, None), (None, 10), (800, 800)]  # Episodes, by candidate and tuning seed.
    ran = []

    def pretend(config, folder):
        ran.append((int(folder.name.split("-")[1]), config.seed))
        episodes = needed[ran[-1][0]][config.seed - 1000]
        return {"curve": [{"episodes": episodes or 1000, "reward": 1.0 if episodes else 0.5}]}

    monkeypatch.setattr(cells, "_train", pretend)
    changes = {"sweep.trials": 4, "sweep.tuning_seeds": [1000, 1001], "budget.amount": 1000, "budget.target_reward": 1}
    cell = plan.cells(esopt.load_config(runs.small(**ALONE | changes)))[0]
    tuning = cells._tune(Store(tmp_path), cell)
    assert tuning["chosen"] == cell.candidates[3] and [trial["misses"] for trial in tuning["trials"]] == [0, 1, 1, 0]
    assert len(ran) == 7 and (2, 1001) not in ran


@pytest.mark.draws
def test_a_failed_cell_is_reported_and_the_rest_kept_in_a_whole_sweep_and_in_parts(tmp_path, monkeypatch):
    monkeypatch.setenv("FRAGILE", "raise")
    config = runs.small(**ALONE | {"sweep.horizons": [1, 2, 3], "env.max_turns": 3})  # Environments are cached.
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    with pytest.raises(esopt.UserError, match=r"es-2.*too long"):
        esopt.sweep(config, whole)
    assert [row["horizon"] for row in table(whole)] == ["1", "3"]
    page = (whole / "report.html").read_text()
    assert "&lt;b&gt;too long" in page and "incomplete" in page

    # A part answers for its own cells, and keeps the notes of the others.
    with pytest.raises(esopt.UserError, match=r"es-2.*too long"):
        esopt.sweep(config, parts, part="2/2")
    assert [row["horizon"] for row in esopt.sweep(config, parts, part="1/2")] == [1, 3]
    assert "too long" in (parts / "report.html").read_text()

    monkeypatch.delenv("FRAGILE")
    assert len(esopt.sweep(config, whole)) == 3 and "too long" not in (whole / "report.html").read_text()


def test_parts_at_the_same_time_equal_the_whole(finished, tmp_path, monkeypatch):
    settings, run, ran = runs.SMALL | ALONE | {"sweep.trials": 2}, cells.run, []
    config = esopt.load_config("lock", settings)
    script = f"import esopt; esopt.sweep(esopt.load_config('lock', {settings!r}), {str(tmp_path)!r}, part='2/2')"

    def beside_the_other(store, cell):
        before = runs.snapshot(tmp_path)
        with pytest.raises(esopt.UserError, match=r"Another process .*es-1"):
            esopt.sweep(config, tmp_path)
        assert runs.snapshot(tmp_path) == before
        with subprocess.Popen([sys.executable, "-c", script], cwd=runs.ROOT) as other:
            met_outage = run(store, cell)
        ran.append((cell.name, other.returncode))
        return met_outage

    monkeypatch.setattr(cells, "run", beside_the_other)
    assert len(esopt.sweep(config, tmp_path, part="1/2")) == 2 and ran == [("es-1", 0)]
    assert untimed(table(tmp_path)) == untimed(table(finished))[::4]  # ES with seed 0.
    assert "incomplete" not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("part", ["0/2", "3/2", "1/0", "2", "a/b", "", 1])
def test_a_bad_part_is_refused(tmp_path, part):
    with pytest.raises(esopt.UserError, match="--part must be I/N"):
        esopt.sweep(runs.small(**SWEEP), tmp_path / "sweep", part=part)
    assert not (tmp_path / "sweep").exists()


def test_a_sweep_that_is_cut_off_while_planning_starts_again(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            storage,
            "replace_text",
            mock.Mock(wraps=storage.replace_text, side_effect=[mock.DEFAULT, KeyboardInterrupt]),
        )
        esopt.sweep(runs.small(**ALONE), tmp_path)
    assert [path.name for path in tmp_path.rglob("*.json")] == ["plan.json"]
    assert esopt.sweep(runs.small(**ALONE), tmp_path, part="3/3") == []


def test_the_command_outlives_a_crash_and_stops_for_a_signal(tmp_path, capfd):
    arguments = [
        "sweep",
        f"--workdir={tmp_path}",
        *runs.as_flags("lock", runs.SMALL | ALONE | {"sweep.isolate": True, "small.start": "clean"}),
        "--config.es.trainable=lm_head",
    ]
    crashed = runs.command(*arguments, FRAGILE="crash")
    assert crashed.returncode == 1 and "status -9" in crashed.stderr and "Traceback" not in crashed.stderr
    assert len(table(tmp_path)) == 1 and "About to crash." in crashed.stderr.splitlines()
    assert runs.command(*arguments, FRAGILE="stop").returncode == 75
    status, out, err = cli.run(arguments), *capfd.readouterr()
    assert status == 0, err
    assert [row["horizon"] for row in json.loads(out)] == [1, 2]


@pytest.mark.draws
def test_a_text_environment_with_a_target_and_a_method_of_ones_own(model_folder, tmp_path):
    changes = {"sweep.methods": "es,still", "sweep.variants": {"still": {"es.step_size": 0}}, "sweep.seeds": "4"}
    changes |= {"sweep.trials": 0, "sweep.isolate": False, "budget.target_reward": 99, "budget.evaluations": 1}
    rows = esopt.sweep(runs.config(model_folder, **changes), tmp_path)
    assert [(row["method"], row["horizon"], row["episodes"]) for row in rows] == [("es", None, 32), ("still", None, 32)]
    assert (tmp_path / "report.html").read_text().count("1 of 1 missed it") == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sweep.methods": "es,grp"}, "Did you mean grpo"),
        ({"sweep.seeds": "0,1000"}, "Seed 1000 is in both"),
        ({"sweep.seeds": "0,0"}, "none twice"),
        ({"sweep.seeds": "0,x"}, "list of whole numbers"),
        ({"sweep.candidates": {"es": [{}]}}, "must list 2"),
        ({"sweep.candidates": {"es": [{}, {"eval_tasks": 3}]}}, "must share eval_tasks"),
        ({"sweep.candidates": {"es": [{}, {"sampling.max_new_tokens": 3}]}}, r"must share sampling\.max_new"),
        ({"sweep.methods": "=1+1", "sweep.variants": {"=1+1": {}}}, "Name the method"),
        ({"sampling.temperature": 0}, "method grpo.*greedy"),
        ({"budget.unit": "tokens"}, r"budget\.amount"),
        ({"sweep.methods": "mine", "sweep.variants": {"mine": {"small.start": "clean"}}}, r"must share small\.start"),
        ({"sweep.candidates": {"es": [{}, {"env.horizon": 1}]}}, r"must share env\.horizon"),
        ({"sweep.candidates": {"es": [{}, {"algorithm": "ppo"}]}}, "change its algorithm"),
        ({"env.args": {"horizon": 3}}, "horizon is given twice"),
        ({"budget.amount": 100}, "es needs 128 episodes"),
        ({"sweep.methods": "ppo", "ppo.critic_warmup": 2, "sweep.tuning_share": 0.5}, "a trial has 192"),
        ({"env.name": "lokc"}, "Did you mean lock"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(tmp_path, changes, message):
    with pytest.raises(esopt.UserError, match=message):
        esopt.sweep(runs.small(**SWEEP | changes), tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


@pytest.mark.parametrize("preset", ["horizon", "horizon_smoke", "lock", "quickstart"])
def test_the_presets_give_every_method_the_same_terms(preset):
    cells = plan.cells(esopt.load_config(preset))
    shared = ("budget.amount", "eval_tasks", "eval_sampling.temperature", "small.start")
    assert len({(len(cell.candidates), *map(cell.settings.get, shared)) for cell in cells}) == 1
    assert {"es", "grpo", "ppo"} <= {cell.method for cell in cells}


def test_a_presets_candidates_give_way_to_the_users_settings():
    first = plan.cells(esopt.load_config("horizon", {"es.step_size": 0.6}))[0]
    assert [candidate["es.step_size"] for candidate in first.candidates] == [0.6, 0.2, 1.8, 0.0667]


@pytest.mark.parametrize("preset", ["horizon", "horizon_smoke", "lock"])
def test_the_order_of_methods_does_not_change_a_presets_budget(preset):
    firsts = [plan.cells(esopt.load_config(preset, {"sweep.methods": order}))[0] for order in ("es,ppo", "ppo,es")]
    assert firsts[0].settings["budget.amount"] == firsts[1].settings["budget.amount"]


def test_another_axis():
    with pytest.raises(esopt.UserError, match=r"sweep\.horizons"):
        plan.cells(esopt.load_config("lock", {"sweep.axis": "env.args.skills"}))
    cells = plan.cells(
        esopt.load_config("lock", {"sweep.axis": "env.args.skills", "sweep.horizons": "8,2", "env.args": {"keys": 3}})
    )
    assert [cells[0].settings["env.args"], cells[-1].settings["env.args"]] == [
        {"keys": 3, "skills": 2},
        {"keys": 3, "skills": 8},
    ]


@pytest.mark.parametrize(("size", "sketch"), [(0.2, 64), (2.0, 64), (0.5, 32)])
def test_variance_and_signal_of_known_noise(size, sketch, monkeypatch):
    monkeypatch.setattr(variance, "_SKETCH_SIZE", sketch)
    rng = np.random.default_rng(0)
    means = size * rng.choice([-1, 1], size=(400, 50))
    summaries = [variance.statistics((mean + rng.normal(size=50), 4) for _ in range(40)) for mean in means]
    for name, truth in [("variance", 4 * 50), ("signal", 50 * size**2)]:
        values, errors = ([summary[key] for summary in summaries] for key in (name, f"{name}_error"))
        assert np.mean(values) == pytest.approx(truth, rel=0.03)
        assert sketch < 50 or 0.9 < np.mean(errors) / np.std(values) < 1.2


def test_the_estimators_agree_on_the_gradient():
    """GRPO's baseline includes the rollout itself, which shrinks its estimate by 1/G."""
    means = {}
    for algorithm, changes in [
        ("grpo", {}),
        ("ppo", {"ppo.gae_lambda": 1}),
        ("es", {"es.scale": "absolute", "es.sigma_start": 0.03}),
    ]:
        config = runs.small(algorithm=algorithm, sampling__temperature=1, env__horizon=1, tasks_per_step=64, **changes)
        means[algorithm] = np.mean(
            [estimate for estimate, _ in variance.estimates(config, 150 if algorithm == "es" else 10)], axis=0
        )
    along = {name: mean @ means["ppo"] / (means["ppo"] @ means["ppo"]) for name, mean in means.items()}
    assert along["grpo"] == pytest.approx(15 / 16, abs=0.1) and along["es"] == pytest.approx(1, abs=0.3)
