"""What a sweep has found so far, read from its folder."""

import csv
import dataclasses
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from esopt.experiments.run import jsonl, manifest, scores
from esopt.experiments.run.workdir import Workdir
from esopt.experiments.sweep import crossing, saturation, statistics
from esopt.experiments.sweep import store as files
from esopt.experiments.sweep.plan import Cell
from esopt.experiments.sweep.statistics import Estimate
from esopt.experiments.sweep.store import Store

COLUMNS = (
    "method",
    "horizon",
    "seed",
    "start_success",
    "success",
    "episodes",
    "tokens",
    "seconds",
    "peak_memory_mb",
    "start_reward",
    "reward",
    *scores.LIMITS,
)
_OVERSPENT = 1.1
_OUR_LIMITS = ("context_truncations", "turn_truncations")  # They are no part of the task.
_STARTS = {
    "random": "from random weights",
    "clean": "from the clean start (learning a new skill)",
    "flawed": "from the flawed start (dropping a habit)",
}


def limits_of(rows: Sequence[Mapping[str, float]], described: Mapping[str, Any]) -> dict[str, Any]:
    """From a run's metrics and manifest. `limits` are the last evaluation's, and `cut_episodes` the whole run's."""
    last = [row for row in rows if "eval/reward" in row][-1]
    cut = sum(row.get(f"{part}/{name}", 0) for row in rows for part in ("train", "eval") for name in _OUR_LIMITS)
    limits = {name: last.get(f"eval/{name}", 0) for name in scores.LIMITS}
    return {"tasks": scores.kind_of_tasks(described), "limits": limits, "cut_episodes": cut}


@dataclasses.dataclass(frozen=True)
class Findings:
    """The results of one cell. What is not done yet is None, or absent from `runs`."""

    cell: Cell
    runs: dict[int, dict[str, Any]]  # By seed.
    start: dict[str, Any] | None
    tuning: dict[str, Any] | None
    variance: dict[str, float] | None
    failures: dict[str, str] | None

    @classmethod
    def read(cls, store: Store, cell: Cell) -> "Findings":
        runs = {seed: result for seed in cell.seeds if (result := files.read(store.result(store.run(cell, seed))))}
        for seed, result in runs.items():
            if "limits" not in result:  # Release 0.1 left them in the run's own files.
                run = Workdir(str(store.run(cell, seed)))
                result |= limits_of(jsonl.read(run.metrics), manifest.read(run))
                result["is_outdated"] = "small.start" not in cell.settings  # It scored text in other ways.
        notes = (store.read_note(cell, topic) for topic in ("start", "tuning", "variance", "failures"))
        return cls(cell, runs, *notes)

    def ends(self, key: str) -> list[float]:
        return [run["curve"][-1][key] for run in self.runs.values()]


class Results:
    def __init__(self, store: Store) -> None:
        stored = store.read_manifest()
        self.axis: str = stored["axis"]
        self.cells = [Findings.read(store, store.cell(name)) for name in stored["cells"]]
        self.methods = list(dict.fromkeys(findings.cell.method for findings in self.cells))
        self.horizons = list(dict.fromkeys(findings.cell.horizon for findings in self.cells))
        self.failures = [(each.cell.name, *failure) for each in self.cells for failure in (each.failures or {}).items()]
        self.settings = self.cells[0].cell.settings
        self.unit: str = self.settings["budget.unit"]
        self.target: float | None = self.settings["budget.target_reward"]
        self.runs = [run for findings in self.cells for run in findings.runs.values()]
        has_success = self.target is None and all("success" in run["curve"][-1] for run in self.runs)
        self.measure = "success" if has_success else "reward"  # What the curves show.
        self.tasks: str = kinds.pop() if len(kinds := {run["tasks"] for run in self.runs}) == 1 else "evaluation"

    def at(self, horizon: int | None) -> list[Findings]:
        return [findings for findings in self.cells if findings.cell.horizon == horizon]

    def runs_at(self, horizon: int | None) -> list[dict[str, Any]]:
        return [run for findings in self.at(horizon) for run in findings.runs.values()]

    def of(self, method: str) -> list[Findings]:
        return [findings for findings in self.cells if findings.cell.method == method]

    def estimates(self, horizon: int | None) -> dict[str, Estimate]:
        """Each method's final `measure`; or, if there is a target, the cost of reaching it."""
        return {findings.cell.method: self._estimate(findings) for findings in self.at(horizon) if findings.runs}

    def _estimate(self, findings: Findings) -> Estimate:
        if self.target is None:
            return self._of_scores(findings.ends(self.measure))
        missed = [reward < self.target for reward in findings.ends("reward")]
        return statistics.estimate(findings.ends(self.unit), missed, (0, math.inf))

    def _of_scores(self, values: list[float]) -> Estimate:
        return statistics.estimate(values, bounds=self.bounds)

    @property
    def bounds(self) -> statistics.Bounds:
        return (0, 1) if self.measure == "success" else statistics.UNBOUNDED

    def points(self, run: dict[str, Any], unit: str) -> np.ndarray:
        """[., 2]: what was spent, and the `measure`."""
        return np.array([(point[unit], point[self.measure]) for point in run["curve"]])

    def common_cost(self, horizon: int | None, unit: str) -> float:
        """The most that every run at `horizon` has spent."""
        return min((run["curve"][-1][unit] for run in self.runs_at(horizon)), default=0)

    def curve_means(self, horizon: int | None, unit: str) -> dict[str, Estimate]:
        """The area under each method's curves up to the `common_cost`, as a mean `measure`."""
        end = self.common_cost(horizon, unit)

        def area(run: dict[str, Any]) -> float:
            spent, score = self.points(run, unit).T
            grid = np.append(spent[spent < end], end)
            return float(np.trapezoid(np.interp(grid, spent, score), grid) / end if end else score[-1])

        areas = {findings.cell.method: list(map(area, findings.runs.values())) for findings in self.at(horizon)}
        return {method: self._of_scores(values) for method, values in areas.items() if values}

    def flaw(self, horizon: int | None) -> str | None:
        """Why the methods cannot be ranked at `horizon`. Seeds that failed are not missing at random."""
        if any(len(findings.runs) < len(findings.cell.seeds) for findings in self.at(horizon)):
            return "incomplete"
        if self._has_mixed_inputs(horizon):
            return "mixed inputs"
        if any(run.get("is_outdated") for run in self.runs_at(horizon)):
            return "scored by release 0.1"
        if self._cut_episodes(horizon):
            return "cut by a limit"
        if any(len(findings.runs) < statistics.FEWEST_SEEDS for findings in self.at(horizon)):
            return "too few seeds"
        return None

    def _cut_episodes(self, horizon: int | None) -> int:
        return sum(run["cut_episodes"] for run in self.runs_at(horizon))

    def _has_mixed_inputs(self, horizon: int | None) -> bool:
        seen = {pair for run in self.runs_at(horizon) for pair in run["inputs"].items()}
        return len(seen) > len(dict(seen))  # Some input has two digests.

    def verdict(self, horizon: int | None) -> str:
        return self.flaw(horizon) or self._winner(horizon) or self._saturation(horizon) or "no clear winner"

    def _winner(self, horizon: int | None) -> str | None:
        return statistics.winner(self.estimates(horizon), lower_is_better=self.target is not None)

    def _saturation(self, horizon: int | None) -> str | None:
        """The ceiling or floor that keeps finished methods from having a winner, if any."""
        cells = self.at(horizon)
        if len(cells) < 2 or self.flaw(horizon) not in (None, "too few seeds") or self._winner(horizon):
            return None
        curves = {each.cell.method: [self.points(run, self.unit) for run in each.runs.values()] for each in cells}
        if self.target is not None:
            return saturation.of_costs(self.estimates(horizon), curves)
        return saturation.of_scores(self.estimates(horizon), curves, self.measure == "success")

    def crossings(self) -> list[crossing.Crossing]:
        ranked = [horizon for horizon in self.horizons if horizon is not None and not self.flaw(horizon)]
        return list(crossing.find({horizon: self.estimates(horizon) for horizon in ranked}, self.target is not None))

    def leads(self, horizon: int | None) -> dict[str, list[str]]:
        """The methods that each one clearly beats, if any."""
        estimates = {} if self.flaw(horizon) else self.estimates(horizon)
        beaten = statistics.beaten_by_each(estimates, self.target is not None)
        return {method: rivals for method, rivals in beaten.items() if rivals}

    def warnings(self) -> list[str]:
        messages = [
            f"The runs at horizon {horizon} differ in their starting weights or in the source of your code, so "
            "they are not ranked. Delete their cells to run them again."
            for horizon in self.horizons
            if self._has_mixed_inputs(horizon)
        ]
        for horizon in self.horizons:
            where = "" if horizon is None else f" at horizon {horizon}"
            if cut := self._cut_episodes(horizon):
                messages.append(
                    f"The context limit or the default limit on turns cut {cut:,} episodes{where}, so the methods are "
                    "not ranked there. Raise rollout.max_context, or set env.max_turns."
                )
            if limit := self._saturation(horizon):
                remedies = saturation.REMEDIES_FOR_SCORES if self.target is None else saturation.REMEDIES_FOR_COSTS
                messages.append(f"The methods are {limit}{where}, so this sweep cannot rank them. {remedies[limit]}")
            if failed := sum(run["limits"]["env_errors"] for run in self.runs_at(horizon)):
                messages.append(f"In the last evaluations{where}, {failed:,} episodes failed, and count as unsolved.")
            if cut := sum(run["limits"]["cut_replies"] for run in self.runs_at(horizon)):
                messages.append(f"In the last evaluations{where}, {cut:,} replies were cut short by max_new_tokens.")
        most = _OVERSPENT * self.settings["budget.amount"]
        if over := [findings.cell.name for findings in self.cells if max(findings.ends(self.unit), default=0) > most]:
            messages.append(f"{', '.join(over)} overspent the budget by over a tenth. Raise it, or make steps smaller.")
        return messages

    @property
    def setting(self) -> str:
        """What every table and figure was measured on."""
        variant = next((findings.start["variant"] for findings in self.cells if findings.start), None)
        task = (" and ".join(self.settings.get("env.mix", ())) or self.settings["env.name"]) + (
            f" ({variant})" if variant else ""
        )
        if "small.start" in self.settings:
            return f"A small policy {_STARTS[self.settings['small.start']]}, on {task}."
        return f"{self.settings.get('model.name') or self.settings['writer.model']} on {task}."

    def rows(self) -> list[dict[str, Any]]:
        """One for each finished run."""
        return [
            {
                "method": findings.cell.method,
                "horizon": findings.cell.horizon,
                "seed": seed,
                "start_success": run["curve"][0].get("success"),
                **{key: run["curve"][-1].get(key) for key in ("success", "episodes", "tokens")},
                "seconds": round(run["curve"][-1]["seconds"], 3),
                "peak_memory_mb": run["peak_memory_mb"],
                "start_reward": run["curve"][0]["reward"],
                "reward": run["curve"][-1]["reward"],
                **run["limits"],
            }
            for findings in self.cells
            for seed, run in findings.runs.items()
        ]

    def as_csv(self) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows())
        return text.getvalue()
