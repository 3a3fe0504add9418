"""The tasks on which the presets compare methods on a language model."""

import json
import re

import pytest

import esopt
from esopt.core import user_code
from esopt.core.errors import UserError
from esopt.experiments.build import engines
from esopt.rl.envs import registry
from esopt.rl.envs.text.route import Route
from esopt.rl.envs.text.stories import Stories
from esopt.rl.envs.text.word_problems import WordProblems
from tests.support import runs

DEPOT = runs.ROOT / "examples" / "depot" / "task.py"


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


def test_the_depot_pays_for_the_oracles_doors_and_is_worded_as_its_demonstrations():
    demonstration = user_code.load(f"{DEPOT}:demonstration")(0)
    _, asked, _, shown, _ = (message["content"] for message in demonstration["messages"])
    rewards, goods_of = {}, {"train": set(), "eval": set()}
    for split, seen in goods_of.items():
        with engines.open_env(esopt.load_config(DEPOT), split) as pool:
            for seed in range(24):
                opening = pool.reset({0: seed})[0]
                assert sorted(opening.observation.splitlines()[:-1]) == sorted(asked.splitlines()[:-1])
                assert json.dumps(opening.tools, sort_keys=True) == json.dumps(demonstration["tools"], sort_keys=True)
                seen.add(goods := re.search(r"sends (\w+)", opening.observation)[1])
                for path in DEPOT.parent.glob("skills/*/SKILL.md"):
                    for door in re.findall(f"{goods}: door (.)", path.read_text()):
                        call = {"name": "read_skill", "arguments": {"name": path.parent.name}}
                        pool.reset({0: seed})
                        read = pool.step({0: f"<tool_call>{json.dumps(call)}</tool_call>"})[0]
                        assert read.reads[0].role == (
                            "oracle" if call["arguments"]["name"].endswith("night") else "misleading"
                        )
                        assert read.observation[0]["content"].splitlines()[-1] == shown.splitlines()[-1]
                        reward = pool.step({0: f"Door {door}."})[0].reward
                        rewards.setdefault((split, path.parent.name), []).append(reward)
    for (split, skill), earned in rewards.items():
        assert sum(earned) / len(earned) == skill.endswith("night") * {"train": 0.5, "eval": 1}[split]
    assert len(rewards) == 12 and not goods_of["train"] & goods_of["eval"]


@pytest.mark.parametrize(("spelt", "dials"), [("true", 16), ("True", 16), ("false", 4), ("False", 4)])
def test_a_switch_of_an_environment_is_never_left_as_text(spelt, dials):
    def make(text):
        return registry.factory(esopt.load_config("lock", {"env.args.distinct": text}).env, "train")()

    assert make(spelt).num_tags == dials + 1
    with pytest.raises(UserError, match="must be true or false, not 'no'"):
        make("no")


@pytest.mark.parametrize("annotation", ["bool", "'bool'"])
def test_nor_is_that_of_a_users_environment(tmp_path, annotation):
    (tmp_path / "mine.py").write_text(f"def make(horizon=1, hard: {annotation} = False): ...")
    config = esopt.load_config("quickstart", {"env.name": f"{tmp_path}/mine.py:make", "env.args.hard": "no"})
    with pytest.raises(UserError, match="must be true or false, not 'no'"):
        registry.factory(config.env, "train")
