"""Several environments in one run."""

import collections
import json
import types

import jax
import pytest

import esopt
from esopt.core.errors import UserError
from esopt.experiments.build import engines
from esopt.experiments.configs.schema import named_files
from esopt.experiments.evaluate import evaluation_config
from esopt.experiments.run import holding_out
from esopt.experiments.sweep import plan
from esopt.launch.targets.job import Job
from esopt.launch.targets.tpu import bundle
from esopt.rl import seeds, trajectory
from esopt.rl.rollout.engine import Subset
from esopt.rl.rollout.mixed_engine import task_of
from tests.support import envs, runs

LETTERS, CONSTANT = (f"{runs.ENVS}:{name}" for name in ("Letters", "Constant"))
MIX = {"letters": {"name": LETTERS, "weight": 3}, "short": {"name": CONSTANT, "args": {"stop_strings": ["a"]}}}


def questions(path, numbers):
    path.write_text("\n".join(json.dumps({"question": f"{n}?", "answer": str(n)}) for n in numbers))
    return str(path)


@pytest.mark.parametrize("weights", [{"a": 3, "b": 1}, {"a": 0.07, "b": 0.63, "c": 0.3}, {"a": 1e-9, "b": 1}])
def test_every_stretch_of_seeds_has_the_weights_and_each_part_counts_on(weights):
    tasks = [task_of(seed, weights) for seed in seeds.training_tasks(0, 0, 30_000)]
    for first in range(0, 30_000, 997):
        counts = collections.Counter(name for name, _ in tasks[first : first + 20])
        assert all(abs(counts[name] - 20 * weight / sum(weights.values())) < 2 for name, weight in weights.items())
    for name in weights:
        own = [seed for part, seed in tasks if part == name]
        assert own == list(range(own[0], own[0] + len(own))) and own[0] >= seeds.FIRST_TRAINING_SEED
    assert task_of(seeds.FIRST_VALIDATION_SEED + 5, weights)[1] >= seeds.FIRST_VALIDATION_SEED


def test_each_episode_is_the_one_that_its_environment_plays_alone(model, model_folder):
    config, params, key = runs.config(model_folder, env__mix=MIX), model.load_params(), jax.random.key(0)
    tasks = list(range(2_000_000, 2_000_004))
    groups = esopt.rollout(model, params, config, tasks, key, group_size=2, temperature=0)
    for seed, group in zip(tasks, groups, strict=True):
        name, own_seed = task_of(seed, config.env.weights)
        alone = {f"env.{field}": value for field, value in MIX[name].items() if field != "weight"}
        ((expected,),) = esopt.rollout(
            model, params, config, [own_seed], key, temperature=0, overrides=alone | {"env.mix": {}}
        )
        for episode in group:
            assert (episode.task_seed, episode.part) == (seed, name)
            assert (episode.tokens.tolist(), episode.total_reward) == (expected.tokens.tolist(), expected.total_reward)


def test_members_with_their_own_tasks_play_them_as_if_all_did(model, model_folder):
    config, key = runs.config(model_folder, env__mix=MIX), jax.random.key(0)
    population, own = esopt.perturb(model.load_params(), key, 0.5, config.es), [[0, 1], [1, 2], [2, 2], [3, 0]]
    with engines.open_env(config, "train") as env:
        engine = engines.build_engine(config, "train", env, model, 1)
        shared, played = (engine.run(population, tasks, key) for tasks in (range(4), own))
    assert len({episode.part for episode in shared[0]}) == 2
    for tasks, ours, every in zip(own, played, shared, strict=True):
        assert [episode.tokens.tolist() for episode in ours] == [every[task].tokens.tolist() for task in tasks]


@pytest.mark.parametrize(("size", "shapes"), [(32, {8, 16, 24, 32}), (10, {3, 6, 9, 10}), (1, {1})])
def test_however_many_members_play_a_part_it_compiles_at_most_four_shapes(size, shapes):
    whole = types.SimpleNamespace(size=size)
    padded = {count: Subset(whole, range(count)).padded(count) for count in range(1, size + 1)}
    assert set(padded.values()) == shapes and all(count <= room for count, room in padded.items())


@pytest.mark.parametrize(
    "method", [{}, {"algorithm": "grpo", "cope.weight": 0.1, "collapse.every": 1, "collapse.samples": 4}]
)
def test_a_run_reports_each_part_and_evaluates_it_as_alone(model_folder, tmp_path, method):
    config = runs.config(model_folder, env__mix=MIX, steps=1, tasks_per_step=4, **method)
    esopt.train(config, tmp_path / "run")
    start, step = runs.metrics(tmp_path / "run")
    assert step["train/env/letters/episodes"] == 3 * step["train/env/short/episodes"]
    assert step["train/env/short/reward"] == pytest.approx(0.1)
    alone = esopt.evaluate(runs.config(model_folder, env__name=LETTERS))
    assert {name: start[name.replace("/", "/env/letters/")] for name in alone} == alone
    assert start["eval/episodes"] == 8
    report = (tmp_path / "run" / "report.html").read_text()
    assert "eval/env/short/reward" in report and "on letters and short" in report
    assert not evaluation_config(None, tmp_path / "run", {"env.name": LETTERS}).env.mix
    assert esopt.evaluate(workdir=tmp_path / "run").items() <= step.items()


def test_a_part_without_success_leaves_the_whole_without_one(model, model_folder):
    groups = esopt.rollout(
        model, model.load_params(), runs.config(model_folder, env__mix=MIX), range(4), jax.random.key(0)
    )
    episodes = [episode for (episode,) in groups]
    assert "success" in trajectory.summarise(episodes)
    for episode in (episode for episode in episodes if episode.part == "short"):
        vars(episode).update(success=None, is_success_stated=False)
    assert {name for name in trajectory.summarise(episodes) if "success" in name} == {"env/letters/success"}


def test_a_question_that_one_file_holds_out_is_not_trained_on_from_another(model_folder, tmp_path):
    files = {"a": questions(tmp_path / "a.jsonl", range(10)), "b": questions(tmp_path / "b.jsonl", range(40))}
    mix = {name: {"train_file": file} for name, file in files.items()}
    config = runs.config(
        model_folder,
        env__name="qa",
        env__mix=mix | {"a": mix["a"] | {"eval_file": questions(tmp_path / "c.jsonl", range(10, 30))}},
    )
    with engines.open_env(config, "train") as training, engines.open_env(config, "eval") as evaluation:
        assert holding_out.keep_apart(config, training, evaluation)
        trained, held_out = (
            {
                opening.observation
                for pool in pools.values()
                for opening in pool.reset({n: n for n in range(40)}).values()
            }
            for pools in (training, evaluation)
        )
    assert len(trained) > 10 and not trained & held_out


def test_a_parts_file_is_checked_on_resuming_and_sent_to_a_tpu(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"env.mix.quiz.name": "qa", "env.mix.quiz.train_file": questions(tmp_path / "a.jsonl", range(10))}
    config = runs.config(model_folder, steps=1, **settings)
    esopt.train(config, "run")
    esopt.train(esopt.load_config(config, {"env.mix.quiz.timeout": 9}), "run")
    with pytest.raises(UserError, match=r"Cannot resume.*env\.mix was"):
        esopt.train(esopt.load_config(config, {"env.mix.quiz.weight": 9}), "run")
    questions(tmp_path / "a.jsonl", range(11))
    with pytest.raises(UserError, match=r"the contents of env\.mix\.quiz\.train_file \(.*a\.jsonl\) are not"):
        esopt.train(config, "run")
    with pytest.raises(UserError, match="may have been trained on"):
        esopt.evaluate(workdir="run")
    sent = bundle.plan(Job.parse(["train", "--workdir=gs://b/r", *runs.as_flags("qa", settings)]), [], "", 1, [])
    assert list(map(str, sent.files)) == ["a.jsonl"] and "--config.env.mix.quiz.train_file=a.jsonl" in sent.settings


def test_a_part_whose_only_task_fails_is_excluded_like_any_episode(model, model_folder, tmp_path):
    (tmp_path / "broken.py").write_text("class Broken:\n    def reset(self, *, seed):\n        raise KeyError")
    mix = {"letters": {"name": LETTERS}, "broken": {"name": f"{tmp_path}/broken.py:Broken"}}
    config = runs.config(model_folder, env__mix=mix, env__on_error="exclude")
    groups = esopt.rollout(model, model.load_params(), config, range(2), jax.random.key(0))
    assert {episode.part: bool(episode.error) for (episode,) in groups} == {"broken": True, "letters": False}
    with pytest.raises(UserError, match="All 4 episodes failed"):
        esopt.evaluate(config)


def test_another_environment_inherits_no_arguments_or_files_and_takes_python_values(tmp_path):
    mix = {"quiz": {"eval_file": tmp_path, "checker": ["exact"]}, "sums": {"name": envs.Letters}}
    config = esopt.load_config(
        "qa", {"env.train_file": "q.csv", "env.args.reasoning": True, "env.max_turns": 2, "env.mix": mix}
    )
    quiz, sums = config.env.parts.values()
    assert (quiz.train_file, quiz.args, quiz.eval_file, quiz.checker) == (
        "q.csv",
        {"reasoning": True},
        str(tmp_path),
        "1*exact",
    )
    assert (sums.train_file, sums.args, sums.max_turns, sums.name) == (None, {}, 2, "tests.support.envs:Letters")
    assert named_files(config) == [("env.train_file", "q.csv"), ("env.mix.quiz.eval_file", str(tmp_path))]


def test_a_sweep_refuses_an_axis_that_reaches_no_part(model_folder):
    settings = {"sweep.axis": "env.args.horizon", "sweep.horizons": (1, 2)}
    with pytest.raises(UserError, match=r"no part of env\.mix takes it"):
        plan.cells(runs.config(model_folder, env__mix=MIX, **settings))


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        ({"a": "sudoku"}, "env.mix must map plain names to fields"),
        ({"a": {"wieght": 2}}, "Did you mean weight"),
        ({"a": {"weight": 0}}, "env.mix.a.weight must be a number above 0"),
        ({"a": {"max_turns": "three"}}, "env.mix.a.max_turns must be a whole number"),
        ({"a": {"name": "lock"}}, "Only text environments can be mixed"),
        ({"a": {"name": "sudokuu"}}, "Did you mean sudoku"),
    ],
)
def test_a_wrong_mix_gets_one_message(model_folder, mix, message):
    with pytest.raises(UserError, match=message):
        esopt.evaluate(runs.config(model_folder, env__mix=mix))
