"""Whole runs of every algorithm, with small policies on device environments unless a test says otherwise."""

import contextlib
import dataclasses
import json
import shutil

import jax
import pytest

import esopt
from esopt.core.timing import stopwatch
from esopt.experiments.build import engines
from esopt.experiments.configs.presets.catalog import PRESETS
from esopt.experiments.configs.schema import GROUP_OF
from esopt.experiments.run import budget, cache_paths, checkpoints, jsonl, preemption
from esopt.experiments.run.workdir import Workdir
from esopt.experiments.train import run_to_end
from esopt.rl import imitation
from esopt.rl.policy_gradient import update
from tests.support import runs, tiny


def train(config, path):
    run_to_end(config, Workdir(path), quiet=True)
    return jsonl.read(path / "metrics.jsonl")


@pytest.mark.parametrize("preset", PRESETS)
def test_each_algorithm_brings_its_own_defaults_to_any_preset(preset):
    configs = {algorithm: esopt.load_config(preset, {"algorithm": algorithm.upper()}) for algorithm in GROUP_OF}
    assert all(config.sampling.temperature > 0 for name, config in configs.items() if GROUP_OF[name] in ("grpo", "ppo"))
    assert len({(config.eval_sampling, config.eval_tasks) for config in configs.values()}) == 1
    dapo, dr_grpo = configs["dapo"].grpo, configs["dr_grpo"].grpo
    assert dapo.max_draws > 1 and dapo.clip_high > dapo.clip_low and dapo.kl_weight == dr_grpo.kl_weight == 0
    assert (dr_grpo.advantage, dr_grpo.reduction) == ("centered", "episode_sum")
    assert esopt.load_config(configs["dapo"], {"algorithm": "es"}) == configs["es"]


def test_choices_outlive_a_change_of_algorithm():
    plain = esopt.load_config("quickstart", {"algorithm": "grpo"})
    assert plain.steps != 16 == esopt.load_config("quickstart").steps
    chosen = dataclasses.replace(esopt.load_config("quickstart", {"steps": 16}), seed=7, algorithm="grpo")
    assert esopt.load_config(chosen) == dataclasses.replace(plain, steps=16, seed=7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": "grpo", "sampling.temperature": 0}, r"sampling\.temperature=1"),
        ({"algorithm": "ppo", "sampling.top_k": 1}, "greedy"),
        ({"algorithm": "grpo", "grpo.group_size": 1}, "at least 2"),
        ({"algorithm": "ppo", "ppo.optimizer": "adan2"}, r"ppo\.optimizer"),
        ({"env.name": "running_total"}, "reads no text"),
        ({"small.width": 13}, "multiple of"),
        ({"env.name": "lock", "env.args": {"skills": 0}}, r"skills in env\.args"),
        ({"env.name": "sudoku_small", "env.horizon": 0}, "1 to 81"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_nothing(tmp_path, changes, message):
    with pytest.raises(esopt.UserError, match=message):
        esopt.train(runs.small(**changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_language_model_does_not_fit_a_device_environment(model_folder):
    with pytest.raises(esopt.UserError, match=r"model\.name=small"):
        esopt.evaluate(runs.small(model__name=model_folder))


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": "es", "steps": 80, "es.scale": "absolute", "es.sigma_start": 0.1, "es.step_size": 0.05},
        {"algorithm": "grpo", "grpo.kl_weight": 0.01, "grpo.minibatches": 2},
        {"algorithm": "dapo", "model.dtype": "bfloat16"},
        {"algorithm": "ppo", "ppo.critic": "separate"},
    ],
    ids=lambda changes: changes["algorithm"],
)
def test_a_run_learns_and_a_resume_repeats_it(tmp_path, monkeypatch, changes):
    config, player = runs.small(**{"steps": 40} | changes), engines.rollout_fn_at
    rows = train(config, tmp_path / "unbroken")
    assert rows[0]["eval/success"] < 0.5 and rows[-1]["eval/success"] > 0.85

    def stop_at_step_4(config, engine, step):
        if step == 4:
            raise preemption.Stopped
        return player(config, engine, step)

    with monkeypatch.context() as patch, pytest.raises(preemption.Stopped):
        patch.setattr(engines, "rollout_fn_at", stop_at_step_4)
        train(config, tmp_path / "resumed")
    assert checkpoints.saved_steps(tmp_path / "resumed" / "checkpoints") == [4]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    train(config, tmp_path / "resumed")
    assert not cache_paths.cache().exists()
    assert runs.metrics(tmp_path / "resumed") == runs.metrics(tmp_path / "unbroken")
    out = esopt.export(tmp_path / "resumed", tmp_path / "out")
    tiny.assert_identical(tiny.read_tensors(out), runs.exported(tmp_path / "unbroken"))
    assert esopt.evaluate(esopt.load_config(config, {"model.name": out}))["eval/reward"] == rows[-1]["eval/reward"]
    if config.algorithm == "es":
        tiny.assert_identical(runs.exported(tmp_path / "resumed", esopt.replay), tiny.read_tensors(out))


@pytest.mark.parametrize("critic", ["head", "separate"])
def test_the_critic_comes_to_explain_the_returns(tmp_path, critic):
    """The policy is frozen and all but greedy, so the observation determines the return."""
    settings = {"critic": critic, "learning_rate": 0, "critic_learning_rate": 0.01, "head_learning_rate": 0.2}
    config = runs.small(
        algorithm="ppo", sampling__temperature=1e-3, steps=60, **{f"ppo.{k}": v for k, v in settings.items()}
    )
    rows = train(esopt.load_config(config, {"env.horizon": 1}), tmp_path / "run")
    assert rows[1]["pg/explained_variance"] == 0 and rows[-1]["pg/explained_variance"] > 0.8


def test_a_language_model_trains_resumes_and_exports_by_ppo(model_folder, tmp_path, caplog):
    config = runs.config(model_folder, algorithm="ppo", ppo__group_size=3, ppo__learning_rate=1e-3, ppo__remat=False)
    esopt.train(config, tmp_path / "unbroken")
    assert "es.population is ignored, since the algorithm is ppo" in caplog.text
    assert "es.population" not in json.loads((tmp_path / "unbroken" / "config.json").read_text())["config"]
    shutil.copytree(tmp_path / "unbroken", tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed" / "checkpoints" / "4")
    esopt.train(esopt.load_config(config, {"es.population": 64}), tmp_path / "resumed")
    assert runs.metrics(tmp_path / "resumed") == runs.metrics(tmp_path / "unbroken")
    exported = runs.exported(tmp_path / "resumed")
    tiny.assert_identical(exported, runs.exported(tmp_path / "unbroken"))
    base = tiny.read_tensors(model_folder)
    assert exported.keys() == base.keys() and all((exported[name] != base[name]).any() for name in base)
    with pytest.raises(esopt.UserError, match=r'algorithm was "ppo" and is now "es"\. Use'):
        esopt.train(esopt.load_config(config, {"algorithm": "es"}), tmp_path / "resumed")


def test_the_last_good_checkpoint_survives_a_diverging_update(tmp_path, monkeypatch):
    def poisoned(*arguments):
        totals = accumulate(*arguments)
        diverged = checkpoints.saved_steps(tmp_path / "checkpoints")
        return jax.tree.map(lambda leaf: leaf * float("nan"), totals) if diverged else totals

    accumulate = update.accumulate_grads
    monkeypatch.setattr(update, "accumulate_grads", poisoned)
    with pytest.raises(esopt.UserError, match=r"step 3.*NaN"):
        train(runs.small(algorithm="grpo", checkpoint_every=2), tmp_path)
    assert esopt.evaluate(workdir=tmp_path)["eval/episodes"] and checkpoints.saved_steps(tmp_path / "checkpoints") == [
        2
    ]


def test_warm_starts_imitate_their_demonstrator_and_are_made_once(monkeypatch):
    scores = {start: esopt.evaluate(runs.small(small__start=start, env__horizon=1)) for start in ("clean", "flawed")}
    assert (scores["clean"]["eval/success"], scores["flawed"]["eval/success"]) == (1, 0.75)
    monkeypatch.setattr(imitation, "imitate", None)
    assert (
        esopt.evaluate(runs.small(small__start="flawed", env__horizon=1, algorithm="ppo", seed=5)) == scores["flawed"]
    )


@pytest.mark.parametrize(("unit", "amount"), [("episodes", 1300), ("tokens", 2500), ("seconds", 0.5)])
def test_a_budget_ends_the_run_and_its_schedule(tmp_path, monkeypatch, unit, amount):
    steady = {"time/step_seconds": 9.0, "time/work_seconds": 0.048}
    monkeypatch.setattr("esopt.experiments.train.stopwatch", lambda: contextlib.nullcontext(steady.copy))
    config = runs.small(
        steps=10**6, budget__unit=unit, budget__amount=amount, budget__evaluations=2, es__schedule="cosine"
    )
    rows, (_, total) = train(config, tmp_path), budget.COSTS[unit]
    assert rows[-1][total] * (1 + 1 / rows[-1]["step"]) > amount > rows[-2][total] and "eval/success" in rows[-1]
    assert rows[-1][total] <= amount and rows[-1]["es/sigma"] == config.es.sigma.end
    assert [row[total] >= amount / 2 for row in rows[1:] if "eval/success" in row] == [True, True]
    assert train(config, tmp_path) == rows


def test_a_run_ends_at_its_target(tmp_path):
    rows = train(runs.small(algorithm="grpo", steps=99, eval_every=1, budget__target_reward=0.5), tmp_path)
    assert [row["eval/reward"] >= 0.5 for row in rows] == [False] * (len(rows) - 1) + [True]


def test_the_stopwatch_leaves_out_compiling():
    with stopwatch() as seconds:
        jax.monitoring.record_event_time_span("/jax/core/compile/outer", 10.0, 10.0 + 4e-6)
        jax.monitoring.record_event_time_span("/jax/core/compile/inner", 10.0 + 1e-6, 10.0 + 2e-6)
        read = seconds()
    assert read["time/step_seconds"] - read["time/work_seconds"] == pytest.approx(min(4e-6, read["time/step_seconds"]))
    with stopwatch() as seconds:
        jax.jit(lambda x: x + 1)(1)
        assert seconds()["time/work_seconds"] < seconds()["time/step_seconds"]
