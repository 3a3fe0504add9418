"""Sokoban, FrozenLake, Countdown and the device's skills."""

import collections
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from esopt.core.errors import UserError
from esopt.rl.envs.device import grids_small, skills
from esopt.rl.envs.device_protocol import CheckedEnv, Sizes
from esopt.rl.envs.skills.skill_reads import ROLES
from esopt.rl.envs.text import countdown, frozen_lake, grids, sokoban

MOVES = list(grids.MOVES.values())


def on_device(env, actions):
    """Outcomes [tasks, turns] of the first tasks, under `actions` [tasks, turns]; and the first observations."""
    checked = CheckedEnv(env, Sizes(vocab_size=env.vocab_size, max_turns=env.max_turns))

    def play(seed, actions):
        state, first = checked.reset(seed)
        return jax.lax.scan(checked.step, state, actions)[1], first

    return jax.device_get(jax.jit(jax.vmap(play))(np.arange(len(actions), dtype=np.uint32), actions))


@pytest.mark.parametrize(
    ("text", "device", "settings"),
    [
        (sokoban.Sokoban, grids_small.SmallSokoban, {}),
        (sokoban.Sokoban, grids_small.SmallSokoban, {"size": 7, "boxes": 2}),
        (frozen_lake.FrozenLake, grids_small.SmallFrozenLake, {"ice": 0.7}),
    ],
)
def test_the_device_plays_the_same_game_as_the_text(text, device, settings):
    actions, game = np.random.default_rng(0).integers(4, size=(64, 60)), text(**settings)
    env = device(tasks=64, **settings)
    (outcomes, firsts), ends = on_device(env, actions), set()
    assert outcomes.observation[..., 1:].max() < env.num_tags
    for seed, episode in enumerate(actions):
        game.reset(seed=seed)
        for turn, action in enumerate(episode):
            reward, done, success = game.move(MOVES[action])
            assert [part[seed, turn] for part in outcomes[1:4]] == [pytest.approx(reward), done, success]
            player = (game.room if text is sokoban.Sokoban else game.lake).player
            assert f"you {player}" in env.spell(outcomes.observation[seed, turn])
            ends.add((round(reward, 1), done))
            if done:
                break
    assert len(ends) >= (4 if "boxes" in settings else 2 + (text is frozen_lake.FrozenLake)) - ("boxes" in settings)
    assert env.spell(firsts[0]).count("\n") == settings.get("size", 6 if text is sokoban.Sokoban else 4)


def test_sokobans_rules():
    game = sokoban.Sokoban()
    floor = tuple((1, column) for column in range(1, 6))
    game.room = sokoban.Room(floor, ((1, 3), (1, 5)), ((1, 2), (1, 5)), (1, 1))
    assert [game.move(grids.MOVES[name])[0] for name in ("left", "right")] == pytest.approx([-0.1, 10.9])
    assert [game.move(grids.MOVES["right"])[0] for _ in range(2)] == pytest.approx([-1.1, -0.1])  # Off, then blocked.
    assert game.view().splitlines()[1] == "#__+X*"
    game.move(grids.MOVES["left"])
    assert game.room.boxes == ((1, 4), (1, 5))


@pytest.mark.parametrize(("game", "field"), [(sokoban.Sokoban, "room"), (frozen_lake.FrozenLake, "lake")])
def test_every_task_is_solvable_in_time_and_held_out(game, field):
    def tasks(split):
        env = game(split, horizon=2)
        return {env.reset(seed=seed) and getattr(env, field) for seed in range(150)}

    def solves(task, moves):
        setattr(env, field, task)
        return next((success for _, done, success in map(env.move, moves) if done), False)

    env, training, held_out = game(), tasks("train"), tasks("eval")
    env.reset(seed=0)
    assert len(held_out) > 100 and training.isdisjoint(held_out)
    assert all(any(solves(task, moves) for moves in itertools.product(MOVES, repeat=4)) for task in held_out)


@pytest.mark.parametrize(
    ("reply", "reward", "player"),
    [
        ("<think>not <answer>Up</answer></think><answer> right|| DOWN || Down</answer>", 0, (1, 1)),
        ("<answer>Jump || Down", -0.1, (1, 0)),
        ("<think>Right", -0.1, (0, 0)),
        ("<answer>Up</answer>", 0, (0, 0)),
    ],
)
def test_a_turn_of_text(reply, reward, player):
    game = frozen_lake.FrozenLake()
    game.reset(seed=0)
    game.lake = frozen_lake.Lake((), (3, 3), (0, 0))
    assert game.step(reply)[1] == reward and game.lake.player == player


def test_slips_go_evenly_to_the_sides():
    game, env, places = frozen_lake.FrozenLake(slip=0.2), grids_small.SmallFrozenLake(slip=0.2, tasks=1), []
    for seed in range(2000):
        game.reset(seed=seed)
        game.lake = frozen_lake.Lake((), (3, 3), (1, 1))
        game.move(grids.MOVES["down"])
        places.append(game.lake.player)

    def step(seed):
        return env.step(env.reset(seed)[0]._replace(player=np.ones(2, int)), 1)[0].player

    for positions in (places, map(tuple, jax.jit(jax.vmap(step))(np.arange(2000)).tolist())):
        assert collections.Counter(positions) == pytest.approx({(2, 1): 1600, (1, 0): 200, (1, 2): 200}, abs=60)


@pytest.mark.parametrize(
    ("answer", "reward"),
    [
        ("(3 + 3) * 2", 1),
        ("2 \u00d7 (3+3) = 12", 1),
        ("-2 * (-3 - 3)", 1),
        ("3 + 3 + 2", 0.1),
        ("2 / (3 - 3)", 0.1),
        ("3 ** 2 + 3", 0.1),
        ("len('a') * 2 * (3 + 3)", 0.1),
        ("(" * 5000 + "2 * (3 + 3)" + ")" * 5000, 0.1),
        ("12", 0),
        ("(3 + 3) * 2 * 1", 0),
        ("9" * 5000, 0),
        ("", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_countdowns_reward(answer, reward):
    env = countdown.Countdown()
    env.numbers, env.target = (2, 3, 3), 12
    assert env.step(f"<think>12</think><answer>{answer}</answer>")[1:] == (
        reward,
        True,
        False,
        {"success": reward == 1},
    )


def test_countdown_is_exact_and_solvable():
    assert countdown.value("8 / (3 - 8 / 3)") == 24 and countdown.value("()") is countdown.value("2 3") is None
    env = countdown.Countdown(horizon=4)
    for seed in range(30):
        env.reset(seed=seed)
        sums = ("".join(map("{}{}".format, signs, env.numbers)) for signs in itertools.product("+-", repeat=4))
        assert any(env.step(f"<answer>{expression}")[1] == 1 for expression in sums)


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (sokoban.Sokoban, {"size": 3}, "size in env.args must be a whole number from 5 to 10"),
        (frozen_lake.FrozenLake, {"slip": "high"}, "slip in env.args must be a number"),
        (skills.Skills, {"horizon": 0}, "env.horizon must be"),
        (grids_small.SmallSokoban, {"boxes": 3, "horizon": 1}, "no solvable task"),
    ],
)
def test_bad_settings(make, settings, message):
    with pytest.raises(UserError, match=message):
        make(**settings)


def test_only_the_oracles_body_solves_a_task_and_only_a_read_shows_it():
    env, rng = skills.Skills(horizon=5), random.Random(0)
    reset, step, skill_read = map(jax.jit, (env.reset, env.step, env.skill_read))

    def attempt(state, letters, slip=False):
        for action in (4, *(6 + letter for letter in letters)):
            read, (state, seen, *_) = skill_read(state, action), step(state, action)
        body, done, turn = skills._TAGS.features(np.array(seen[0])), False, 0
        while not done:
            case, turn = skills._TAGS.features(np.array(seen[0]))["case"], turn + 1
            state, seen, reward, done, _ = step(state, body.get(f"key_{case}", 5) + (slip and turn == 3))
            assert "key_0" not in skills._TAGS.features(np.array(seen[0]))
        return ROLES[read[0]], bool(reward)

    oracle_places = set()
    for seed in rng.sample(range(1000), 5):
        state, first = reset(seed)
        *slate, task = map(skills._TAGS.features, np.array(first))
        assert not any("key_0" in token for token in (*slate, task))
        names = [(entry["first_letter"], entry["second_letter"]) for entry in slate]
        results = [attempt(state, name) for name in names]
        roles = collections.Counter(role for role, _ in results)
        assert roles == {"oracle": 1, "misleading": 5, "relevant": 5, "irrelevant": 5}
        for place, (entry, (role, solved)) in enumerate(zip(slate, results, strict=True)):
            assert (entry["topic"] == task["task_topic"]) == (role in ("oracle", "misleading"))
            if role in ("oracle", "misleading"):
                assert solved == (role == "oracle") == (entry["scope"] == task["task_scope"])
            if role == "oracle":
                assert attempt(state, names[place], slip=True) == ("oracle", False)
                oracle_places.add(place)
        unlisted = next(name for name in itertools.product(range(5), repeat=2) if name not in names)
        assert attempt(state, unlisted)[0] == attempt(state, (-3, 1))[0] == "unadvertised"
    assert len(oracle_places) > 1


@pytest.mark.parametrize(("luck", "best", "worst"), [(0, 1, 0), (0.8, 0.6, 0.4)])
def test_only_the_checked_keys_and_luck_decide_a_long_episode(luck, best, worst):
    env = skills.Skills(horizon=12, checked=3, luck=luck)

    def play(seed, key, slips):
        def take_turn(state, key):
            action = (env.demonstrate(state, key, False) + (slips & (state.steps == 2))) % env.vocab_size
            action = jnp.where(state.steps < 3, action, jax.random.randint(key, (), 0, env.vocab_size))
            state, _, reward, done, _ = env.step(state, action)
            return state, (reward, done)

        return jax.lax.scan(take_turn, env.reset(seed)[0], jax.random.split(key, 3 + 12))[1]

    keys, play_all = jax.random.split(jax.random.key(0), 2000), jax.jit(jax.vmap(play, (None, 0, None)))
    for slips, success in [(False, best), (True, worst)]:
        rewards, done = play_all(np.uint32(7), keys, slips)  # One task, so luck must differ within a group.
        assert done[:, -1].all() and not done[:, :-1].any() and not rewards[:, :-1].any()
        assert rewards[:, -1].mean() == pytest.approx(success, abs=0.04 * luck / 0.8)
