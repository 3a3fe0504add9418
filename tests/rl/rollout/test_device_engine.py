import dataclasses
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from esopt.config import ESConfig
from esopt.core.errors import UserError
from esopt.models import logprobs, small
from esopt.models.architecture import read_architecture
from esopt.models.config import SamplingConfig, SmallConfig
from esopt.models.sampler import buckets
from esopt.population import NoisyPopulation
from esopt.rl import trajectory
from esopt.rl.config import EnvConfig
from esopt.rl.envs import device_protocol
from esopt.rl.envs.device.lock import Lock
from esopt.rl.envs.device.sudoku_small import SmallSudoku
from esopt.rl.envs.text import sudoku_grids
from esopt.rl.envs.text.sudoku import Sudoku
from esopt.rl.policy_gradient import packing
from esopt.rl.rollout.device_engine import DeviceEngine
from esopt.rl.rollout.engine import Unperturbed
from tests.support import tiny
from tests.support.runs import DEVICE_ENVS

KEY, SEEDS = jax.random.key(0), [3, 5, 10, 8, 21]


def engine_and_params(name, heads=3, **env):
    config = EnvConfig(name=name, **env)
    checked = device_protocol.load(config, "train")
    description = small.describe(SmallConfig(width=12, heads=heads), checked.sizes.vocab_size, checked.sizes.num_tags)
    architecture = read_architecture(description, "small")
    params = small.random_params(architecture, 0)
    params["lm_head.weight"] *= 10
    return DeviceEngine(architecture, SamplingConfig(temperature=0.8), checked, config, 64, 1), params


def noisy(params, rank=1):
    return NoisyPopulation(params, dict.fromkeys(params, 1.0), KEY, 0.1, ESConfig(population=4, rank=rank))


@pytest.mark.parametrize(
    ("name", "heads", "rank"),
    [
        (f"{DEVICE_ENVS}:Echo", 3, 1),
        (f"{DEVICE_ENVS}:Echo", 3, 0),
        ("sudoku_small", 3, 1),
        (f"{DEVICE_ENVS}:Echo", 0, 1),
    ],
)
def test_the_scan_equals_a_turn_by_turn_loop_with_the_slow_decoder(name, heads, rank):
    engine, params = engine_and_params(name, heads, horizon=3)
    population, reset, step = noisy(params, rank), jax.jit(engine.env.reset), jax.jit(engine.env.step)
    for member, episodes in enumerate(engine.run(population, SEEDS, KEY, rollouts=2)):
        member_params = tiny.member_params(population.weights(np.array([member])), 0)
        assert [episode.task_seed for episode in episodes] == np.repeat(SEEDS, 2).tolist()
        for episode in episodes:
            state, observation = reset(np.uint32(episode.task_seed))
            tagged, turns, rewards, logprobs = [], [], [], []
            for turn, action in enumerate(episode.tokens[episode.action_mask]):
                tagged += [token for token in observation.tolist() if token[0] >= 0]
                ids, tags = np.split(np.array(tagged), [1], axis=1)
                logits = tiny.slow_logits(engine.architecture, member_params, ids[:, 0], tags)[-1]
                logprobs.append(scipy.special.log_softmax(logits / 0.8)[action])
                tagged.append([action, *tagged[-1][1:]])
                turns += [turn] * (len(tagged) - len(turns))
                state, (observation, reward, done, success, _) = step(state, action)
                rewards.append(float(reward))
                assert done == (turn == len(episode.rewards) - 1)
            assert np.column_stack([episode.tokens, episode.tags]).tolist() == tagged
            assert (episode.rewards.tolist(), episode.turns.tolist(), episode.success) == (rewards, turns, success)
            np.testing.assert_allclose(episode.logprobs[episode.action_mask], logprobs, atol=1e-4)


def test_a_cache_that_is_read_in_spans_gives_the_slow_decoders_logprobs():
    engine, params = engine_and_params("skills", horizon=90, args={"checked": 3})
    ((episode, *_),) = engine.run(Unperturbed(params), SEEDS, KEY)
    rows = scipy.special.log_softmax(
        tiny.slow_logits(engine.architecture, params, episode.tokens, episode.tags) / 0.8, 1
    )
    actions = np.flatnonzero(episode.action_mask)
    assert engine.env.tokens > 2 * buckets.CPU.span and buckets.CPU.span < len(episode.tokens) < 120
    np.testing.assert_allclose(episode.logprobs[actions], rows[actions - 1, episode.tokens[actions]], atol=1e-4)
    shown = [text for text in episode.observations if text]
    assert len(episode.observations) == len(actions) > 80 > len(shown) and shown[-1] == "any key?"


def test_without_heads_the_trainer_scores_what_was_sampled_and_only_the_dial_matters():
    engine, params = engine_and_params("lock", heads=0, horizon=9, args={"skills": 1, "distinct": True})
    (episodes,) = engine.run(Unperturbed(params), SEEDS, KEY, rollouts=2)
    batch = packing.token_batch([episodes])
    hidden = logprobs.hidden_states(engine.architecture, params, batch.sequences, remat=False)
    scored = logprobs.score(engine.architecture, engine.sampling, params, hidden, batch.sequences).logprobs
    np.testing.assert_allclose(scored.ravel()[batch.index[batch.mask]], batch.old_logprobs[batch.mask], atol=1e-5)
    by_choice = {}
    for episode in episodes:
        assert np.bincount(episode.tags[episode.action_mask, 0]).tolist() == [1, 1, 1, 1, 9]
        for place in np.flatnonzero(episode.action_mask):
            first = by_choice.setdefault((episode.tags[place, 0], episode.tokens[place]), episode.logprobs[place])
            assert episode.logprobs[place] == pytest.approx(first, abs=1e-5)


def test_chunks_and_task_order_change_nothing_and_rollouts_differ():
    engine, params = engine_and_params(f"{DEVICE_ENVS}:Echo", horizon=3)

    def tokens(engine, seeds):
        played = engine.run(noisy(params), seeds, KEY, rollouts=2)
        return np.array([[str(episode.tokens) for episode in member] for member in played]).reshape(4, -1, 2)

    whole = tokens(engine, SEEDS)
    assert (whole == tokens(dataclasses.replace(engine, chunk_size=6), SEEDS)).all()
    assert (whole == tokens(engine, SEEDS[::-1])[:, ::-1]).all()
    assert (whole[..., 0] != whole[..., 1]).any()
    places = np.array([[0, 1, 2], [2, 1, 0], [1, 1, 2], [2, 0, 0]])
    for chunk_size in (4, 18):
        own = tokens(dataclasses.replace(engine, chunk_size=chunk_size), np.take(SEEDS, places).tolist())
        assert (own == np.take_along_axis(whole, places[..., None], axis=1)).all()


def test_the_turn_limit_is_a_counted_truncation():
    engine, params = engine_and_params(f"{DEVICE_ENVS}:Echo", max_turns=1)
    (episodes,) = engine.run(Unperturbed(params), [0, 4, 8], KEY)
    assert [episode.outcome for episode in episodes] == ["terminated", "turn_limit", "turn_limit"]
    assert episodes[0].observations == ("3 0",) and len(episodes[0].replies) == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("branch", r"TracerBoolConversionError.*device_envs\.py, line \d+.*pure JAX"),
        ("state", "keeps its shapes"),
        ("short", "done, success"),
        ("float", "must be integers"),
        ("range", "out of range"),
        ("nan", r"task with seed \d+.*not a finite number"),
    ],
)
def test_a_faulty_environment_is_named(fault, message):
    with pytest.raises(UserError, match=message) as raised:
        engine, params = engine_and_params(f"{DEVICE_ENVS}:Faulty", args={"fault": fault})
        engine.run(Unperturbed(params), SEEDS, KEY)
    assert "\n" not in str(raised.value)


def test_a_failing_spell_is_named():
    engine, params = engine_and_params(f"{DEVICE_ENVS}:Misspelt")
    with pytest.raises(UserError, match=r"spell of.*line \d+"):
        engine.run(Unperturbed(params), SEEDS, KEY)


def test_a_reward_that_is_not_finite_can_be_excluded():
    engine, params = engine_and_params(f"{DEVICE_ENVS}:Faulty", args={"fault": "nan"}, on_error="exclude")
    summary = trajectory.summarise(engine.run(Unperturbed(params), [0, 1, 2, 3], KEY)[0])
    assert summary["env_errors"] == 1 and np.isfinite(summary["reward"])


def play(env, seed, choose):
    step, (state, _) = jax.jit(env.step), env.reset(np.uint32(seed))
    rewards = []
    for turn in range(env.max_turns):
        state, _, reward, done, success = step(state, jnp.int32(choose(state, turn)))
        rewards.append(float(reward))
        if done:
            return state, rewards, bool(success)
    raise AssertionError("The episode did not end.")


def test_generated_puzzles_are_valid_and_vary():
    states, _ = jax.vmap(SmallSudoku(horizon=10).reset)(np.arange(50, dtype=np.uint32))
    assert all(map(sudoku_grids.is_solved, states.solution.tolist()))
    assert ((states.board == 0).sum(axis=1) == 10).all() and ((states.board == states.solution).sum(axis=1) == 71).all()
    assert len(set(map(tuple, states.solution.tolist()))) == 50


@pytest.mark.parametrize("pick_cell", [False, True])
def test_only_a_solved_sudoku_pays_and_only_at_its_end(pick_cell):
    env, turns = SmallSudoku(horizon=4, pick_cell=pick_cell), 12 if pick_cell else 4
    assert play(env, 1, lambda state, _: env.demonstrate(state, KEY, False))[1:] == ([0] * (turns - 1) + [1], True)

    def one_slip(state, turn):
        right = env.demonstrate(state, KEY, False)
        return right % 9 + 1 if turn == 2 else right

    assert play(env, 1, one_slip)[1:] == ([0] * turns, False)


def test_picking_the_cell_follows_the_rules_of_the_text_sudoku(tmp_path):
    puzzles = [sudoku_grids.generate(seed, blanks) for seed, blanks in enumerate([3, 4, 3, 3])]
    file = tmp_path / "puzzles.jsonl"
    file.write_text("".join(json.dumps({"puzzle": np.reshape(puzzle, (9, 9)).tolist()}) + "\n" for puzzle in puzzles))
    env, text = SmallSudoku(horizon=3, task_file=str(file), pick_cell=True), Sudoku(horizon=3, task_file=str(file))
    step, rng, endings = jax.jit(env.step), np.random.default_rng(0), set()
    assert env.num_tasks == 3
    for seed in range(12):
        (state, _), over = env.reset(np.uint32(seed)), False
        text.reset(seed=seed)
        blanks = [cell for cell, digit in enumerate(text.puzzle) if not digit]
        while not over:
            cell = rng.choice([*blanks, rng.integers(81)])
            move = (cell // 9 + 1, cell % 9 + 1, rng.integers(1, 10))
            _, expected, full, out_of_turns, _ = text.step("set {} {} {}".format(*move))
            for action in move:
                state, _, reward, done, _ = step(state, jnp.int32(action))
                if state.asking == 0:
                    break
            over = full or out_of_turns
            assert (state.board.tolist(), reward, done) == (text.board, expected, over)
        endings.add(full)
    assert endings == {True, False}


def test_the_flawed_demonstrator_writes_1_for_7():
    env = SmallSudoku(horizon=1)
    states, _ = jax.vmap(env.reset)(np.arange(4000, dtype=np.uint32))
    right, flawed = (
        jax.vmap(env.demonstrate, (0, 0, None))(states, jax.random.split(KEY, 4000), kind) for kind in (False, True)
    )
    assert (flawed == right)[right != 7].all() and set(flawed[right == 7].tolist()) == {1, 7}
    assert np.mean(flawed[right == 7] == 1) == pytest.approx(0.6, abs=0.07)


def test_the_lock_shuffles_as_a_sort_of_all_its_turns_would():
    env, in_order = Lock(horizon=50, skills=3, decisions=2), np.array([0, 0, 1, 1, 2, 2] + [3] * 50)
    for seed in np.arange(5, dtype=np.uint32):
        assert env.reset(seed)[0].questions.tolist() == [*jax.random.permutation(jax.random.key(seed), in_order), 3]


def test_the_lock_pays_the_share_of_right_decisions_and_ignores_filler():
    env = Lock(horizon=5, skills=3, decisions=2)

    def policy(filler, wrong_dial=None):
        def choose(state, _):
            dial = state.questions[state.turn]
            return filler if dial == 3 else (env.demonstrate(state, KEY, False) + (dial == wrong_dial)) % 4

        return choose

    for seed, filler in itertools.product([0, 1], [0, 3]):
        assert play(env, seed, policy(filler))[1:] == ([0] * 10 + [1], True)
    state, rewards, success = play(env, 0, policy(1, wrong_dial=2))
    assert rewards[-1] == pytest.approx(4 / 6) and not success
    assert np.bincount(state.questions[:-1]).tolist() == [2, 2, 2, 5]


def test_the_kinds_of_filler_take_turns_and_leave_the_dials_alone():
    env = Lock(horizon=9, skills=2, decisions=1, fillers=3)
    state, observation = env.reset(np.uint32(0))
    for turn, dial in enumerate(state.questions[:-1].tolist()):
        assert observation[0, 1] == (dial if dial < 2 else 2 + turn % 3) < env.num_tags
        assert (env.spell(np.asarray(observation)) == "filler") == (dial == 2)
        state, observation, *_ = env.step(state, jnp.int32(0))
