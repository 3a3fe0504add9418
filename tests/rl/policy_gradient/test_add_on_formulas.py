"""The pure functions of SkillGate and RAGEN-2.

Quoted numbers are outputs of DeepExperience/SkillGate at 69366aa and of mll-lab-nu/RAGEN at 20daedc.
"""

import dataclasses
import itertools
import math

import numpy as np
import pytest

from esopt.rl import trajectory
from esopt.rl.diagnostics import skill_audit
from esopt.rl.diagnostics.collapse import proxies
from esopt.rl.envs.skills.skill_reads import Read
from esopt.rl.policy_gradient import skillgate, snr_filter
from esopt.rl.policy_gradient.add_ons import SNRConfig


def read(role, call, name):
    return Read(role, range(*call), range(*name))


# Action tokens and reads of eight rollouts.
MIXED = [
    (6, [read("oracle", (2, 5), (3, 4))]),
    (9, [read("oracle", (1, 6), (2, 5))]),
    (7, [read("misleading", (1, 6), (2, 5))]),
    (9, [read("oracle", (1, 5), (2, 4)), read("misleading", (5, 8), (6, 7))]),
    (3, []),
    (8, [read("relevant", (1, 4), (2, 3))]),
    (12, [read("oracle", (1, 4), (2, 3)), read("oracle", (4, 9), (5, 8))]),
    (8, [read("irrelevant", (2, 5), (3, 4))]),
]
READS, MASK = [reads for _, reads in MIXED], np.arange(12) < np.array([[length] for length, _ in MIXED])
EVERYONE = np.ones((8, 1), bool)


def test_skillgates_weights_are_the_references():
    channels = skillgate.channels([READS], MASK, "clean_oracle")
    outcome, selector = (62 * weights for weights in skillgate.weights(channels, EVERYONE, "token_mean"))
    task, name, gain, loss = 2.2142857142857144, 6.888888888888889, 0.7777777777777778, -0.2222222222222222
    np.testing.assert_allclose(outcome[3, :9], [task, 0, 0, 0, 0, 0, 0, 0, task])
    np.testing.assert_allclose(selector[3, :9], [0, 0, name / 2, name / 2, 0, 0, name, 0, 0])
    np.testing.assert_allclose(channels.advantages[:, 2], [0, gain, loss, loss, 0, loss, loss, 0])
    assert not (outcome * selector).any()


@pytest.mark.parametrize("reduction", ["token_mean", "episode_mean", "episode_sum"])
def test_the_channels_have_equal_mass_in_every_minibatch(reduction):
    channels, chosen = skillgate.channels([READS[:4], READS[4:]], MASK, "first_oracle"), np.arange(8)[:, None] < 4
    outcome, selector = skillgate.weights(channels, chosen, reduction)
    assert selector.sum() == pytest.approx(outcome.sum()) and outcome.sum() > 0.99 and not selector[4:].any()


def test_which_reads_earn_credit():
    assert skillgate.read_advantages(READS, "first_oracle")[6] == pytest.approx([1 - 4 / 9, -4 / 9])
    for reads in ([READS[0], READS[1], []], [READS[2], READS[3], []]):  # All clean, and none.
        channels = skillgate.channels([reads], np.ones((3, 12), bool), "clean_oracle")
        assert not skillgate.weights(channels, EVERYONE[:3], "token_mean")[1].any()


def test_the_audit_by_hand():
    # Tokens, tokens of names, read the oracle, success, reward.
    short = [[10, 2, 1, 1, 1.0], [10, 1, 1, 0, 0.0], [10, 0, 0, 0, 0.0], [10, 4, 0, 0, 0.0]]
    long = [[100, 2, 1, 0, 0.0], [100, 2, 0, 1, 1.0]]
    tied = [[100, 2, 1, 0, 0.1]] * 3
    records = [{"groups": [[7, short], [8, long]]}, {"groups": [[7, short[::2]], [9, tied]]}]
    rows = skill_audit.by_length(records)
    assert [row["tokens"] for row in rows] == ["all", "8 to 15", "64 to 127"]
    actual = [[row[key] for key in ("share", "sign", "value")] for row in rows]
    np.testing.assert_allclose(actual, [[0.02, 2 / 7, (0.75 - 1) / 2], [0.2, 1 / 3, 0.75], [0.02, 1 / 4, -1]])
    assert rows[0]["value_interval"] is None and skill_audit.by_length([]) == []
    uneven = skill_audit.by_length([{"groups": [[1, [short[0], long[0]]]]}])
    assert [(row["share"], row["sign"]) for row in uneven[1:]] == [(0.2, 0), (0.02, 1)]


REWARDS = np.array([[1, 0, 0, 0], [0, 0, 0, 0], [1, 1, 0, 0], [10, 0, 0, 0], [0.5, 0.25, 0.5, 0.5], [2, 0, 1, 3]])


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_p": 0.9}, [2, 3, 5]),
        ({"top_p": 0.5}, [3]),
        ({"top_p": 0.9, "mass": "softmax"}, [3]),
        ({"top_p": 0.99, "mass": "softmax", "include_zero": False}, [0, 2, 3, 5]),
        ({}, [0, 1, 2, 3, 4, 5]),
        ({"include_zero": False}, [0, 2, 3, 4, 5]),
        ({"top_share": 0.5}, [2, 3, 5]),
        ({"top_share": 0.05}, [3]),
        ({"top_share": 0.5, "keep": "smallest"}, [0, 1, 4]),
        ({"top_k": 2}, [3, 5]),
        ({"min_p": 0.2}, [3, 5]),
        ({"min_p": 0.2, "keep": "smallest", "include_zero": False}, [0, 2, 4]),
        ({"top_p": 0.5, "keep": "smallest"}, [0, 1, 2, 3, 4, 5]),  # The reference stops at the zero, and keeps nothing.
    ],
    ids=str,
)
def test_the_filter_keeps_the_references_groups(settings, kept):
    assert np.flatnonzero(snr_filter.kept(snr_filter.spread(REWARDS), SNRConfig(**settings))).tolist() == kept


def test_without_a_signal_the_filter_keeps_nothing():
    for rewards in ([[0.1 + 0.2, 0.3, np.nan], [1, np.nan, np.nan]], [[0.01, 0, 0], [0, 0.005, 0]]):
        assert not snr_filter.kept(snr_filter.spread(np.array(rewards)), SNRConfig(top_p=0.9)).any()


def test_scores_and_scales():
    def episode(reward, *logprobs):
        logprobs = np.array([0, *logprobs])
        played = trajectory.single_turn(0, "", "", reward, None)
        error = "excluded" if math.isnan(reward) else None
        zeros = np.zeros(len(logprobs), np.int32)
        played = dataclasses.replace(played, tokens=zeros, turns=zeros)
        return dataclasses.replace(played, error=error, logprobs=logprobs, action_mask=logprobs < 0)

    group = [episode(1, -1, -3), episode(3, -4), episode(math.nan, -9)]
    expected = {"reward_std": 2**0.5, "reward_mean": 2, "entropy_mean": 3, "entropy_std": 2**0.5, "length": 1.5}
    for score, value in expected.items():
        assert snr_filter.group_scores([group, group[2:] * 3], score) == pytest.approx([value, 0])
        assert snr_filter.group_scores([[each.for_other_replicas() for each in group]], score) == pytest.approx([value])
    scores = np.array([2.0, 1, 0, 0])
    for scaling, value in {"none": 1, "linear": 0.25, "sqrt": 0.5, "soft": scores / 2}.items():
        np.testing.assert_allclose(snr_filter.scales(scores, scores > 1, scaling), value, rtol=1e-5)


def test_the_proxies_are_the_references():
    logprobs = [
        [-14.854, -16.867, -14.854, -18.716],
        [-6.02, -4.539, -6.02, -5.853],
        [-4.746, -5.973, -4.746, -5.58],
        [-7.036, -7.825, -7.036, -4.978],
    ]
    arguments = np.array(logprobs), np.array([6, 3, 3, 5]), np.arange(4), np.array([0, 1, 0, 2])
    expected = {
        "mi": 0.2562047,
        "mi_seq": 0.7392868,
        "conditional_entropy": 1.6415668,
        "reasoning_entropy_seq": 8.0185366,
        "mi_zscore": 0.515686,
        "mi_zscore_ema_seq": 0.1711665,
        "retrieval_accuracy": 1,
        "retrieval_chance": 0.375,
        "retrieval_above_chance_top2": 0.25,
    }
    actual = proxies.proxies(*arguments, {})
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    later = proxies.proxies(*arguments, {"marginal_std_ema": 2.0})
    assert later["mi_zscore_ema"] == pytest.approx(0.2562047 / (1.8 + 0.0495823 + 1e-3), rel=1e-5)


def test_ties_in_retrieval_count_as_the_mean_over_all_orders():
    scores, ids = np.array([[0.0, 0, 0, 1, -1], [0, 0, 0, 0, 0]]), np.array([0, 0, 1, 2, 3])
    actual = proxies.proxies(scores, np.ones(2), np.array([0, 2]), ids, {})
    for k in (2, 4):
        hits = [
            correct in ids[sorted(order, key=lambda column: -row[column])[:k]]
            for row, correct in zip(scores, (0, 1), strict=True)
            for order in itertools.permutations(range(5))
        ]
        assert actual[f"retrieval_accuracy_top{k}"] == pytest.approx(np.mean(hits))
