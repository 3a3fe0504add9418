"""Intervals and verdicts keep their promises, by simulation."""

import math

import numpy as np
import pytest

from esopt.experiments.sweep import statistics
from esopt.experiments.sweep.statistics import Estimate
from esopt.rl.diagnostics import skill_audit

BUDGET = 1.5
RESULTS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.lognormal(0, 1.5, size),
    "near the ceiling": lambda rng, size: rng.beta(8, 0.5, size),
    "some never learn": lambda rng, size: (rng.random(size) < 0.6) + rng.normal(0, 0.02, size),
    "few tasks": lambda rng, size: rng.binomial(8, 0.8, size) / 8,
    "censored": lambda rng, size: rng.lognormal(0, 1, size),
}


def estimates(kind, rng, seeds, count):
    values = RESULTS[kind](rng, (count, seeds))
    if kind == "censored":
        return [statistics.estimate(np.minimum(row, BUDGET), row > BUDGET) for row in values]
    return list(map(statistics.estimate, values))


@pytest.mark.parametrize("kind", RESULTS)
def test_intervals_cover_and_equal_methods_seldom_get_a_winner(kind):
    rng = np.random.default_rng(0)
    median = np.median(RESULTS[kind](rng, 10**5))
    for seeds in (*range(statistics.FEWEST_SEEDS, 13), 17, 30):
        intervals = estimates(kind, rng, seeds, 1000)
        assert np.mean([interval.low <= median <= interval.high for interval in intervals]) >= 0.93, seeds
        pairs = (dict(zip("ab", pair, strict=True)) for pair in zip(intervals[::2], intervals[1::2], strict=True))
        assert np.mean([statistics.winner(pair, kind == "censored") is not None for pair in pairs]) <= 0.02, seeds


def test_from_six_seeds_on_the_coverage_is_95_percent_exactly_or_more_and_no_narrower_interval_has_that():
    def coverage(seeds, outside):
        return 1 - 2 * sum(math.comb(seeds, below) for below in range(outside + 1)) / 2**seeds

    for seeds in range(6, 100):
        outside = int(statistics.estimate(range(seeds)).low)
        assert coverage(seeds, outside) >= 0.95 > coverage(seeds, outside + 1)


def test_a_band_reads_all_curves_at_the_points_of_the_shortest():
    curves = [np.array(points, float) for points in ([(0, 0), (4, 4)], [(0, 0), (1, 3), (2, 3)], [(0, 0), (8, 16)])]
    assert statistics.band(curves).tolist() == [[0, 0, 0, 0], [1, 2, 1, 3], [2, 3, 2, 4]]


def test_a_band_stays_within_its_bounds():
    curves = [np.array([(0, share)]) for share in (0, 0, 0, 0, 1)]
    assert statistics.band(curves)[0, 2] < statistics.band(curves, (0, 1))[0, 2] == 0


def test_a_real_difference_is_found():
    rng = np.random.default_rng(0)
    pairs = ({"a": statistics.estimate(a), "b": statistics.estimate(b + 4)} for a, b in rng.normal(size=(200, 2, 5)))
    assert np.mean([statistics.winner(pair, False) == "b" for pair in pairs]) > 0.8


def test_a_winner_must_be_clear_of_every_rival():
    low, middle, high = Estimate(1, 0, 2, 5), Estimate(4, 3, 6, 5), Estimate(6, 5, 7, 5)
    assert statistics.winner({"a": low, "c": high}, lower_is_better=False) == "c"
    assert statistics.winner({"a": low, "b": middle, "c": high}, lower_is_better=False) is None
    assert statistics.winner({"a": low, "b": middle, "c": high}, lower_is_better=True) == "a"
    assert statistics.winner({"a": low, "c": high._replace(seeds=4)}, lower_is_better=False) is None
    assert statistics.winner({"c": high}, lower_is_better=False) is None
    missed = statistics.estimate([1, 1, 1, 1, 2], [False] * 4 + [True])
    assert statistics.winner({"a": missed, "c": high}, lower_is_better=True) is None


@pytest.mark.parametrize("chances", [(0, 0.03, 0.97), (0, 0.5, 0.5), (0.3, 0.3, 0.4), (0.05, 0.9, 0.05), (0.1, 0, 0.9)])
def test_the_audits_interval_covers_the_mean_gain(chances):
    rng, mean = np.random.default_rng(0), chances[2] - chances[0]
    for tasks in (5, 10, 30, 300):
        intervals = map(skill_audit.mean_interval, rng.choice([-1, 0, 1], (1000, tasks), p=chances))
        assert np.mean([low <= mean <= high for low, high in intervals]) >= 0.93, tasks
