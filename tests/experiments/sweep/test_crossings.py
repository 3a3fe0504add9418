"""Where methods change places, and when a ceiling or a floor hides that."""

import json
import math
import re
import shutil

import numpy as np
import pytest

import esopt
from esopt.experiments.sweep import crossing, plan, saturation, statistics
from esopt.experiments.sweep.results import Results
from esopt.experiments.sweep.statistics import Estimate
from esopt.experiments.sweep.store import Store


def cost(median, factor=1.0):
    return Estimate(median - 1, median / factor - 1, median * factor - 1, 9)


def test_a_crossing_of_costs_is_interpolated_between_logarithms():
    by_horizon = {size - 1: {"flat": cost(1600, 2**0.5), "rising": cost(100 * size**0.5)} for size in (1, 64, 4096)}
    assert list(crossing.find(by_horizon, True)) == [("flat", "rising", *map(pytest.approx, (255, 127, 511)))]


def test_a_crossing_of_scores_needs_a_clear_lead_on_both_sides():
    low, middle, high = Estimate(1, 0, 2, 5), Estimate(4, 3, 6, 5), Estimate(6, 5, 7, 5)
    by_horizon = {5: {"a": low, "b": high}, 10: {"a": middle, "b": high}, 15: {"a": high, "b": low}}
    (found,) = crossing.find(by_horizon, False)
    assert found[:2] == ("a", "b") and 5 < found.low < 10 < found.horizon < found.high < 15
    assert not list(crossing.find({horizon: by_horizon[horizon] for horizon in (5, 10)}, False))


def test_a_missed_target_widens_the_interval_to_the_horizons_that_were_run():
    missing = {"a": cost(400)._replace(high=math.inf), "b": cost(400)._replace(high=math.inf)}
    by_horizon = {0: {"a": cost(400), "b": cost(100)}, 10: missing, 100: {"a": cost(400), "b": cost(1600)}}
    assert list(crossing.find(by_horizon, True)) == [("a", "b", *map(pytest.approx, (10, 0, 100)))]


def test_medians_that_change_places_twice_cross_where_they_last_meet():
    rivals = {0: cost(100), 3: cost(500, 2), 15: cost(200, 3), 255: cost(800)}
    (found,) = crossing.find({horizon: {"a": cost(400), "b": rival} for horizon, rival in rivals.items()}, True)
    assert found.horizon == pytest.approx(63) and found.low < 3


def test_the_interval_covers_the_true_crossing():
    rng, hits = np.random.default_rng(0), []
    for _ in range(100):
        medians = {horizon: {"a": 500, "b": 50 * (1 + horizon) ** 0.5} for horizon in (0, 15, 255, 4095)}
        by_horizon = {
            horizon: {
                name: statistics.estimate(rng.lognormal(math.log(median), 0.5, 9)) for name, median in row.items()
            }
            for horizon, row in medians.items()
        }
        hits += [found.low < 99 < found.high for found in crossing.find(by_horizon, True)]
    assert len(hits) > 90 and np.mean(hits) >= 0.95


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ([0.2, 0.5, 0.8, 0.97], [0.2, 0.6, 0.9, 0.99], saturation.CEILING),
        ([0.1, 0.7, 0.74, 0.74], [0.1, 0.6, 0.73, 0.74], saturation.CEILING),
        ([0.1, 0.7, 0.74, 0.74], [0.1, 0.3, 0.5, 0.74], None),
        ([0.1, 0.6, 0.8, 0.3], [0.1, 0.7, 0.75, 0.31], None),
        ([0.36, 0.35, 0.37, 0.37], [0.36, 0.36, 0.35, 0.34], saturation.FLOOR),
        ([0.36, 0.35, 0.37, 0.37], [0.36, 0.38, 0.4, 0.42], None),
    ],
)
def test_scores_that_level_off_together_or_never_rise_are_named(one, other, expected):
    noise = np.outer([-0.02, -0.01, 0, 0.01, 0.02], [0, 1, 1, 1])
    curves = {name: [np.column_stack([range(4), run]) for run in mean + noise] for name, mean in [(0, one), (1, other)]}
    ends = {name: statistics.estimate([run[-1, 1] for run in runs]) for name, runs in curves.items()}
    assert saturation.of_scores(ends, curves, is_success=True) == expected


@pytest.fixture(scope="module")
def sweeps(tmp_path_factory):
    """Real runs of `lock_mlp`, which all miss the target in their one step."""
    folder = tmp_path_factory.mktemp("sweeps")
    small = {"sweep.methods": "es,grpo", "sweep.horizons": "0,3", "sweep.seeds": "0,1,2,3,4", "sweep.trials": 0}
    small |= {"sweep.isolate": False, "steps": 1, "eval_tasks": 16, "budget.target_reward": 1}
    esopt.sweep(esopt.load_config("lock_mlp", small), folder / "one")
    small |= {"sweep.seeds": "0", "env.args.keys": 5, "sweep.methods": "grpo", "sweep.horizons": "0"}
    esopt.sweep(esopt.load_config("lock_mlp", small | {"sweep.trials": 2, "sweep.tuning_share": 1}), folder / "other")
    return folder


def test_lock_mlp_counts_its_cost_to_the_step():
    for cell in plan.cells(esopt.load_config("lock_mlp")):
        assert cell.settings["budget.amount"] / cell.settings["budget.evaluations"] <= 64


def test_a_sweep_says_that_it_is_at_a_floor(sweeps):
    results = Results(Store(sweeps / "one"))
    assert results.verdict(3) == "at a floor"
    assert "at a floor at horizon 3" in results.warnings()[1] and "raise the budget" in results.warnings()[1]


@pytest.mark.draws
def test_reports_draw_a_crossing_and_set_sweeps_side_by_side(sweeps, tmp_path):
    folder = shutil.copytree(sweeps, tmp_path / "copy")
    for cell, episodes in {"es-0": 63, "grpo-0": 15, "es-3": 15, "grpo-3": 63}.items():
        for path in (folder / "one" / "cells" / cell).glob("*/result.json"):
            result = json.loads(path.read_text())
            result["curve"][-1] |= {"reward": 1, "episodes": episodes}
            path.write_text(json.dumps(result))
    sentence = "es overtakes grpo at about 1 (from 1 to 1)."
    assert sentence in esopt.report(folder / "one").read_text()
    page = esopt.report([folder / "one", folder / "other"], out=tmp_path / "map.html").read_text()
    assert sentence in page and "<h2>env.args.keys = 5</h2>" in page and page.count('<img src="data:') == 3
    assert re.search(r"<th>Misses</th>.*<td>3</td></tr>", esopt.report(folder / "other").read_text(), re.DOTALL)
    with pytest.raises(esopt.UserError, match=r"is a sweep\. Compare it with other sweeps"):
        esopt.report([folder / "one", folder / "one/cells/es-0/seed-0"], out=tmp_path / "map.html")
