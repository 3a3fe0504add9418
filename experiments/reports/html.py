"""Self-contained HTML pages, in which all text is escaped and figures are embedded."""

import base64
import io
import math
from collections.abc import Sequence
from typing import Any

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def render(template: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("esopt.experiments.reports")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters["image"] = image
    return environment.get_template(template).render(values)


def panels(
    titles: Sequence[str], x_label: str, height: float, columns: int, width: float = 10, **options: Any
) -> tuple[Figure, list[Axes]]:
    figure, rows = Figure(figsize=(width, height), layout="constrained"), math.ceil(len(titles) / columns)
    grid = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for axes, title in zip(grid, titles, strict=False):
        axes.set_title(title, loc="left", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in grid[: len(titles)][-columns:]:
        axes.set_xlabel(x_label)
    for axes in grid[len(titles) :]:
        axes.remove()
    return figure, grid[: len(titles)]


def panel(title: str, x_label: str) -> tuple[Figure, Axes]:
    """One of the figures that a page lays out by itself, so that they stay legible in a narrow window."""
    figure, (axes,) = panels([literal(title)], x_label, 2.7, 1, width=4)
    return figure, axes


def literal(text: str) -> str:
    """Or Matplotlib would read a formula."""
    return text.replace("$", r"\$")


def image(figure: Figure) -> str:
    """An SVG image as a data URL."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
