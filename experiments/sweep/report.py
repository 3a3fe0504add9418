"""Writes a sweep's `results.csv` and `report.html`."""

import json
from pathlib import Path
from typing import Any

from esopt.experiments.reports import html
from esopt.experiments.run import budget, storage
from esopt.experiments.sweep import diagnostics, figures, statistics
from esopt.experiments.sweep.results import Results
from esopt.experiments.sweep.store import Store


def _settings_table(results: Results) -> dict[str, list[str]]:
    """Each field's value for each method, before tuning."""
    firsts: list[dict[str, Any]] = [results.of(method)[0].cell.settings for method in results.methods]
    names = dict.fromkeys(
        name for settings in firsts for name in settings if name not in ("seed", "steps", results.axis)
    )
    return {name: [json.dumps(candidate[name]) if name in candidate else "" for candidate in firsts] for name in names}


def write(store: Store) -> Results:
    """Returns what it wrote."""
    with storage.taking_turns(store.path):
        results = Results(store)
        _write(store, results)
        # With no lock, we may just have overwritten the newer report of another part.
        while not isinstance(store.path, Path) and (newer := Results(store)).cells != results.cells:
            results = newer
            _write(store, results)
    return results


def _write(store: Store, results: Results) -> None:
    storage.replace_text(store.results, results.as_csv())
    page = html.render(
        "sweep.html.jinja",
        name=store.path.name,
        results=results,
        setting=results.setting,
        settings=_settings_table(results),
        fewest_seeds=statistics.FEWEST_SEEDS,
        regime=figures.regime(results),
        curves={unit: figures.learning_curves(results, unit) for unit in dict.fromkeys((results.unit, *budget.COSTS))},
        skills=list(diagnostics.skills(results)),
        writing=list(diagnostics.writing(results)),
        writing_titles=diagnostics.WRITING,
        reads=figures.over_training(results, diagnostics.READS),
        collapse=figures.over_training(results, diagnostics.COLLAPSE),
        correlations=list(diagnostics.correlations(results)),
        variance=figures.gradient_variance(results),
    )
    storage.replace_text(store.report, page)
