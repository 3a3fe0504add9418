"""The tasks of training or of evaluation, from the files that a config names."""

import dataclasses
import functools
import hashlib
import random
from collections.abc import Hashable
from pathlib import Path

from esopt.models.errors import UserError
from esopt.rl.config import EnvConfig
from esopt.rl.tasks import files, records
from esopt.rl.tasks.files import Columns, Task

_HELD_OUT = 5  # One in so many.


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    path: Path
    tasks: tuple[Task, ...]

    @functools.cached_property
    def keys(self) -> frozenset[Hashable]:
        return frozenset(map(_key, self.tasks))

    def task(self, seed: int) -> Task:
        return self.tasks[seed % len(self.tasks)]


def load(config: EnvConfig, split: str, image_column: str | None = None) -> Split:
    """Without an evaluation file, a fifth of the training file is held out."""
    path = config.train_file if split == "train" else config.eval_file or config.train_file
    if path is None:
        raise UserError(
            "There is no file of tasks. Give --config.env.train_file=FILE; `esopt data FILE` shows how it is read."
        )
    columns, file = Columns(config.question_column, config.answer_column, image_column), Path(path).expanduser()
    return _load(file, columns, split == "train", config.eval_file is None, records.version(file))


@functools.lru_cache(maxsize=4)
def _load(path: Path, columns: Columns, for_training: bool, is_divided: bool, _version: object) -> Split:
    tasks = list(files.read_tasks(str(path), columns))
    if is_divided:
        # By content, so that the order of the rows does not matter, and a repeated question stays on one side.
        subjects = sorted(set(map(_subject, tasks)))
        if len(subjects) < 2:
            raise UserError(f"{path} has too few different tasks to hold any out. Add some, or give env.eval_file.")
        held_out = set(subjects[: max(len(subjects) // _HELD_OUT, 1)])
        tasks = [task for task in tasks if (_subject(task) in held_out) != for_training]
    if for_training or is_divided:
        random.Random(0).shuffle(tasks)  # A step takes consecutive tasks, and files are often sorted.
    return Split(path, tuple(tasks))


def _key(task: Task) -> tuple[str, str | None]:
    return " ".join(task.question.casefold().split()), task.image


def _subject(task: Task) -> bytes:
    return hashlib.sha256((task.image or _key(task)[0]).encode()).digest()
