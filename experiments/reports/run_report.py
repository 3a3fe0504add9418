"""`report.html`: one self-contained page with a run's curves, transcripts and settings."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib.ticker import MaxNLocator

from esopt.core.text_io import read_if_present
from esopt.experiments.reports import dialogues, html
from esopt.experiments.run import jsonl, manifest, scores, storage
from esopt.experiments.run.storage import AnyPath
from esopt.experiments.run.workdir import Workdir
from esopt.experiments.sweep.store import Store
from esopt.rl.diagnostics import skill_audit
from esopt.rl.diagnostics.collapse import proxies

Panels = dict[str, dict[str, str]]  # Title -> metric -> label.

_ES: Panels = {
    "Tied rewards": {"es/tied_populations": "populations so far", "es/tied_pairs": "pairs in the step"},
    "σ": {"es/sigma": ""},
    "Step size": {"es/step_size": ""},
}
_GRADIENTS: Panels = {
    "Tied rewards": {"pg/tied_steps": "steps so far", "pg/tied_groups": "groups in the step"},
    "Entropy and KL": {"pg/entropy": "entropy", "pg/kl": "KL to the start"},
    "Gradient norm": {"pg/grad_norm": ""},
    "Sampler-trainer gap": {"pg/sampler_gap": "mean", "pg/sampler_gap_max": "largest"},
}
_DIAGNOSTICS: Panels = {
    "Truncations and errors": {
        "train/truncations": "truncated episodes",
        "train/cut_replies": "cut replies",
        "train/env_errors": "environment errors",
    },
    "Generated tokens": {"train/generated_tokens": ""},
    "Seconds a step": {"time/step_seconds": ""},
}
_IF_MEASURED: Panels = {
    "SFT loss": {"sft/loss": ""},
    "SFT gradient norm": {"sft/grad_norm": ""},
    "Skills read": {"eval/oracle_read": "oracle", "eval/misleading_read": "misleading"},
    "Groups with no success": {"cope/groups_without_signal": ""},
    "CoPE loss": {"cope/loss": ""},
    "Groups kept": {"snr/kept": ""},
    "Information and entropy": {"collapse/mi": "mutual information", "collapse/conditional_entropy": "entropy"},
    "Parts of the gradient": {"pg/grad_norm_task": "task", "pg/grad_norm_regularizer": "regulariser"},
    "Best objective": {"eoh/best": ""},
    "Playbook": {"combee/lessons": "bullets", "combee/candidates": "candidates"},
    "Batch size": {"combee/batch_size": ""},
    "Lines of the skill": {"skill/lines": ""},
    "Writing calls": {
        "writer/calls": "all",
        "writer/unusable": "unusable",
        "writer/cut": "cut",
        "writer/shortened": "input shortened",
        "writer/failed": "failed",
    },
    "Distance from the start": {"weights/relative_distance": ""},
}
# Any other metric is the user's, and gets a panel of its own.
_OUR_PREFIXES = {"step", "train", "eval", "time", "total", "weights", "compare", "es", "pg", "cope", "skillgate", "snr"}
_OUR_PREFIXES |= {"collapse", "combee", "eoh", "skill", "writer", "sft", "best"}
_OF_ENVIRONMENTS = re.compile(r"(train|eval)/(info/.*|env/[^/]+/(reward|success))", re.DOTALL)
_MOST_INFO_PANELS = 24  # The table has them all.


def _plot(rows: Sequence[Mapping[str, Any]], panels: Panels, marks: Sequence[int]) -> dict[str, str]:
    """An image for each title. Dotted lines stand at the steps in `marks`."""
    images = {}
    for title, series in panels.items():
        figure, axes = html.panel(title, "step")
        for metric, label in series.items():
            if points := [(row["step"], row[metric]) for row in rows if metric in row]:
                sparse = len(points) == 1 or metric.startswith(("eval/", "weights/"))
                axes.plot(*zip(*points, strict=True), "o-" if sparse else "-", label=label, markersize=4)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if len(series) > 1 and axes.lines:
            axes.legend(frameon=False, fontsize=9)
        for step in marks:
            axes.axvline(step, color="grey", linestyle=":")
        images[title] = html.image(figure)
    return images


def report(
    workdir: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], *, out: str | os.PathLike[str] | None = None
) -> AnyPath:
    """Writes the `report.html` of a run or a sweep from its logs, and returns the path.

    Given a list of runs or of sweeps, or `out`, it writes a page that compares them, by default to `comparison.html`.
    """
    # These are imported late, since SciPy would add seconds to the start of every run.
    workdirs = [workdir] if isinstance(workdir, str | os.PathLike) else list(workdir)
    if len(workdirs) != 1 or out is not None:
        from esopt.experiments.reports import comparison

        return comparison.write(workdirs, "comparison.html" if out is None else out)
    store = Store(workdirs[0])
    if not store.manifest.exists():
        return write(Workdir(workdirs[0]))
    from esopt.experiments.sweep import report as sweep_report

    sweep_report.write(store)
    return store.report


def write(workdir: Workdir) -> AnyPath:
    stored, rows = manifest.read(workdir), scores.without_guesses(jsonl.read(workdir.metrics))
    evaluations = [row for row in rows if "eval/reward" in row]
    marks = [extension["step"] for extension in stored.get("extensions", ())]
    latest = {name: value for row in rows for name, value in row.items()}
    candidates = [*_ES.items(), *_GRADIENTS.items(), *_IF_MEASURED.items(), *_DIAGNOSTICS.items()]
    measured = {title: series for title, series in candidates if latest.keys() & series.keys()}
    of_the_user = [name for name in latest if name.partition("/")[0] not in _OUR_PREFIXES]
    measured |= {name: {name: ""} for name in of_the_user}
    tasks = scores.kind_of_tasks(stored)
    info = sorted(filter(_OF_ENVIRONMENTS.fullmatch, latest), key=lambda name: "/info/" in name)
    for name in list(dict.fromkeys(name.partition("/")[2] for name in info))[:_MOST_INFO_PANELS]:
        measured[name] = {f"eval/{name}": tasks, f"train/{name}": "training"}
    sets = scores.set_names(latest)
    learning = {
        key.capitalize(): {f"eval/{key}": tasks, f"train/{key}": "training"}
        | {f"eval/set/{name}/{key}": f"set {name}" for name in sets}
        for key in ("success", "reward")
        if key == "reward" or "eval/success" in latest
    }
    page = html.render(
        "run.html.jinja",
        name=workdir.path.name,
        config=stored["config"],
        settings={name: json.dumps(value) for name, value in (stored["config"] | stored["conditions"]).items()},
        step=rows[-1]["step"] if rows else 0,
        totals={
            key: sum(row.get(key, 0) for row in rows)
            for key in ("train/episodes", "train/generated_tokens", "time/step_seconds")
        },
        tasks=tasks,
        evaluations=evaluations,
        remarks=scores.remarks(evaluations[-1]) if evaluations else [],
        sets=sets,
        parent=stored.get("parent"),
        extensions=stored.get("extensions", ()),
        learning=_plot(rows, learning, marks),
        diagnostics=_plot(rows, measured, marks),
        latest=latest,
        of_the_user=of_the_user + info,
        documents={path.name: text for path in workdir.documents if (text := read_if_present(path)) is not None},
        warning=proxies.warning(latest) if latest.get("step") else None,
        audit=skill_audit.by_length(jsonl.read(workdir.reads)),
        transcripts=dialogues.before_and_after(jsonl.read(workdir.transcripts)),
    )
    storage.replace_text(workdir.report, page)
    return workdir.report
