"""What a sweep has found so far, read from its folder."""

import csv
import dataclasses
import io
from typing import Any

import numpy as np

from esopt.experiments.sweep import statistics
from esopt.experiments.sweep import store as files
from esopt.experiments.sweep.plan import Cell
from esopt.experiments.sweep.statistics import Estimate
from esopt.experiments.sweep.store import Store

COLUMNS = ("method", "horizon", "seed", "start_success", "success", "episodes", "tokens", "seconds", "peak_memory_mb")
_OVERSPENT = 1.1
_STARTS = {
    "random": "from random weights",
    "clean": "from the clean start (learning a new skill)",
    "flawed": "from the flawed start (dropping a habit)",
}


@dataclasses.dataclass(frozen=True)
class Findings:
    """Of one cell. What is not done yet is None, or absent from `runs`."""

    cell: Cell
    runs: dict[int, dict[str, Any]]  # By seed.
    start: dict[str, Any] | None
    tuning: dict[str, Any] | None
    variance: dict[str, float] | None
    failures: dict[str, str] | None

    @classmethod
    def read(cls, store: Store, cell: Cell) -> "Findings":
        runs = {seed: result for seed in cell.seeds if (result := files.read(store.result(store.run(cell, seed))))}
        return cls(
            cell, runs, *(files.read(store.note(cell, topic)) for topic in ("start", "tuning", "variance", "failures"))
        )

    def ends(self, key: str) -> list[float]:
        return [run["curve"][-1][key] for run in self.runs.values()]


class Results:
    def __init__(self, store: Store) -> None:
        manifest = store.read_manifest()
        self.axis: str = manifest["axis"]
        self.found = [Findings.read(store, store.cell(name)) for name in manifest["cells"]]
        self.methods = list(dict.fromkeys(found.cell.method for found in self.found))
        self.horizons = list(dict.fromkeys(found.cell.horizon for found in self.found))
        self.failures = [
            (found.cell.name, *failure) for found in self.found for failure in (found.failures or {}).items()
        ]
        self.settings = self.found[0].cell.settings
        self.unit: str = self.settings["budget.unit"]
        self.target: float | None = self.settings["budget.target_reward"]

    def at(self, horizon: int | None) -> list[Findings]:
        return [found for found in self.found if found.cell.horizon == horizon]

    def of(self, method: str) -> list[Findings]:
        return [found for found in self.found if found.cell.method == method]

    def estimates(self, horizon: int | None) -> dict[str, Estimate]:
        """Of the final success; or, if there is a target, of what it cost to reach."""
        return {found.cell.method: self._estimate(found) for found in self.at(horizon) if found.runs}

    def _estimate(self, found: Findings) -> Estimate:
        if self.target is None:
            return statistics.bootstrap(found.ends("success"))
        missed = sum(reward < self.target for reward in found.ends("reward"))
        return statistics.bootstrap(found.ends(self.unit))._replace(censored=missed)

    def curve_means(self, horizon: int | None) -> dict[str, Estimate]:
        """Of the success averaged over the budget, which tells methods apart that end at the same ceiling."""

        def area(curve: list[dict[str, float]]) -> float:
            spent, success = np.array([(point[self.unit], point["success"]) for point in curve]).T
            return float(np.trapezoid(success, spent) / spent[-1]) if spent[-1] else float(success[-1])

        return {
            found.cell.method: statistics.bootstrap([area(run["curve"]) for run in found.runs.values()])
            for found in self.at(horizon)
            if found.runs
        }

    def flaw(self, horizon: int | None) -> str | None:
        """Why the methods cannot be ranked at `horizon`. Seeds that failed are not missing at random."""
        if any(len(found.runs) < len(found.cell.seeds) for found in self.at(horizon)):
            return "incomplete"
        return "mixed inputs" if self._has_mixed_inputs(horizon) else None

    def _has_mixed_inputs(self, horizon: int | None) -> bool:
        seen = {pair for found in self.at(horizon) for run in found.runs.values() for pair in run["inputs"].items()}
        return len(seen) > len(dict(seen))  # Some input has two digests.

    def verdict(self, horizon: int | None) -> str:
        return (
            self.flaw(horizon)
            or statistics.winner(self.estimates(horizon), self.target is not None)
            or "no clear winner"
        )

    def leads(self, horizon: int | None) -> dict[str, list[str]]:
        """The methods that each one clearly beats, if any."""
        estimates = {} if self.flaw(horizon) else self.estimates(horizon)
        beaten = {
            method: [name for name, other in estimates.items() if statistics.beats(own, other, self.target is not None)]
            for method, own in estimates.items()
        }
        return {method: rivals for method, rivals in beaten.items() if rivals}

    def warnings(self) -> list[str]:
        found = [
            f"The runs at horizon {horizon} differ in their starting weights or in the environment's source, so "
            "they are not ranked. Delete their cells to run them again."
            for horizon in self.horizons
            if self._has_mixed_inputs(horizon)
        ]
        budget = self.settings["budget.amount"]
        if over := [
            own.cell.name for own in self.found if any(spent > _OVERSPENT * budget for spent in own.ends(self.unit))
        ]:
            found.append(f"{', '.join(over)} overspent the budget by over a tenth. Raise it, or make steps smaller.")
        return found

    @property
    def setting(self) -> str:
        """What every table and figure was measured on."""
        variant = next((found.start["variant"] for found in self.found if found.start), None)
        task = self.settings["env.name"] + (f" ({variant})" if variant else "")
        if "small.start" in self.settings:
            return f"A small policy {_STARTS[self.settings['small.start']]}, on {task}."
        return f"{self.settings.get('model.name') or self.settings['writer.model']} on {task}."

    def rows(self) -> list[dict[str, Any]]:
        """One for each finished run."""
        return [
            {
                "method": found.cell.method,
                "horizon": found.cell.horizon,
                "seed": seed,
                "start_success": run["curve"][0]["success"],
                **{key: run["curve"][-1][key] for key in ("success", "episodes", "tokens")},
                "seconds": round(run["curve"][-1]["seconds"], 3),
                "peak_memory_mb": run["peak_memory_mb"],
            }
            for found in self.found
            for seed, run in found.runs.items()
        ]

    def as_csv(self) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows())
        return text.getvalue()
