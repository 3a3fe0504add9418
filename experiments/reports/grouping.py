"""Sorts runs into groups that differ only in their seeds, and finds the settings in which the groups differ."""

import collections
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from esopt.core.errors import UserError
from esopt.experiments.configs.schema import EVALUATION, Config, as_json, fields, run_settings
from esopt.experiments.run import jsonl, manifest, scores
from esopt.experiments.run.workdir import Workdir
from esopt.rl.config import WITH_QUESTIONS

# Fields that a resume may change do not decide the result.
_INCIDENTAL = {name for name, field, _ in fields(Config()) if field.metadata["resumable"]} - {"model.name"} | {"seed"}


class Run(NamedTuple):
    name: str
    stored: dict[str, Any]  # Its manifest.
    rows: list[dict[str, float]]

    @property
    def seed(self) -> int:
        return self.stored["config"].get("seed", 0)

    @property
    def evaluations(self) -> list[dict[str, float]]:
        return [row for row in self.rows if "eval/reward" in row]


class Group(NamedTuple):
    settings: dict[str, Any]
    runs: list[Run]

    @property
    def name(self) -> str:
        return ", ".join(run.name for run in self.runs)


def read(paths: Sequence[str | os.PathLike[str]]) -> list[Run]:
    """Each is named by as much of its path as tells it from the others."""
    workdirs = list({str(workdir.path): workdir for workdir in map(Workdir, paths)}.values())
    levels = zip(*(workdir.path.parts[:-1] for workdir in workdirs), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    runs = []
    for workdir in workdirs:
        if (workdir.path / "sweep.json").exists():
            raise UserError(f"{workdir.path} is a sweep. Compare it with other sweeps, or name runs in its cells.")
        stored, rows = manifest.read(workdir), scores.without_guesses(jsonl.read(workdir.metrics))
        runs.append(Run("/".join(workdir.path.parts[shared:]), stored, rows))
        if not runs[-1].evaluations:
            raise UserError(f"The run in {workdir.path} has no evaluation yet. Wait for one, or leave it out.")
    return runs


def _settings(stored: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A branch has its parent's in place of a model's name, so that branches of each seed's own parent are alike."""
    config = as_json(run_settings(manifest.stored_config(dict(stored))))
    settings = {name: value for name, value in config.items() if name not in _INCIDENTAL}
    if extensions := stored.get("extensions"):
        settings["extended after step"] = [extension["step"] for extension in extensions]
    if parent := stored.get("parent"):
        settings["model.name"] = f"step {parent['step']} of a run of {parent['config']['algorithm']}"
        settings |= _settings(parent, "parent ")
    for name, digest in stored.get("inputs", {}).items():
        if isinstance(digest, dict) and not parent:
            settings["model's digest"] = digest["weights"][:12]
        elif isinstance(digest, str):
            settings[f"{name}'s digest"] = digest[:12]
    return {prefix + name: value for name, value in settings.items()}


def by_settings(runs: Sequence[Run]) -> list[Group]:
    """A repeat of a seed is no further sample, so it goes into a group of its own."""
    groups: dict[tuple[str, int], Group] = {}
    repeats = collections.Counter[tuple[str, int]]()
    for run in runs:
        settings = _settings(run.stored)
        key = json.dumps(settings, sort_keys=True)
        groups.setdefault((key, repeats[key, run.seed]), Group(settings, [])).runs.append(run)
        repeats[key, run.seed] += 1
    return list(groups.values())


def differences(groups: Sequence[Group]) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """The groups' values of the settings on which they disagree, and of those that only some of them have."""
    disagreeing, partial = {}, {}
    for name in dict.fromkeys(name for group in groups for name in group.settings):
        values = [
            json.dumps(each.settings[name], ensure_ascii=False) if name in each.settings else "" for each in groups
        ]
        if len(set(values) - {""}) > 1 or ("" in values and name in ("lora.rank", "extended after step")):
            disagreeing[name] = values
        elif "" in values:
            partial[name] = values
    return disagreeing, partial


def of_evaluation(groups: Sequence[Group], names: Sequence[str]) -> list[str]:
    """Those of the settings with these `names` that change what an evaluation measures."""
    is_divided = any(each["env.name"] in WITH_QUESTIONS and not each.get("env.eval_file") for each, _ in groups)
    ignored = ("model.name", "env.eval_sets", *(() if is_divided else ("env.train_file",)))
    return [name for name in names if name.startswith(EVALUATION) and not name.startswith(ignored)]
