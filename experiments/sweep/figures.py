"""The figures of a sweep's report."""

import itertools
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, PercentFormatter

from esopt.experiments.reports import html
from esopt.experiments.sweep import diagnostics, statistics
from esopt.experiments.sweep.results import Results

_MOST_COLUMNS = 3


def _style(results: Results, method: str) -> dict[str, Any]:
    return {"color": f"C{results.methods.index(method) % 10}", "label": method}


def _mark_horizons(axes: Axes, results: Results) -> None:
    """They are evenly spaced, since they may start at 0 and then double."""
    axes.set_xticks(range(len(results.horizons)), ["default" if h is None else f"{h:,}" for h in results.horizons])


def _use_log_scale(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.yaxis.set_minor_formatter("")


def add_legend(figure: Figure, grid: Sequence[Axes]) -> None:
    lines = {label: line for axes in grid for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    if lines:
        figure.legend(lines.values(), lines.keys(), loc="outside right upper", frameon=False)


def _finish(results: Results, figure: Figure, grid: Sequence[Axes]) -> Figure:
    # Inside the image, so that a copy of it still says what it shows.
    figure.supxlabel(textwrap.fill(results.setting, 150), x=0.01, ha="left", fontsize=9, color="#666", parse_math=False)
    add_legend(figure, grid)
    return figure


def regime(results: Results) -> Figure:
    title = f"{results.tasks} {results.measure}" if results.target is None else f"{results.unit} to reach the target"
    figure, grid = html.panels([title.capitalize()], results.axis, 3.4, 1)
    draw_regime(grid[0], results)
    return _finish(results, figure, grid)


def draw_regime(axes: Axes, results: Results) -> None:
    """Each method's estimate by horizon, and the crossings."""
    _mark_horizons(axes, results)
    estimates = [results.estimates(horizon) for horizon in results.horizons]
    for number, method in enumerate(results.methods):
        shift = 0.03 * (number - (len(results.methods) - 1) / 2)  # Keeps the intervals apart.
        if points := [(place + shift, *row[method][:3]) for place, row in enumerate(estimates) if method in row]:
            places, medians, lows, highs = np.array(points).T
            highs = np.where(np.isinf(highs), results.settings["budget.amount"], highs)
            axes.plot(places, medians, "o-", markersize=4, **_style(results, method))
            axes.vlines(places, lows, highs, color=_style(results, method)["color"])
    for number, each in enumerate(results.crossings(), 1):
        run = np.log1p(np.array(results.horizons, float))
        middle, low, high = np.interp(np.log1p([each.horizon, each.low, each.high]), run, range(len(run)))
        # Along the foot of the panel, one above the other, since their intervals may overlap.
        style = {"color": _style(results, each.behind)["color"], "transform": axes.get_xaxis_transform()}
        axes.plot([low, high], [0.04 * number] * 2, "|:", **style)
        axes.plot(middle, 0.04 * number, "D", markersize=5, label=f"{each.ahead} overtakes {each.behind}", **style)
    if results.measure == "success":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif results.target is not None and any(estimate.median > 0 for row in estimates for estimate in row.values()):
        _use_log_scale(axes)


def _title(results: Results, horizon: int | None) -> str:
    return "" if horizon is None else f"{results.axis} = {horizon}"


def _mark_costs(axes: Axes, unit: str) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if unit != "seconds" else "{x:g}")


def _draw_seeds(
    axes: Axes, results: Results, method: str, curves: Sequence[np.ndarray], bounds: statistics.Bounds
) -> None:
    """Their median and its interval; or a line for each, if a target ends them at different costs."""
    style = _style(results, method)
    if results.target is not None:
        for curve in curves:
            axes.plot(*curve.T, linewidth=1, alpha=0.8, **style)
    elif curves:
        places, medians, lows, highs = statistics.band(curves, bounds).T
        axes.plot(places, medians, "o-", markersize=3, **style)
        axes.fill_between(places, lows, highs, color=style["color"], alpha=0.15, linewidth=0)


def learning_curves(results: Results, unit: str) -> Figure:
    titles = [_title(results, horizon) for horizon in results.horizons]
    columns = min(len(titles), _MOST_COLUMNS)
    figure, grid = html.panels(titles, unit, 3.2 * -(-len(titles) // columns), columns)
    for axes, horizon in zip(grid, results.horizons, strict=True):
        for findings in results.at(horizon):
            curves = [results.points(run, unit) for run in findings.runs.values()]
            _draw_seeds(axes, results, findings.cell.method, curves, results.bounds)
        _mark_costs(axes, unit)
        if results.measure == "success":
            axes.set_ylim(*np.clip(axes.get_ylim(), -0.01, 1.01))
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for axes in grid[::columns]:
        axes.set_ylabel(f"{results.tasks} {results.measure}")
    return _finish(results, figure, grid)


def over_training(results: Results, metrics: Mapping[str, str]) -> Figure | None:
    """A row for each horizon, and a panel for each of the `metrics` that was measured."""
    shown = [name for name in metrics if any(diagnostics.series(findings, name) for findings in results.cells)]
    if not shown:
        return None
    panels = list(itertools.product(results.horizons, shown))
    titles = [f"{metrics[name]}\n{_title(results, horizon)}".strip() for horizon, name in panels]
    figure, grid = html.panels(titles, results.unit, 0.6 + 2.4 * len(results.horizons), len(shown))
    for axes, (horizon, name) in zip(grid, panels, strict=True):
        for findings in results.at(horizon):
            _draw_seeds(
                axes, results, findings.cell.method, diagnostics.series(findings, name), diagnostics.BOUNDS[name]
            )
        _mark_costs(axes, results.unit)
    return _finish(results, figure, grid)


def gradient_variance(results: Results) -> Figure | None:
    """Each method's variance is divided by its first measured one, since ES's has other units."""
    figure, (axes,) = html.panels(["Gradient variance, against the shortest horizon"], results.axis, 3.4, 1)
    _mark_horizons(axes, results)
    for method in results.methods:
        measured = [
            (place, findings.variance["variance"], findings.variance["variance_error"])
            for place, findings in enumerate(results.of(method))
            if findings.variance and findings.variance["variance"] > 0
        ]
        if measured:
            places, variances, errors = np.array(measured).T
            first = variances[0]
            axes.errorbar(places, variances / first, errors / first, fmt="o-", markersize=4, **_style(results, method))
    if not axes.containers:
        return None
    _use_log_scale(axes)
    return _finish(results, figure, [axes])
