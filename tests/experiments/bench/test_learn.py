"""The suite of `esopt bench learn`, and its accounting."""

import itertools
import types

import pytest

import esopt
from esopt.experiments.bench import harness, learn, tasks


@pytest.mark.parametrize(
    ("make", "replies", "reward"),
    [
        (tasks.Smaller, lambda env: [f"Answer: {min(env._numbers)}"], 1),
        (tasks.Smaller, lambda env: [f"Answer: {max(env._numbers)}"], 0),
        (tasks.Commas, lambda env: [f"Answer: {', '.join(env._words[:3])}, and so on"], 0.75),
        (tasks.Owners, lambda env: [f"Answer: {name}." for name, _ in env._to_ask], 1),
        (tasks.Owners, lambda env: [f"Answer: {name} has" for name, _ in env._to_ask], 0),
        (tasks.Counting, lambda env: [f"Answer: {env._start + 1}, {env._start + 2} and 5"], 2 / 3),
    ],
)
def test_a_tasks_reward_and_that_its_splits_are_apart(make, replies, reward):
    env = make()
    env.reset(seed=0)
    assert sum(env.step(reply)[1] for reply in replies(env)) == reward
    trained, held_out = ({make(split).reset(seed=seed)[0] for seed in range(200)} for split in ("train", "eval"))
    assert len(held_out) > 10 and not trained & held_out


@pytest.mark.parametrize(
    ("name", "scores", "reached", "episodes"),
    [
        ("es", [0.7, 0.1, 0.8], True, 128),
        ("grpo", [0.7, 0.1, 0.8], True, 64),
        ("es", [0.1], False, 2048),
        ("es", [0.9], True, 0),
    ],
)
def test_a_run_ends_at_the_first_evaluation_on_target_or_gives_up(monkeypatch, name, scores, reached, episodes):
    readings = ({"success": score} for score in itertools.cycle(scores))
    side = types.SimpleNamespace(learner=lambda config: harness.Learner(lambda step: 32, lambda: next(readings)))
    monkeypatch.setattr(harness, "enter", lambda module: (side, "cpu"))
    result = learn._train(learn._SIDES[name], tasks.SUITE["running_total"], esopt.load_config("quickstart"))
    assert (result["reached"], result["episodes"]) == (reached, episodes)


def test_only_the_reporting_half_counts_in_the_ratio():
    episodes = {"running_total": 1, "owners": 200, "counting": 800}
    runs = {task: {"es": [{"episodes": 100}], "grpo": [{"episodes": count}]} for task, count in episodes.items()}
    assert learn._over_es(runs) == {"grpo": 4}


def test_an_unknown_name_gets_the_known_ones():
    with pytest.raises(esopt.UserError, match=r"--sides has no 'gpro'.*es_0_1"):
        learn.run(sides="es,gpro")
