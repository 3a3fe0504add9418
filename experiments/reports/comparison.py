"""One page that overlays the learning curves of several runs, with their seeds grouped."""

import os
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps, colors
from matplotlib.ticker import EngFormatter, MaxNLocator

from esopt.core.errors import UserError
from esopt.experiments.reports import grouping, html
from esopt.experiments.reports.grouping import Group, Run
from esopt.experiments.run import budget, scores, storage
from esopt.experiments.sweep import crossing_map, statistics
from esopt.experiments.sweep.store import Store

_AXES = {"steps": "step"} | {unit: total for unit, (_, total) in budget.COSTS.items()}
_COLOURS = [colors.to_hex(colormaps["tab20"](index)) for index in (*range(0, 20, 2), *range(1, 20, 2))]


def _estimate(values: Sequence[float], metric: str) -> statistics.Estimate:
    return statistics.estimate(values, bounds=(0, 1) if metric.endswith("success") else (-np.inf, np.inf))


def curve(runs: Sequence[Run], metric: str, axis: str) -> np.ndarray:
    """[points, 4]: the cost, and the median with its interval. It ends where the first of the seeds does."""
    points = [np.array([(row.get(axis, 0), row[metric]) for row in run.evaluations if metric in row]) for run in runs]
    if len(runs) == 1:
        return points[0][:, [0, 1, 1, 1]]
    if not (end := min(own[-1, 0] for own in points)):  # All cost nothing, as SFT does in episodes.
        shared = min(map(len, points))
        costs, values = np.zeros(shared), np.array([own[:shared, 1] for own in points])
    else:
        costs = np.unique(np.concatenate([own[own[:, 0] <= end, 0] for own in points]))
        values = np.array([np.interp(costs, *own.T) for own in points])
    return np.column_stack([costs, [_estimate(column, metric)[:3] for column in values.T]])


def _has(group: Group, metric: str) -> bool:
    return all(metric in run.evaluations[-1] for run in group.runs)


def _image(groups: Sequence[Group], metric: str, unit: str) -> str:
    figure, axes = html.panel(f"By {unit}", unit)
    for group, colour in zip(groups, _COLOURS, strict=False):
        if _has(group, metric):
            costs, median, low, high = curve(group.runs, metric, _AXES[unit]).T
            axes.plot(
                costs, median, "o-" if len(group.runs) == 1 or len(costs) < 12 else "-", color=colour, markersize=3
            )
            axes.fill_between(costs, low, high, color=colour, alpha=0.18, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return html.image(figure)


def write(workdirs: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str]) -> storage.AnyPath:
    if not os.fspath(out).lower().endswith((".html", ".htm")):
        raise UserError(f"--out={out} must name an .html file.")
    stores = list({str(store.path): store for store in map(Store, workdirs)}.values())
    are_sweeps = stores and all(store.manifest.exists() for store in stores)
    page, path = crossing_map.page(stores) if are_sweeps else _page(workdirs), storage.locate(out)
    storage.make_folder(path.parent)
    storage.replace_text(path, page)
    return path


def _page(workdirs: Sequence[str | os.PathLike[str]]) -> str:
    if not (runs := grouping.read(workdirs)):
        raise UserError("A comparison needs runs, and the list is empty.")
    if len(groups := grouping.by_settings(runs)) > len(_COLOURS):
        raise UserError(f"These runs have {len(groups)} different settings. Compare at most {len(_COLOURS)} at once.")
    kinds = {scores.kind_of_tasks(run.stored) for run in runs}
    prefixes = {"eval": f"{kinds.pop() if len(kinds) == 1 else 'evaluation'} tasks"}
    prefixes |= {
        f"eval/set/{name}": f"the set {name}" for run in runs for name in scores.set_names(run.evaluations[-1])
    }
    titles = {
        f"{prefix}/{key}": f"{key.capitalize()} on {tasks}"
        for prefix, tasks in prefixes.items()
        for key in ("success", "reward")
        if any(_has(group, f"{prefix}/{key}") for group in groups)
    }
    disagreeing, partial = grouping.differences(groups)
    return html.render(
        "comparison.html.jinja",
        name="Comparison",
        groups=list(zip(groups, _COLOURS, strict=False)),
        titles=titles,
        last=[
            {
                metric: _estimate([run.evaluations[-1].get(metric, 0) for run in group.runs], metric)
                for metric in (*_AXES.values(), *(metric for metric in titles if _has(group, metric)))
            }
            for group in groups
        ],
        axes=_AXES,
        images={
            metric: {f"{title} by {unit}": _image(groups, metric, unit) for unit in _AXES}
            for metric, title in titles.items()
        },
        disagreeing=disagreeing,
        partial=partial,
        unlike=grouping.of_evaluation(groups, list(disagreeing)),
        remarks={run.name: notes for run in runs if (notes := scores.remarks(run.evaluations[-1]))},
        has_branches=any("parent" in run.stored for run in runs),
        fewest_seeds=statistics.FEWEST_SEEDS,
    )
