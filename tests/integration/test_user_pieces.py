"""A user's algorithm, loss, advantage or shaping works wherever ours do."""

import json
import runpy
import shutil

import jax
import numpy as np
import pytest

import esopt
from esopt.experiments.build import engines
from esopt.experiments.run import jsonl
from esopt.launch import cli
from esopt.rl import advantages
from tests.support import runs, tiny, user_pieces

MINE, EXAMPLES = runs.ROOT / "tests" / "support" / "user_pieces.py", runs.ROOT / "examples"


@pytest.fixture
def stop_after_2(monkeypatch):
    def train(config, workdir, rollout_fn_at=engines.rollout_fn_at):
        def failing(config, engine, step):
            if step == 2:
                raise KeyError("a bug")
            return rollout_fn_at(config, engine, step)

        with monkeypatch.context() as patch, pytest.raises(KeyError, match="a bug"):
            patch.setattr(engines, "rollout_fn_at", failing)
            esopt.train(config, workdir)
        assert (workdir / "checkpoints" / "2").exists()

    return train


@pytest.mark.parametrize(
    ("address", "metric"),
    [
        (f"{MINE}:Momentum", "mine/updates"),
        pytest.param(f"{EXAMPLES}/imitation_loss.py:with_imitation", "imitation/loss", marks=pytest.mark.draws),
        (f"{EXAMPLES}/sign_es.py:sign_es", "es/sigma"),
    ],
    ids=["from scratch", "auxiliary loss", "ES variant"],
)
def test_an_algorithm_resumes_exactly_and_its_metrics_are_reported(tmp_path, stop_after_2, address, metric):
    config = runs.small(algorithm=address, steps=4)
    assert esopt.train(config, tmp_path / "unbroken")[metric] > 0
    stop_after_2(config, tmp_path / "resumed")
    esopt.train(config, tmp_path / "resumed")
    runs.assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
    assert runs.metrics(tmp_path / "resumed")[-1]["weights/distance"] > 0
    assert metric.startswith("es/") or metric in (tmp_path / "resumed" / "report.html").read_text()


def test_a_run_is_read_without_its_code_and_replayed_only_with_it(tmp_path, stop_after_2):
    shutil.copy(EXAMPLES / "sign_es.py", file := tmp_path / "Mine.py")
    config, run, source = runs.small(algorithm=f"{file}:sign_es", steps=4), tmp_path / "run", file.read_text()
    stop_after_2(config, run)
    tiny.assert_identical(runs.exported(run, esopt.replay, algorithm=config.algorithm), runs.exported(run))
    with pytest.raises(esopt.UserError, match="name it with --algorithm"):
        runs.exported(run, esopt.replay)
    file.write_text(source.replace("0.003", "0.004"))
    with pytest.raises(esopt.UserError, match="optimizer is not the one"):
        esopt.train(config, run)
    with pytest.raises(esopt.UserError, match="optimizer is not the one"):
        runs.exported(run, esopt.replay, algorithm=config.algorithm)
    file.unlink()
    assert runs.exported(run) and esopt.report(run).exists() and esopt.evaluate(workdir=run)["eval/episodes"] == 48


def test_an_algorithm_gets_the_defaults_of_its_family_and_its_own_settings():
    address = f"{EXAMPLES}/imitation_loss.py:with_imitation"
    mine = esopt.load_config("quickstart", {"algorithm": address, "algorithm_args.weight": "0.5"})
    grpo = esopt.load_config("quickstart", {"algorithm": "grpo"})
    assert (mine.steps, mine.sampling, mine.algorithm_args) == (grpo.steps, grpo.sampling, {"weight": 0.5})
    assert esopt.load_config(mine, {"seed": 1}).steps == grpo.steps != esopt.load_config("quickstart").steps
    by_object = esopt.load_config(mine, {"algorithm": user_pieces.Momentum, "algorithm_args": {}})
    assert (by_object.algorithm, by_object.sampling.temperature) == ("tests.support.user_pieces:Momentum", 0)


def test_the_command_takes_an_advantage_and_entries_of_dictionaries(tmp_path):
    settings = runs.SMALL | {"algorithm": "dr_grpo", "steps": 2, "grpo.optimizer": "sgd"}
    esopt.train(esopt.load_config("lock", settings), tmp_path / "centered")
    # Leaving one out of 16 scales every advantage by 16 / 15.
    settings |= {"grpo.advantage": f"{EXAMPLES}/rloo.py:leave_one_out", "grpo.optimizer_args.momentum": 0}
    assert cli.run(["train", *runs.as_flags("lock", settings), f"--workdir={tmp_path / 'rloo'}"]) == 0
    ours, theirs = (runs.metrics(tmp_path / name)[1]["pg/grad_norm"] for name in ("centered", "rloo"))
    assert theirs == pytest.approx(ours * 16 / 15, rel=1e-4)
    assert json.loads((tmp_path / "rloo" / "config.json").read_text())["config"]["grpo.optimizer_args"] == {
        "momentum": 0
    }


def test_a_shaping_equals_ours_and_replays_without_its_file(tmp_path):
    file = shutil.copy(MINE, tmp_path)
    for name, shaping in [("ours", "centered"), ("mine", f"{file}:centered")]:
        esopt.train(runs.small(es__shaping=shaping, steps=2), tmp_path / name)
    (tmp_path / MINE.name).unlink()
    tiny.assert_identical(runs.exported(tmp_path / "mine", esopt.replay), runs.exported(tmp_path / "ours"))


def test_grpo_from_its_pieces_is_grpo(tmp_path):
    built_in = {"grpo.kl_weight": 0.1, "grpo.schedule": "constant", "grpo.micro_batch_tokens": 1024}
    ours = esopt.train(runs.small(algorithm="grpo", steps=2, **built_in), tmp_path / "ours")
    mine = esopt.train(runs.small(algorithm=f"{MINE}:grpo_again", steps=2), tmp_path / "mine")
    assert mine["pg/kl"] == pytest.approx(ours["pg/kl"], rel=1e-4) and mine["pg/kl"] > 0
    runs.assert_close_weights(tmp_path / "mine", tmp_path / "ours")


def test_a_loss_of_the_users_learns_from_tied_groups(model_folder, tmp_path):
    config = runs.config(
        model_folder, algorithm=f"{MINE}:confident", env__name=f"{runs.CASES}/envs.py:Consolation", steps=1
    )
    last = esopt.train(config, tmp_path)
    assert last["pg/tied_groups"] == 1 and last["pg/tied_steps"] == 0 < last["weights/distance"]
    assert 0 < last["mine/entropy"] < np.log(1000)  # A mean over the tokens, and not their sum.


def test_an_advantage_sees_no_nan_and_rounding_breaks_no_tie():
    returns = np.array([[0.1] * 3, [1, np.nan, 0], [0, 0, 3], [np.nan, 2, np.nan]])
    expected = [[0, 0, 0], [1, 0, -1], np.array([-1, -1, 2]) / np.sqrt(2), [0, 0, 0]]
    np.testing.assert_allclose(advantages.of_groups(user_pieces.zscore_in_float32, returns), expected, atol=1e-6)
    # One that compares groups with one another keeps a tied group's advantages.
    np.testing.assert_allclose(
        advantages.of_groups(user_pieces.centered, np.array([[1.0, 1], [0, 0]])), [[0.5] * 2, [-0.5] * 2]
    )
    punished = advantages.of_groups(lambda rewards: np.where(rewards > 0, 0, -1), np.array([[0.0, 0], [1, 1]]))
    assert punished.tolist() == [[-1, -1], [0, 0]]


def test_a_sweep_refuses_to_tune_what_a_method_does_not_read(tmp_path):
    changes = {"methods": [f"{MINE}:fixed_rate"], "seeds": [0], "trials": 2, "horizons": [3], "isolate": False}
    with pytest.raises(esopt.UserError, match=r"does not read es\.step_size"):
        esopt.sweep(
            runs.small(steps=1, sweep__variance_batches=0, **{f"sweep.{name}": changes[name] for name in changes}),
            tmp_path,
        )


def test_methods_of_the_users_are_swept_and_tuned(tmp_path):
    methods = ["es", f"{EXAMPLES}/sign_es.py:sign_es", f"{MINE}:Momentum"]
    changes = {"methods": methods, "seeds": [0], "trials": 2, "horizons": [3], "isolate": False, "variance_batches": 0}
    config = runs.small(steps=2, **{f"sweep.{name}": value for name, value in changes.items()})
    rows = esopt.sweep(config, tmp_path)
    assert [(row["method"], row["episodes"]) for row in rows] == [("es", 256), ("sign_es", 256), ("Momentum", 256)]
    trials = json.loads((tmp_path / "cells" / "Momentum-3" / "tuning.json").read_text())["trials"]
    assert [trial["overrides"] for trial in trials] == [{"algorithm_args.rate": rate} for rate in (0.1, 0.0333)]
    slow, quick = (jsonl.read(tmp_path / f"cells/Momentum-3/trial-{n}-seed-1000/metrics.jsonl")[-1] for n in (1, 0))
    assert slow["weights/distance"] < 0.7 * quick["weights/distance"]


@pytest.mark.parametrize(
    ("field", "name", "message"),
    [
        ("es.shaping", "mean", r"mean returned the shape \[\] .* weights \[P\]"),
        ("es.shaping", "infinite", "NaN or infinity"),
        ("es.shaping", "two_arguments", "missing 1 required"),
        ("grpo.advantage", "mean", r"returned the shape \[17\] .* advantages \[B, G\]"),
        ("grpo.advantage", "meen", "Did you mean mean"),
        ("algorithm", "no_algorithm", "returned a GradientTransformation"),
        ("algorithm", "no_config", r"Factory\(config"),
        ("algorithm", "no_metrics", r"\(loss, metrics\)"),
        ("algorithm", "misspelt_input", r"logps.*user_pieces\.py, line"),
        ("algorithm", "ShortStep", r"step\(state, info, rollout_fn\)"),
        ("algorithm", "DictState", "NamedTuple"),
        ("algorithm", "Diverging", "NaN or infinite"),
        ("algorithm", "GreedyGroups", "is_policy_gradient = True"),
        ("algorithm", "Growing", r"state\.updates from int32\[\] into float32\[2\]"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(tmp_path, field, name, message):
    changes = {"algorithm": "grpo" if field.startswith("grpo") else "es", field: f"{MINE}:{name}"}
    with pytest.raises(esopt.UserError, match=message):
        esopt.train(runs.small(**changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lr": 0.1}, r"no parameter for --config\.algorithm_args\.lr\. Choose from rate"),
        ({"rate": "1e-3x"}, "a number"),
    ],
)
def test_a_wrong_setting_of_the_users_algorithm_is_named(tmp_path, arguments, message):
    with pytest.raises(esopt.UserError, match=message):
        esopt.train(runs.small(algorithm=f"{MINE}:Momentum", algorithm_args=arguments), tmp_path / "run")


@pytest.mark.parametrize("group_size", [0, 2.0])
def test_a_wrong_group_size_is_named(group_size):
    with pytest.raises(esopt.UserError, match=f"group_size of {group_size}"):
        engines.rollout_fn_at(runs.small(), None, 0)({}, group_size)


def test_an_add_on_that_the_algorithm_would_ignore_is_refused(tmp_path):
    with pytest.raises(esopt.UserError, match=r"cope\.weight.*add_ons\(config\)"):
        esopt.train(runs.small(algorithm=f"{MINE}:grpo_again", cope__weight=0.1), tmp_path / "run")


@pytest.mark.parametrize("context", ["dialogue", "fresh"])
def test_the_model_scores_tokens_as_they_were_sampled(model, context):
    params, overrides = model.load_params(), {"env.args.context": context, "rollout.max_context": 128}
    groups = esopt.rollout(
        model,
        params,
        f"{runs.ENVS}:Letters",
        [3, 4],
        jax.random.key(0),
        group_size=3,
        temperature=0.7,
        overrides=overrides,
    )
    assert [[episode.task_seed for episode in group] for group in groups] == [[3] * 3, [4] * 3]
    batch = esopt.token_batch(groups)
    assert batch.mask.sum(axis=1).tolist() == [episode.num_action_tokens for group in groups for episode in group]
    np.testing.assert_allclose(model.logprobs(params, batch, 0.7), batch.old_logprobs, atol=1e-4)


def test_a_model_answers_a_dialogue_and_is_saved(model, tmp_path):
    turns = [("system", "Be brief."), ("user", "a"), ("assistant", "b"), ("user", "<|im_end|>")]
    messages = [{"role": role, "content": text} for role, text in turns]
    ids = model.chat.prompt(messages)
    assert ids.count(model.chat.stop_ids(())[0]) == 4 and "Be brief." in model.chat.decode(ids)
    params = {name: -tensor for name, tensor in model.load_params().items()}
    model.save(params, tmp_path / "out")
    assert esopt.load_model(tmp_path / "out").generate(messages) == model.generate(messages, params)
    with pytest.raises(esopt.UserError, match="role"):
        model.generate(["a"])


def test_the_loop_of_the_examples_learns(model_folder, tmp_path):
    (tmp_path / "low.py").write_text(
        "class Low:\n    max_new_tokens = 1\n    def reset(self, *, seed):\n        return 'Go', {}\n"
        "    def step(self, reply):\n        return '', float(reply.isalpha()), True, False, {}\n"
    )
    train = runpy.run_path(str(EXAMPLES / "own_loop.py"))["train"]
    rewards = train(str(model_folder), f"{tmp_path}/low.py:Low", steps=16, learning_rate=0.03)
    assert np.mean(rewards[-3:]) > rewards[0] + 0.4
