import itertools
import json

import numpy as np
import pandas
import pytest
import scipy.stats

import esopt
from esopt.experiments.build import engines
from esopt.experiments.run import checkpoints, jsonl
from esopt.launch import cli
from esopt.rl import pass_rates
from tests.support import runs, tiny

RUN = {"steps": 5, "es__trainable": "up_proj", "eval_every": 1, "keep_checkpoints": 1, "checkpoint_every": 0}
SETS = {"long": {"horizon": 5, "eval_tasks": 3}}


@pytest.fixture(scope="module")
def run(model_folder, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("evaluated") / "run"
    changes = {"keep_best": True, "env__eval_sets": SETS, "es__step_size": 1.0}
    changes |= {"es__shared_tasks": True, "es__scale": "relative"}  # So that the scores vary.
    esopt.train(runs.config(model_folder, **RUN | changes), workdir)
    return workdir


def test_pass_at_k_is_the_share_of_all_subsets_with_a_success():
    successes = np.random.default_rng(0).random((30, 7)) < np.linspace(0, 1, 30)[:, None]
    for k in range(1, 8):
        subsets = [task[list(chosen)].any() for task in successes for chosen in itertools.combinations(range(7), k)]
        assert pass_rates.pass_at(successes, k) == pytest.approx(np.mean(subsets), abs=1e-12)


@pytest.mark.parametrize("solved", [0, 1, 7, 20])
def test_with_one_sample_the_interval_is_clopper_and_pearsons(solved):
    expected = scipy.stats.binomtest(solved, 20).proportion_ci()
    assert pass_rates.interval((np.arange(20) < solved) * 1.0) == pytest.approx(tuple(expected), abs=1e-9)


@pytest.mark.parametrize(("tasks", "samples"), [(10, 1), (20, 8), (200, 4)])
@pytest.mark.parametrize(
    "rates", [[0.5], [0.02], [0, 1], [0.01] * 19 + [1], [0.99] * 9 + [0], np.linspace(0, 1, 11)], ids=str
)
def test_the_interval_covers_the_mean_over_tasks(tasks, samples, rates):
    rng = np.random.default_rng(0)
    drawn = rng.binomial(samples, rng.choice(rates, (2000, tasks))) / samples
    lows, highs = np.array([pass_rates.interval(each) for each in drawn]).T
    assert np.mean((lows <= np.mean(rates)) & (np.mean(rates) <= highs)) >= 0.945
    assert np.mean(highs - lows) < 2.2 / np.sqrt(tasks)


def test_samples_give_pass_at_k_and_a_file_that_pandas_loads(run, tmp_path, capsys, caplog):
    out = tmp_path / "new" / "episodes.jsonl"
    assert cli.run(["eval", f"--workdir={run}", "--samples=6", f"--out={out}"]) == 0
    printed, table = json.loads(capsys.readouterr().out), pandas.read_json(out, lines=True)
    assert "temperature 1" in caplog.text
    for prefix, part, tasks in [("eval", table[table.set.isna()], 4), ("eval/set/long", table[table.set == "long"], 3)]:
        assert list(part["sample"]) == list(range(6)) * tasks and part.task.nunique() == printed[f"{prefix}/tasks"]
        assert printed[f"{prefix}/pass@6"] == part.groupby("task").success.any().mean()
        assert printed[f"{prefix}/pass@1"] == pytest.approx(part.success.mean()) == printed[f"{prefix}/success"]
        assert printed[f"{prefix}/success_low"] < part.success.mean() < printed[f"{prefix}/success_high"]
        assert printed[f"{prefix}/reward"] == pytest.approx(part.reward.mean())
    assert [message["role"] for message in table.messages[0][:3]] == ["system", "user", "assistant"]
    assert table.messages[0] != table.messages[1] and set(table.step) == {5}
    assert set(table.outcome) == {"terminated", "context_limit"}
    before = out.read_bytes()
    assert cli.run(["eval", f"--workdir={run}", f"--out={out}"]) == 1 and out.read_bytes() == before


def test_a_device_environment_spells_out_every_episode(tmp_path):
    scores = esopt.evaluate(runs.small(), samples=2, out=tmp_path / "episodes.jsonl")
    turns = [len(line["messages"]) / 2 for line in jsonl.read(tmp_path / "episodes.jsonl")]
    assert len(turns) == 96 and min(turns) >= 1 and np.mean(turns) == pytest.approx(scores["eval/turns"])


def test_any_step_of_es_is_evaluated_as_in_the_run(run):
    rows = runs.metrics(run)
    assert len({row["eval/reward"] for row in rows}) > 2
    for step in (0, 2, 3, 5):
        scores = esopt.evaluate(workdir=run, step=step)
        logged = {name: value for name, value in rows[step].items() if name.startswith("eval/")}
        assert {name: scores[name] for name in logged if "validation" not in name}.items() <= logged.items()
    with pytest.raises(esopt.UserError, match="Steps 0 to 5 can be rebuilt"):
        esopt.evaluate(workdir=run, step=6)


def test_the_best_checkpoint_is_chosen_on_validation_tasks_and_outlives_newer_ones(run):
    rewards = [row["eval/set/validation/reward"] for row in runs.metrics(run)]
    best = int(np.argmax(rewards))
    assert best < 5 and rewards != [row["eval/reward"] for row in runs.metrics(run)]
    assert checkpoints.saved_steps(run / "checkpoints") == [best, 5] and runs.metrics(run)[-1]["best/step"] == best
    tiny.assert_identical(runs.exported(run, step="best"), runs.exported(run, esopt.replay, step=best))


def test_training_leaves_out_the_questions_of_validation_and_of_every_set(model_folder, tmp_path, monkeypatch):
    for name, numbers in [("train", range(30)), ("other", range(4))]:
        (tmp_path / f"{name}.csv").write_text("question,answer\n" + "".join(f"{n}+1?,{n + 1}\n" for n in numbers))
    settings = {"env.name": "qa", "env.train_file": tmp_path / "train.csv", "keep_best": True, "eval_tasks": None}
    settings |= {"env.eval_sets.other.eval_file": str(tmp_path / "other.csv"), "sampling.max_new_tokens": 1}
    asked, run_evaluation = [], engines.run_evaluation

    def recorded(*arguments):
        scores, episodes = run_evaluation(*arguments)
        asked.append({episode.observations[0] for episode in episodes})
        return scores, episodes

    monkeypatch.setattr(engines, "run_evaluation", recorded)
    esopt.train(runs.config(model_folder, **settings, steps=1, tasks_per_step=30, traces=99), tmp_path / "run")
    trained = {trace["turns"][0]["observation"] for trace in jsonl.read(tmp_path / "run" / "traces.jsonl")}
    held_out, other, validation = asked[:3]
    assert len(other) == 4 and len(validation) >= 4 and not validation & (held_out | other)
    assert not trained & (held_out | other | validation) and len(trained | held_out | other | validation) == 30


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"samples": 0}, "--samples"), ({"step": "last"}, "whole number or best"), ({"step": -1}, "not of -1")],
)
def test_a_mistake_is_named(run, arguments, message):
    with pytest.raises(esopt.UserError, match=message):
        esopt.evaluate(workdir=run, **arguments)


def test_a_set_named_validation_never_has_the_held_out_tasks(model_folder, tmp_path):
    for name, numbers in [("train", range(20)), ("test", range(20, 24)), ("mixed", range(22, 26))]:
        (tmp_path / f"{name}.csv").write_text("question,answer\n" + "".join(f"{n}+1?,{n + 1}\n" for n in numbers))
    files = {"env.name": "qa", "env.train_file": tmp_path / "train.csv", "env.eval_file": tmp_path / "test.csv"}

    def asked(name, settings, validation):
        changes = settings | {"env.eval_sets": {"validation": validation}, "sampling.max_new_tokens": 1}
        esopt.evaluate(runs.config(model_folder, **changes), out=tmp_path / name)
        lines = jsonl.read(tmp_path / name)
        key = (lambda line: line["messages"][0]["content"]) if settings else (lambda line: line["task"])
        return [{key(line) for line in lines if line["set"] == kind} for kind in (None, "validation")]

    cases = [({}, {"eval_tasks": 2}), (files, {"eval_tasks": 2}), (files, {"eval_file": str(tmp_path / "mixed.csv")})]
    for number, case in enumerate(cases):
        held_out, validation = asked(f"{number}.jsonl", *case)
        assert len(validation) == 2 and not held_out & validation
    with pytest.raises(esopt.UserError, match="must not choose a checkpoint"):
        asked("refused.jsonl", files, {"eval_file": str(tmp_path / "test.csv")})
