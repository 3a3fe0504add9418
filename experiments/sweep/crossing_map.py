"""One page that sets sweeps side by side, to show how a second setting moves the crossing."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from esopt.core.errors import UserError
from esopt.experiments.reports import html
from esopt.experiments.sweep import figures
from esopt.experiments.sweep.results import Results
from esopt.experiments.sweep.store import Store

_LONGEST_LABEL = 60  # More would leave the map no room.


def _flat_settings(results: Results) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in results.settings.items():
        flat |= {f"{name}.{key}": inner for key, inner in value.items()} if isinstance(value, dict) else {name: value}
    return {name: value for name, value in flat.items() if name != results.axis}


def by_label(stores: Sequence[Store]) -> dict[str, Results]:
    """Each is labelled with the settings of the task in which the sweeps differ, or else with its folder."""
    sweeps = [Results(store) for store in stores]
    for store, results in zip(stores, sweeps, strict=True):
        if results.axis != sweeps[0].axis or None in results.horizons:
            raise UserError(f"{store.path} does not sweep {sweeps[0].axis}. Compare sweeps along the same axis.")
    settings = list(map(_flat_settings, sweeps))
    names = dict.fromkeys(name for name in itertools.chain(*settings) if name.startswith(("env.", "model.", "small.")))
    differing = [name for name in names if any(each.get(name) != settings[0].get(name) for each in settings)]
    labels = [", ".join(f"{name} = {json.dumps(each.get(name))}" for name in differing) for each in settings]
    if not all(0 < len(label) <= _LONGEST_LABEL for label in labels) or len(set(labels)) < len(labels):
        labels = [str(store.path) for store in stores]
    return dict(zip(labels, sweeps, strict=True))


def _draw_row(axes: Axes, row: int, results: Results, colours: dict[str, str]) -> None:
    """Which of the two methods in `colours` is ahead at each horizon, and where that changes."""
    for horizon in results.horizons:
        leads, colour, label = results.leads(horizon), "#bbb", "neither is clearly ahead"
        for one, other in itertools.permutations(colours):
            if other in leads.get(one, ()):
                colour, label = colours[one], f"{one} is ahead"
        axes.plot(np.log1p(horizon or 0), row, "s", markersize=15, color=colour, label=label)
    for each in results.crossings():
        if {each.ahead, each.behind} == colours.keys():
            middle, low, high = np.log1p([each.horizon, each.low, each.high])
            axes.plot([low, high], [row, row], "k|-", markersize=9)
            axes.plot(middle, row, "ko", label="crossing, with its interval")


def figure(sweeps: dict[str, Results]) -> Figure | None:
    """A row for each sweep, and a panel for the first method beside each other one."""
    first, *rivals = methods = list(dict.fromkeys(method for results in sweeps.values() for method in results.methods))
    if not rivals:
        return None
    horizons = sorted({horizon or 0 for results in sweeps.values() for horizon in results.horizons})
    titles, axis = [f"{first} and {rival}" for rival in rivals], next(iter(sweeps.values())).axis
    drawing, grid = html.panels(titles, axis, (1.2 + 0.5 * len(sweeps)) * len(rivals), 1)
    for axes, rival in zip(grid, rivals, strict=True):
        for row, results in enumerate(sweeps.values()):
            if {first, rival} <= set(results.methods):
                _draw_row(axes, row, results, {method: f"C{methods.index(method) % 10}" for method in (first, rival)})
        axes.set_xticks(np.log1p(horizons), [f"{horizon:,}" for horizon in horizons])
        axes.set_yticks(range(len(sweeps)), list(map(html.literal, sweeps)))
        axes.set_ylim(-0.6, len(sweeps) - 0.4)
    figures.add_legend(drawing, grid)
    return drawing


def page(stores: Sequence[Store]) -> str:
    sweeps = by_label(stores)
    regimes = {label: figures.regime(results) for label, results in sweeps.items()}
    return html.render("sweeps.html.jinja", name="Crossings", sweeps=sweeps, map=figure(sweeps), regimes=regimes)
