"""`report.html`: one self-contained page with a run's curves, transcripts and settings."""

import base64
import importlib.resources
import io
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from esopt.experiments import jsonl, manifest
from esopt.experiments.workdir import Workdir

Panels = Mapping[str, Mapping[str, str]]  # Title -> metric -> label.

_LEARNING: Panels = {
    "Success": {"eval/success": "held out", "train/success": "training"},
    "Reward": {"eval/reward": "held out", "train/reward": "training"},
}
_DIAGNOSTICS: Panels = {
    "Tied rewards": {"es/tied_populations": "populations so far", "es/tied_pairs": "pairs in the step"},
    "σ": {"es/sigma": ""},
    "Relative distance from the start": {"weights/relative_distance": ""},
    "Truncations and errors": {
        "train/truncations": "truncated episodes",
        "train/cut_replies": "cut replies",
        "train/env_errors": "environment errors",
    },
    "Generated tokens": {"train/generated_tokens": ""},
    "Seconds a step": {"time/step_seconds": ""},
}


def _plot(rows: Sequence[Mapping[str, Any]], panels: Panels, columns: int, height: float) -> str:
    """An SVG image as a data URL."""
    figure = Figure(figsize=(10, height), layout="constrained")
    grid = figure.subplots(len(panels) // columns, columns, sharex=True, squeeze=False)
    for axes, (title, series) in zip(grid.flat, panels.items(), strict=True):
        for metric, label in series.items():
            if points := [(row["step"], row[metric]) for row in rows if metric in row]:
                sparse = len(points) == 1 or metric.startswith(("eval/", "weights/"))
                axes.plot(*zip(*points, strict=True), "o-" if sparse else "-", label=label, markersize=4)
        axes.set_title(title, loc="left", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if len(series) > 1 and axes.lines:
            axes.legend(frameon=False, fontsize=9)
    for axes in grid[-1]:
        axes.set_xlabel("step")
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def report(workdir: str | os.PathLike[str]) -> Path:
    """Writes the run's `report.html` from its logs, and returns the path."""
    return write(Workdir(workdir))


def write(workdir: Workdir) -> Path:
    stored, rows = manifest.read(workdir), jsonl.read(workdir.metrics)
    evaluations = [row for row in rows if "eval/success" in row]
    episodes = jsonl.read(workdir.episodes)
    shown_steps = sorted({episode["step"] for episode in episodes[:1] + episodes[-1:]})
    source = importlib.resources.files("esopt.experiments").joinpath("report.html.jinja").read_text("utf-8")
    page = (
        jinja2.Environment(autoescape=True, trim_blocks=True)
        .from_string(source)
        .render(
            name=workdir.path.name,
            config=stored["config"],
            settings={name: json.dumps(value) for name, value in (stored["config"] | stored["conditions"]).items()},
            step=rows[-1]["step"] if rows else 0,
            totals={
                key: sum(row.get(key, 0) for row in rows)
                for key in ("train/episodes", "train/generated_tokens", "time/step_seconds")
            },
            evaluations=evaluations,
            learning=_plot(rows, _LEARNING, columns=2, height=3.4),
            diagnostics=_plot(rows, _DIAGNOSTICS, columns=3, height=5),
            transcripts={step: [episode for episode in episodes if episode["step"] == step] for step in shown_steps},
        )
    )
    jsonl.replace_file(workdir.report, page)
    return workdir.report
