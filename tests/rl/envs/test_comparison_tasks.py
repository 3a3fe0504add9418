"""The tasks on which the presets compare methods on a language model."""

import re

import pytest

from esopt.core.errors import UserError
from esopt.rl.envs.text.route import Route
from esopt.rl.envs.text.stories import Stories
from esopt.rl.envs.text.word_problems import WordProblems


@pytest.mark.parametrize(("wrong", "reward"), [((), 1), ((0,), 2 / 3), ((1, 2), 1 / 3)])
def test_only_the_first_number_of_each_story_counts_and_only_at_the_end(wrong, reward):
    env = Stories(horizon=20, decisions=3)
    (asked, _), results = env.reset(seed=1), []
    for turn in range(3):
        least, *_, most = sorted(re.findall("[0-9]", asked))
        first, later = (most, least) if turn in wrong else (least, most)
        asked, *result = env.step(f"{env.reply_prefix}{first} cats, and then {later}")
        results.append(result)
    assert results == [[0, False, False, {}]] * 2 + [[reward, True, False, {"success": not wrong}]]
    assert env.max_new_tokens == 21


def test_a_route_pays_only_when_it_is_followed_to_its_end():
    env = Route(horizon=3)
    stops = re.match(r"Your route: (.*?)\.", env.reset(seed=0)[0])[1].split(", ")
    assert [env.step(f"I go to the {stop}")[1:3] for stop in stops] == [(0, False), (0, False), (1, True)]
    env.reset(seed=0)
    assert env.step("I go to the moon")[1:] == (0, True, False, {"success": False})


def test_a_word_problem_pays_for_the_number_and_a_little_for_the_format():
    env, kinds = WordProblems(), set()
    for seed in range(20):
        question = env.reset(seed=seed)[0][-1]["content"]
        one, other = map(int, re.findall("[0-9]+", question))
        kinds.add(kind := re.search("gets|loses|boxes", question)[0])
        right = {"gets": one + other, "loses": one - other, "boxes": one * other}[kind]
        replies = [f"x</think><answer>{right}</answer", f"{right}</think><answer>{right}0</answer", f"<answer>{right}"]
        assert [env.step(f"<think>{reply}")[1] for reply in replies] == [1, 0.1, 0]
    assert len(kinds) == 3


@pytest.mark.parametrize("make", [lambda split: Stories(split, decisions=1), Route, WordProblems])
def test_evaluation_tasks_never_come_up_in_training(make):
    train, held_out = ({str(make(split).reset(seed=seed)[0]) for seed in range(1000)} for split in ("train", "eval"))
    assert len(held_out) > 100 and not train & held_out
    with pytest.raises(UserError, match="split must be"):
        make("test")
