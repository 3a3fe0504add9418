"""A sweep's folder. Each finished piece of work leaves a small JSON file, which tells a resume to skip it."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from esopt.core import text_io
from esopt.core.errors import UserError, check_known_fields
from esopt.experiments.configs import manifest_format
from esopt.experiments.configs.schema import Config, as_dict, as_json, fields
from esopt.experiments.run import storage
from esopt.experiments.run.storage import AnyPath
from esopt.experiments.sweep.plan import Cell

FORMAT, VERSION = "esopt-sweep", 1


def read(path: AnyPath) -> Any:
    """None if the file is absent."""
    if (text := text_io.read_if_present(path)) is None:
        return None
    return text_io.parse_json_object(text, path, "Restore it from a copy, or delete it to make it again.")


def write(path: AnyPath, content: dict[str, Any]) -> None:
    storage.make_folder(path.parent)
    storage.replace_text(path, json.dumps(content, indent=2) + "\n")


class Store:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = storage.locate(path)
        self.manifest = self.path / "sweep.json"
        self.results = self.path / "results.csv"
        self.report = self.path / "report.html"

    def folder(self, cell: Cell) -> AnyPath:
        return self.path / "cells" / cell.name

    def run(self, cell: Cell, seed: int) -> AnyPath:
        return self.folder(cell) / f"seed-{seed}"

    def trial(self, cell: Cell, trial: int, seed: int) -> AnyPath:
        return self.folder(cell) / f"trial-{trial}-seed-{seed}"

    def note(self, cell: Cell, topic: str) -> AnyPath:
        """Topics: plan, start, tuning, variance and failures."""
        return self.folder(cell) / f"{topic}.json"

    def read_note(self, cell: Cell, topic: str) -> Any:
        return read(self.note(cell, topic))

    @staticmethod
    def result(run: AnyPath) -> AnyPath:
        return run / "result.json"

    @contextlib.contextmanager
    def claim(
        self, cells: Sequence[Cell], in_part: Sequence[Cell], axis: str, command: dict[str, Any], is_new: bool
    ) -> Iterator[None]:
        """Writes the plans of `cells`, which may add methods, horizons and seeds, and locks the cells `in_part`.

        `command` holds the `choices` and `defaults` behind the cells. `is_new` says that they were planned before the
        sweep had a manifest.
        """
        self._check_ours()
        with contextlib.ExitStack() as held:
            with storage.taking_turns(self.path):
                before = self.read_manifest() if self.manifest.exists() else None
                if is_new and before and before.get("defaults") != command["defaults"]:
                    raise UserError(
                        f"Another command has just begun a sweep in {self.path}, with other defaults or another "
                        "model.dtype. To join it, run this command again."
                    )
                if before and any(map(self.is_begun, before["cells"])):
                    command = {key: before[key] for key in command if key in before}
                for cell in cells:
                    self._check_unchanged(cell)
                for cell in in_part:  # Lock all now, so that no other command changes a waiting cell's plan.
                    held.enter_context(storage.sole_use(self.folder(cell)))
                for cell in cells:
                    plan = self.note(cell, "plan")
                    if cell in in_part and not self.has_runs(cell):
                        for stale in self.folder(cell).glob("*.json"):
                            if stale != plan:  # Another part's report may be reading the plan.
                                stale.unlink()
                    if cell in in_part or not plan.exists():
                        write(plan, dataclasses.asdict(cell))
                now = {"format": FORMAT, "version": VERSION, "axis": axis, "cells": [cell.name for cell in cells]}
                now |= command
                if now != before:
                    write(self.manifest, now)  # Last, since a report needs the plan of every cell that it names.
            yield

    def _check_ours(self) -> None:
        existing = [path for path in (self.results, self.report, self.path / "config.json") if path.exists()]
        # If there is a lock file, the cells belong to a sweep that has not yet written its sweep.json.
        if (self.path / "cells").exists() and not (self.path / storage.LOCK).exists():
            existing.append(self.path / "cells")
        if existing and not self.manifest.exists():
            raise UserError(f"{self.path} is not a sweep, yet it holds {existing[0].name}. Choose another --workdir.")

    def read_manifest(self) -> dict[str, Any]:
        manifest = read(self.manifest)
        if (manifest.get("format"), manifest.get("version")) != (FORMAT, VERSION):
            raise UserError(
                f"{self.manifest} has format {manifest.get('format')!r}, version {manifest.get('version')}; this "
                f"release reads {FORMAT!r}, version {VERSION}. Upgrade esopt-jax, or choose another --workdir."
            )
        return manifest

    def cell(self, name: str) -> Cell:
        path = self.path / "cells" / name / "plan.json"
        try:
            plan = read(path)
            check_known_fields(plan, (field.name for field in dataclasses.fields(Cell)), path)
            cell = Cell(**plan)
            manifest_format.check_fields(cell.settings, path)
            return cell
        except TypeError as error:
            raise UserError(
                f"{path} is missing or damaged. Delete it, and run the same `esopt sweep` again."
            ) from error

    def has_runs(self, cell: Cell) -> bool:
        return any(self.folder(cell).glob("*/config.json"))

    def is_begun(self, name: str) -> bool:
        """Whether the cell has runs, which fix its plan."""
        folder = self.path / "cells" / name
        return any(folder.glob("*/config.json")) and (folder / "plan.json").exists()

    def _check_unchanged(self, cell: Cell) -> None:
        if not self.is_begun(cell.name):
            return
        before, now = (_fixed_part(plan) for plan in (self.cell(cell.name), cell))
        if changed := [name for name in now if before.get(name, now[name]) != now[name]]:
            name = changed[0]
            raise UserError(
                f"Cannot resume the sweep in {self.path}: {name} was {json.dumps(before[name])} and is now "
                f"{json.dumps(now[name])}. Use the original settings or a new --workdir, or delete "
                f"{self.folder(cell)} to run that cell again."
            )


def _fixed_part(cell: Cell) -> dict[str, Any]:
    resumable = {name for name, field, _ in fields(Config()) if field.metadata["resumable"]}
    # The model is fixed because finished runs are never checked again, and eval_every so that curves share points.
    free = resumable - {"model.name", "model.revision", "eval_every"}
    settings = as_json(as_dict(cell.config({})))  # Includes the settings of add-ons that are off.
    return {
        **{name: value for name, value in settings.items() if name not in free},
        **{f"the digest of {name}": digest for name, digest in cell.task_digests.items()},
        "the list of tuning candidates": cell.candidates,
        "sweep.tuning_seeds": cell.tuning_seeds,
        "sweep.tuning_share": cell.tuning_share,
        "sweep.tuning_tasks": cell.tuning_tasks,
    }
