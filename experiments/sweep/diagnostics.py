"""What a sweep's runs say about skills, collapse and written prompts."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.stats

from esopt.experiments.sweep import statistics
from esopt.experiments.sweep.results import Findings, Results

# The metrics that each run's result.json keeps as series.
COLLAPSE = {
    "collapse/mi": "Mutual information",
    "collapse/conditional_entropy": "Entropy",
    "pg/grad_norm_task": "Task gradient",
    "pg/grad_norm_regularizer": "Regulariser gradient",
}
READS = {
    "eval/oracle_read": "Oracle read",
    "eval/clean_read": "Oracle alone",
    "eval/misleading_read": "Misleading read",
    "eval/reads": "Reads an episode",
}
WRITING = {"total/model_calls": "Model calls", "combee/lessons": "Bullets kept", "skill/lines": "Lines of the skill"}
TITLES = COLLAPSE | READS | WRITING
BOUNDS = (
    dict.fromkeys(COLLAPSE, (0, math.inf))
    | dict.fromkeys([*READS, "start", "share", "sign"], (0, 1))
    | {"collapse/mi": statistics.UNBOUNDED, "eval/reads": (0, math.inf), "value": (-1, 1)}
)
_FEWEST_RUNS = 4


def series(findings: Findings, metric: str) -> list[np.ndarray]:
    """For each run that has the `metric`, [points, 2]: the budget spent and the value."""
    return [np.array(run["series"][metric]) for run in findings.runs.values() if metric in run.get("series", {})]


def skills(results: Results) -> Iterator[dict[str, Any]]:
    """For each cell with skills, estimates over its seeds of the final reads and of the whole run's audit."""
    for findings in results.cells:
        if oracle := series(findings, "eval/oracle_read"):
            audits = [run["audit"][0] for run in findings.runs.values() if run["audit"]]
            by_seed = {metric: [points[-1, 1] for points in series(findings, metric)] for metric in READS}
            by_seed["start"] = [points[0, 1] for points in oracle]
            for key in ("share", "sign", "value"):
                by_seed[key] = [audit[key] for audit in audits if audit[key] is not None]
            yield {"cell": findings.cell} | {
                key: statistics.estimate(values, bounds=BOUNDS[key]) for key, values in by_seed.items() if values
            }


def writing(results: Results) -> Iterator[dict[str, Any]]:
    """For each cell of a prompt learner, the means over its seeds at the end."""
    for findings in results.cells:
        measured = {name: runs for name in WRITING if (runs := series(findings, name))}
        if ends := {name: np.mean([points[-1, 1] for points in runs]) for name, runs in measured.items()}:
            yield {"cell": findings.cell, "seconds": np.mean(findings.ends("seconds")), **ends}


def correlations(results: Results) -> Iterator[dict[str, Any]]:
    """Spearman's correlation of the final success with MI and with entropy, across the runs of each horizon."""
    for horizon in results.horizons:
        for metric in ("collapse/mi", "collapse/conditional_entropy"):
            runs = [run for run in results.runs_at(horizon) if metric in run.get("series", {})]
            successes = [run["curve"][-1][results.measure] for run in runs]
            values = [[value for _, value in run["series"][metric]] for run in runs]
            means, lasts = list(map(np.mean, values)), [points[-1] for points in values]
            for moment, measured in [("mean over the run", means), ("at the end", lasts)]:
                if len(runs) >= _FEWEST_RUNS and len(set(successes)) > 1 and len(set(measured)) > 1:
                    rank = scipy.stats.spearmanr(measured, successes).statistic
                    yield {"horizon": horizon, "of": f"{COLLAPSE[metric]}, {moment}", "rank": rank, "runs": len(runs)}
