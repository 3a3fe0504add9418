"""Draws the docs' figures from finished sweeps: `python docs/make_figures.py FOLDER`.

FOLDER holds the work directories that the docs' commands name. A figure whose sweeps are missing stays as it is.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from esopt.experiments.reports import html
from esopt.experiments.sweep import crossing_map, diagnostics, figures
from esopt.experiments.sweep.results import Results
from esopt.experiments.sweep.store import Store


def headline(lock: Results, stories: Results) -> Figure:
    titles = ["A small MLP: episodes needed for a lock", "SmolLM2-135M: success after 256 episodes"]
    figure, grid = html.panels(titles, "", 3.4, 2)
    for axes, results, label in zip(grid, (lock, stories), ("filler turns", "filler tokens a decision"), strict=True):
        figures.draw_regime(axes, results)
        axes.set_xlabel(label)
    figures.add_legend(figure, grid)
    return figure


def lock_map(*sweeps: Results) -> Figure | None:
    return crossing_map.figure(dict(zip(("1 skill", "2 skills", "4 skills"), sweeps, strict=True)))


def depot(results: Results) -> Figure | None:
    # Or the caption would have their paths.
    results.settings = {**results.settings, "model.name": "SmolLM2-135M-Instruct after SFT,", "env.name": "the depot"}
    return figures.over_training(results, _READS)


_CURVES = {unit: partial(figures.learning_curves, unit=unit) for unit in ("episodes", "tokens", "seconds")}
_READS = {name: diagnostics.READS[name] for name in ("eval/oracle_read", "eval/misleading_read")}
FIGURES: dict[str, tuple[Callable[..., Figure | None], list[str]]] = {
    "headline": (headline, ["lock1", "horizon_lm"]),
    "lock_map": (lock_map, ["lock1", "lock2", "lock4"]),
    **{f"horizon_lm_{unit}": (draw, ["horizon_lm"]) for unit, draw in _CURVES.items()},
    "cope_lm": (_CURVES["episodes"], ["cope_lm"]),
    "skills_long": (partial(figures.over_training, metrics=_READS), ["skills_long"]),
    "depot": (depot, ["depot"]),
    "collapse_lm_success": (_CURVES["episodes"], ["collapse_lm"]),
    "collapse_lm": (partial(figures.over_training, metrics=diagnostics.COLLAPSE), ["collapse_lm"]),
}

if __name__ == "__main__":
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})  # Small files, and the same each time.
    for name, (draw, folders) in FIGURES.items():
        stores = [Store(Path(sys.argv[1], folder)) for folder in folders]
        if all(store.manifest.exists() for store in stores) and (figure := draw(*map(Results, stores))):
            figure.savefig(Path(__file__).parent / "figures" / f"{name}.svg", metadata={"Date": None, "Creator": None})
