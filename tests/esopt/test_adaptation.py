"""What ES chooses for itself: tasks, broken ties, σ and the step size."""

import dataclasses

import numpy as np
import pytest

import esopt
from esopt import adaptation, noise, pairs, probe
from esopt.experiments.configs import load
from esopt.experiments.configs.schema import run_settings
from esopt.experiments.run import jsonl
from esopt.rl import seeds, trajectory
from esopt.rl.algorithm import RunContext, StepInfo
from tests.stored.making import train_half
from tests.support import runs, tiny


def episode(reward, reply=(1,), logprob=-1.0, task=0, **changes):
    tokens = np.array(reply, np.int32)
    plain = trajectory.single_turn(task, "", "", reward, None)
    fields = {"tokens": tokens, "action_mask": tokens >= 0, "logprobs": np.full(len(tokens), logprob / len(tokens))}
    fields |= {"turns": np.zeros(len(tokens), np.int32)}
    outcome = {"success": trajectory.inferred_success([reward]), "is_success_stated": False}
    return dataclasses.replace(plain, **fields | outcome | changes)


def compared(*episodes, span=(0, 1)):
    played = [[each] for each in episodes]
    return pairs.compare(played, trajectory.returns(list(zip(*played, strict=True))).T, *span)


STATED = {"success": False, "is_success_stated": True}
STUCK = "is_failed is_stuck"
HALF, FIFTH = np.log([1 / 2, 1 / 5])


def two_turns(*logprobs):
    """The first is right, and the second wrong."""
    fields = {"turns": np.arange(2), "rewards": np.array([0.5, 0]), "logprobs": np.array(logprobs)}
    return episode(0.5, [1, 2], **fields, **STATED)


@pytest.mark.parametrize("is_foreign", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "span", "marks", "doubt"),
    [
        (episode(1), episode(0, [2]), (0, 1), "differs parts_at_once", 0),
        (episode(1), episode(1), (1, 1), "is_settled", 0),
        (episode(0, logprob=FIFTH), episode(0, logprob=HALF), (0, 0), STUCK, np.log(4)),
        (episode(0, logprob=np.log(0.999)), episode(0, logprob=np.log(0.99)), (0, 0), STUCK, -np.log(999 / 99)),
        (two_turns(FIFTH, HALF), two_turns(HALF, FIFTH), (0, 1), STUCK, -np.log(4)),
        (episode(0, logprob=-1.00001), episode(0), (0, 1), STUCK, 0),
        (episode(0, [1, 2], -3), episode(0, [1, 3]), (0, 1), "is_failed", 0),
        (episode(0.5, [1], HALF, **STATED), episode(0.5, [1], FIFTH, **STATED), (0, 0.5), STUCK, -np.log(4)),
        # With no stated success, 0 and 1 mean nothing on another scale, and only the lowest reward is a failure.
        (episode(0, logprob=-3), episode(0), (-1, 0), "is_settled is_stuck", 0),
        (episode(0.1, logprob=-3), episode(0.1), (0, np.float32(0.1)), "is_settled is_stuck", 0),
        (episode(1, logprob=FIFTH), episode(1, logprob=HALF), (1, 5), STUCK, np.log(4)),
        (episode(-0.3, logprob=FIFTH), episode(-0.3, logprob=HALF), (np.float32(-0.3), 0), STUCK, np.log(4)),
        (episode(0, [2], error="broken"), episode(0), (0, 1), "", 0),
    ],
)
def test_what_a_pair_shows(first, second, span, marks, doubt, is_foreign):
    slots = compared(first, second.for_other_replicas() if is_foreign else second, span=span)._asdict()
    assert slots.pop("doubt").item() == pytest.approx(doubt)
    assert [name for name, mark in slots.items() if mark.item()] == marks.split()


def test_only_a_partner_is_a_baseline_on_a_pairs_own_tasks():
    returns = np.array([[1, 0], [np.nan, 1], [9, 7], [np.nan, np.nan], [np.nan, np.nan], [np.nan, np.nan]])
    np.testing.assert_array_equal(pairs.fitness(returns), [0.5, 1, np.nan, np.nan, np.nan, np.nan])


@pytest.mark.parametrize("unit", [1, 1000])
@pytest.mark.parametrize(("stuck", "share"), [(1, 0.7), (9, 1)])
def test_broken_ties_favour_doubt_and_never_outweigh_the_rewards(unit, stuck, share):
    tied = [episode(0, logprob=-1 - side * (-2.0) ** pair / 1000) for pair in range(stuck) for side in (1, 0)]
    episodes = [episode(unit), episode(0, [2]), *tied]
    rewards = np.array([each.total_reward for each in episodes])
    fitness = pairs.with_ties_broken(rewards, rewards, compared(*episodes))
    gaps = fitness[::2] - fitness[1::2]
    assert gaps[0] == unit and np.linalg.norm(gaps[1:]) == pytest.approx(share * unit)
    assert gaps[1:] / gaps[1] == pytest.approx([(-1) ** pair * (pair + 1) for pair in range(stuck)]) and gaps[1] > 0


@pytest.mark.parametrize(("logprob", "lead"), [(-1.01, 0), (-1.24, -0.5), (-0.1, 1)])
@pytest.mark.parametrize("unit", [1, 1000])
def test_a_solved_pair_favours_certainty_and_counts_no_more_than_one_that_differs(logprob, lead, unit):
    won = STATED | {"success": True}
    episodes = [episode(unit, **won), episode(0, [2]), episode(unit, logprob=logprob, **won), episode(unit, **won)]
    slots = compared(*episodes, span=(0, unit))
    rewards = np.array([each.total_reward for each in episodes])
    fitness = pairs.with_ties_broken(rewards, rewards, slots)
    assert fitness[::2] - fitness[1::2] == pytest.approx([unit, lead * unit])
    assert slots.need == (1 + lead**2) / 2


def test_failures_that_show_no_way_do_not_lengthen_a_step():
    assert compared(episode(0), episode(0, [2]), episode(1, logprob=-1.25), episode(1)).need == 0.5**2 / 2


def test_ties_of_unknown_merit_raise_neither_sigma_nor_the_step_while_some_pair_differs():
    at_their_best = [episode(1 - task / 100) for task in range(1, 16) for _ in range(2)]
    slots = compared(*at_their_best, episode(0.9), episode(0, [2]))
    assert adaptation.sigma_factor(1, slots) == 1 and slots.need == 1 / 16


def test_sigma_moves_only_when_the_noise_does_nothing_or_scrambles_all():
    stuck, solved, parted = ([episode(0)] * 2, [episode(1)] * 2, [episode(0), episode(0, [2])])
    for played, factor, expected in [
        (stuck, 1, 2**0.25),
        (stuck, 7, 8),
        (parted, 1, 2**-0.25),
        (solved, 1, 1),
        (stuck + parted, 3, 3),
        (stuck + [episode(0, error="broken")] * 2, 1, 2**0.25),
    ]:
        assert adaptation.sigma_factor(factor, compared(*played)) == pytest.approx(expected)


def test_the_length_of_a_step_ignores_the_rewards_unit_and_falls_with_success_and_time():
    def length(coefficients, need=1, updates=0):
        return adaptation.step_size(0.5, coefficients, need, updates) * np.linalg.norm(coefficients)

    some = np.random.default_rng(0).normal(size=16)
    assert length(some) == pytest.approx(length(1e4 * some, updates=12)) == pytest.approx(0.5 * 0.12 * 4)
    assert length(some, need=1 / 4) == pytest.approx(length(some, updates=48)) == pytest.approx(length(some) / 2)
    assert adaptation.step_size(0.5, np.full(512, 1 / 512), 1, 0) == pytest.approx(2 * 0.5)
    assert length(np.zeros(16)) == 0


def test_unsolved_tasks_take_the_slots_of_solved_ones_and_leave_within_six_steps():
    hard = [episode(1, task=7), episode(0, [2], task=7), episode(0, logprob=-2, task=8), episode(0, task=8)]
    for solved, were_retried, step, expected in [
        (0, False, 4, []),
        (3, False, 4, [7, 8, 7]),
        (3, True, 3, [7, 8, 7]),
        (3, True, 4, [7, 7]),
        (3, True, 5, [8, 8]),
        (9, False, 4, [7, 8] * 2),
    ]:
        slots = compared(*hard, *[episode(1)] * 2 * solved)
        waiting = adaptation.retries(slots, np.full(slots.tasks.shape, were_retried), step, room=4)
        tasks, is_retry = adaptation.tasks(0, 5, (4, 2), waiting)
        assert sorted(tasks[is_retry]) == sorted(expected)
        assert (tasks == np.reshape(seeds.training_tasks(0, 5, 8), (4, 2)))[~is_retry].all()


def test_the_probe_of_a_stored_run_takes_the_smallest_sigma_with_the_best_elite_that_is_not_tied():
    returns = {0.25: [9, 9, 9, 9], 0.5: [0, 2, 1, 1], 2: [3, 0, 0, 0], 4: [3, 2, 2, 2]}
    assert probe.best_factor(lambda factor: np.array([returns.get(factor, [0] * 4)], float).T) == 2
    assert probe.best_factor(lambda factor: np.zeros((4, 1))) == 1


class Unsolvable:
    def reset(self, *, seed):
        return str(seed % 7), {}

    def step(self, reply):
        return "", 0.0, True, False, {}


class Mixed(Unsolvable):
    """One task in eight is always solved."""

    def reset(self, *, seed):
        self._is_easy = seed % 8 == 0
        return super().reset(seed=seed)

    def step(self, reply):
        return "", float(self._is_easy), True, False, {}


def adapting(model_folder, env, **changes):
    unset = {"es__sigma_start": None, "es__sigma_end": None, "es__population": 8, "tasks_per_step": 1}
    greedy = {"sampling__temperature": 0.0, "sampling__max_new_tokens": 1, "es__trainable": "o_proj"}
    return runs.config(model_folder, env__name=env, **unset | greedy | changes)


def test_a_run_whose_pairs_all_tie_raises_sigma_and_moves_unless_told_not_to(model_folder, tmp_path):
    given = {"es__sigma_start": 1e-3, "es__schedule": "constant"}
    acting = esopt.train(adapting(model_folder, Unsolvable, es__calibrate=True, **given), tmp_path / "acting")
    assert acting["es/sigma"] == pytest.approx(1e-3 * 2**0.75) and acting["weights/distance"] > 0
    plain = esopt.train(adapting(model_folder, Unsolvable, es__break_ties=False, **given), tmp_path / "plain")
    assert plain["es/sigma"] == 1e-3 and plain["weights/distance"] == 0


def test_a_run_that_never_sees_a_reward_says_so_although_it_moves(model_folder, tmp_path, caplog):
    esopt.train(adapting(model_folder, Unsolvable, es__sigma_start=1e-3, steps=9), tmp_path)
    assert caplog.text.count("Every episode of 8 steps has earned 0.") == 1


def test_what_adapts_survives_a_resume_and_a_replay_and_retries_count_in_the_budget(model_folder, tmp_path):
    config = adapting(model_folder, Mixed, es__population=16, es__sigma_start=1e-3, es__calibrate=True)
    assert esopt.train(config, tmp_path / "whole")["total/episodes"] == 4 * 16
    train_half(config, tmp_path / "resumed")
    esopt.train(tmp_path / "resumed/config.json", tmp_path / "resumed")
    whole, resumed = (jsonl.read(tmp_path / name / "history.jsonl")[1:] for name in ("whole", "resumed"))
    assert whole == resumed and len({row["step_size"] for row in whole}) == 4 and whole[1]["sigma"] > 1e-3
    tiny.assert_identical(runs.exported(tmp_path / "resumed", esopt.replay), runs.exported(tmp_path / "whole"))
    assert runs.metrics(tmp_path / "resumed")[3]["es/retries"] > 0


def stepped(model, episodes, given, steps=1, is_stored=False):
    """The last report of steps in which each member played one of the `episodes`."""
    config = esopt.load_config("quickstart", {"es.population": len(episodes), "es.trainable": "o_proj"} | given)
    strategy = esopt.algorithms.es(load.from_settings(run_settings(config)) if is_stored else config)
    strategy.setup(RunContext(model))
    state = strategy.init(model.weights.load())
    for step in range(steps):
        state, report = strategy.step(state, StepInfo(step, steps), lambda *_, **__: [[each] for each in episodes])
    return report


@pytest.mark.parametrize("shaping", ["zscore", "centered_rank", f"{runs.ROOT}/examples/sign_es.py:pair_signs"])
def test_under_any_shaping_neither_ties_nor_the_tasks_own_rewards_outweigh_a_pair_that_differs(model, shaping):
    def gaps(offset):
        tied = [episode(offset * pair, logprob=-1 - side * pair, **STATED) for pair in range(1, 8) for side in (1, 0)]
        weights = stepped(model, [episode(1), episode(0, [2]), *tied], {"es.shaping": shaping}).history["weights"]
        return np.subtract(weights[::2], weights[1::2])

    assert gaps(0) == pytest.approx(gaps(10)) and np.linalg.norm(gaps(0)[1:]) == pytest.approx(gaps(0)[0])


def test_one_sided_members_calibrate_by_a_probe(model):
    given = {"es.antithetic": False, "es.calibrate": True, "tasks_per_step": 1}
    report = stepped(model, [episode(0), episode(1)], given)
    assert len(report.probes) == 6 * 2 and report.metrics["es/sigma"] == 0.06 / 8


@pytest.mark.parametrize("given", [{"es.shared_tasks": True}, {"es.antithetic": False}])
def test_members_that_share_their_tasks_get_several_by_default(given):
    config = esopt.load_config("quickstart", given)
    assert (config.es.population, config.tasks_per_step, load.choices(config)) == (16, 4, given)
    assert esopt.load_config(config, {"tasks_per_step": 1}).tasks_per_step == 1


def test_a_configs_es_brings_its_adaptation_to_a_strategy(model):
    strategy = esopt.evolution_strategy(noise=esopt.load_config("sudoku_small").es, sigma=0.1, step_size=0.1)
    strategy.setup(RunContext(model))
    assert strategy.init(model.weights.load()).memory is None


def test_only_beside_attention_do_other_tensors_get_less_noise(model):
    def scale(**fields):
        return noise.tensor_scales(model.weights, esopt.Noise(**fields))["model.layers.0.mlp.up_proj.weight"]

    assert 4 * scale() == scale(trainable="mlp") == scale(scale="relative")


def test_a_constant_sigma_is_not_adapted(model):
    assert stepped(model, [episode(0)] * 2, {"es.schedule": "constant"}, steps=2).metrics["es/sigma"] == 0.06


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("given", [{"es.sigma_start": 0.06}, {"es.sigma_end": 0.03}, {"es.step_size": 0.03}, {}])
def test_a_value_that_is_set_is_obeyed_even_if_it_is_the_default(model, given, is_stored):
    report = stepped(model, [episode(0, logprob=-2), episode(0)], given, 2, is_stored)
    is_sigma_set = any("sigma" in name for name in given)
    assert report.metrics["es/sigma"] == pytest.approx(0.03 * (1 if is_sigma_set else 2**0.25))
    assert (report.metrics["es/step_size"] == 0.03) == ("es.step_size" in given)
