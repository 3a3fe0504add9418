"""CoPE, SkillGate, the filter and the collapse metrics in whole runs and sweeps."""

import dataclasses

import pytest

import esopt
from esopt.experiments.build import engines, warm_start
from esopt.experiments.run import jsonl
from esopt.experiments.sweep import diagnostics, plan
from esopt.experiments.sweep.results import Results
from esopt.experiments.sweep.store import Store
from tests.support import runs

SKILLS = {
    "env.horizon": 1,
    "small.start": "random",
    "small.width": 16,
    "steps": 4,
    "tasks_per_step": 16,
    "eval_tasks": 256,
    "checkpoint_every": 1,
    "collapse.every": 2,
    "es.population": 16,
    "es.trainable": "lm_head",
    "grpo.group_size": 16,
}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cope.weight": 0.1}, "cope.weight adds a loss.*es does not do"),
        ({"skillgate.weight": 0.2}, "gives tokens different credit.*algorithm=grpo"),
        ({"snr.min_p": 0.2}, "snr.min_p drops groups"),
        ({"algorithm": "grpo", "skillgate.weight": 0.2}, "running_total has none to read"),
        ({"algorithm": "grpo", "skillgate.weight": 0.2, "env.name": "lock"}, "lock has none to read"),
        ({"algorithm": "grpo", "skillgate.weight": 0.2, "env.name": f"{runs.DEVICE_ENVS}:Echo"}, "Echo has none to"),
        ({"algorithm": "ppo", "ppo.group_size": 1, "snr.top_p": 0.9}, "compares the rollouts of one task"),
        ({"algorithm": "ppo", "ppo.group_size": 1, "skillgate.weight": 1}, "compares the rollouts of one task"),
        ({"algorithm": "grpo", "snr.top_p": 0.9, "snr.top_k": 2}, "snr.top_p and snr.top_k are two ways"),
        ({"env.name": "lock", "env.skills": "."}, "lock is a device environment"),
        ({"env.skills": "nowhere"}, "is not a folder"),
    ],
)
def test_a_combination_without_meaning_is_refused(tmp_path, changes, message):
    with pytest.raises(esopt.UserError, match=message):
        esopt.train(esopt.load_config("quickstart", changes), tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_method_gets_the_add_ons_that_it_names():
    def settings(**changes):
        methods = {"sweep.methods": "es,grpo,grpo+cope_k0,ppo+Cope+snr"}
        cells = plan.cells(esopt.load_config("sudoku_small", methods | changes))
        assert {cell.settings["collapse.every"] for cell in cells} == {5}
        configs = [cell.config({}) for cell in cells]
        return [(config.cope.weight, config.cope.k, config.snr.top_p, config.snr.top_k) for config in configs]

    assert settings() == [(0, 2, 1, 0), (0, 2, 1, 0), (0.01, 0, 1, 0), (0.01, 2, 0.9, 0)]
    assert settings(**{"cope.weight": 2, "snr.top_k": 4}) == [(0, 2, 1, 0), (0, 2, 1, 0), (2, 0, 1, 0), (2, 2, 1, 4)]
    with pytest.raises(esopt.UserError, match=r"any of \+cope"):
        settings(**{"sweep.methods": "grpo+coop"})


def test_all_add_ons_resume_exactly_and_diagnostics_change_nothing(tmp_path, monkeypatch):
    add_ons = {"cope.weight": 0.1, "skillgate.weight": 0.2, "snr.top_p": 0.9}
    config, whole, broken = esopt.load_config("skills", SKILLS | add_ons), tmp_path / "whole", tmp_path / "broken"
    last = esopt.train(config, whole)
    assert {
        "collapse/mi",
        "eval/oracle_read",
        "train/reads",
        "pg/grad_norm_task",
        "snr/kept",
        "cope/loss",
    } <= last.keys()
    assert last["collapse/marginal_std_ema"] != last["collapse/marginal_std"]
    assert [row["step"] for row in runs.metrics(whole) if "collapse/mi" in row] == [0, 2, 4]
    assert "Skill audit" in (whole / "report.html").read_text()

    def crash(config, engine, step, player=engines.rollout_fn_at):
        return player(config, engine, step) if step < 3 else pytest.fail("A crash.")

    with monkeypatch.context() as patch, pytest.raises(pytest.fail.Exception):
        patch.setattr(engines, "rollout_fn_at", crash)
        esopt.train(dataclasses.replace(config, checkpoint_every=2), broken)
    with pytest.raises(esopt.UserError, match=r"cope.weight was 0.1 and is now 0"):
        esopt.train(esopt.load_config(config, {"cope.weight": 0}), broken)
    esopt.train(config, broken)
    runs.assert_same_run(broken, whole)
    assert jsonl.read(broken / "reads.jsonl") == jsonl.read(whole / "reads.jsonl")

    esopt.train(esopt.load_config(config, {"collapse.every": 0}), tmp_path / "unwatched")
    runs.tiny.assert_identical(runs.exported(tmp_path / "unwatched"), runs.exported(whole))


@pytest.mark.draws
def test_a_sweep_reports_skills_and_collapse_for_es_too(tmp_path, monkeypatch, caplog):
    sweep = {"methods": "es,grpo+skillgate", "horizons": "1", "seeds": "0,1", "trials": 0, "isolate": False}
    changes = SKILLS | {f"sweep.{name}": value for name, value in sweep.items()} | {"budget.evaluations": 1}
    with monkeypatch.context() as patch:  # The report is rewritten after each cell, and one drawing is enough.
        patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
        esopt.sweep(esopt.load_config("skills", changes), tmp_path)
    results, page = Results(Store(tmp_path)), esopt.report(tmp_path).read_text()
    assert all(title in page for title in ("<h2>Skills", "<h2>Collapse", "Rank correlation"))
    by_es, _ = diagnostics.skills(results)
    ends = [runs.metrics(tmp_path / f"cells/es-1/seed-{seed}")[-1] for seed in (0, 1)]
    assert by_es["eval/reads"].median == pytest.approx(sum(end["eval/reads"] for end in ends) / 2)
    assert by_es["share"].median == pytest.approx(0.5) and "hardly depends on its input" in caplog.text
    for findings, successes in zip(results.cells, [(1, 2), (4, 3)], strict=True):
        for run, success in zip(findings.runs.values(), successes, strict=True):
            run["curve"][-1]["success"], run["series"]["collapse/mi"] = success, [(0, 9 * success), (1, -success)]
    assert [row["rank"] for row in diagnostics.correlations(results)][:2] == pytest.approx([1, -1])


def test_a_language_model_with_a_library(model_folder, tmp_path):
    (tmp_path / "skills/add").mkdir(parents=True)
    (tmp_path / "skills/add/SKILL.md").write_text("---\ndescription: d\n---\nb")
    changes = {"env.skills": tmp_path / "skills", "collapse.every": 1, "collapse.samples": 4, "collapse.tasks": 4}
    config = runs.config(model_folder, steps=0, rollout__max_context=256, sampling__max_new_tokens=4, **changes)
    last = esopt.train(config, tmp_path / "run")
    assert last["eval/reads"] == 0 and last["collapse/conditional_entropy"] > 1
    assert "- add: d" in jsonl.read(tmp_path / "run/episodes.jsonl")[0]["turns"][0]["observation"]
    (tmp_path / "skills/add/SKILL.md").write_text("---\ndescription: d\n---\nchanged")
    with pytest.raises(esopt.UserError, match=r"contents of env.skills"):
        esopt.train(config, tmp_path / "run")


@pytest.mark.parametrize("preset", ["sokoban", "frozen_lake", "skills", "countdown", "horizon"])
def test_the_presets_plan_their_sweeps(preset):
    cells = plan.cells(esopt.load_config(preset))
    assert len({cell.settings["budget.amount"] for cell in cells}) == 1 and all(len(cell.seeds) >= 3 for cell in cells)
    warm_start.check_small(cells[0].config({}))
