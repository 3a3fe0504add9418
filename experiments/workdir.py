"""A run's folder: where its files are, and who may write there."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from esopt.models.errors import UserError, writing_to


def acquire(file: Path) -> filelock.BaseFileLock:
    """Locks the folder that `file` is in, which is made if need be."""
    lock = filelock.FileLock(file, timeout=0)
    with writing_to(file.parent):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise UserError(
                f"Another process is training in {file.parent}. Wait for it, stop it, or choose another --workdir."
            ) from error
    return lock


class Workdir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(path):
            raise UserError(f"--workdir={path} is a URL. Name a folder on a local or mounted disk.")
        self.path = Path(path).expanduser().resolve()
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.history = self.path / "history.jsonl"
        self.episodes = self.path / "episodes.jsonl"
        self.report = self.path / "report.html"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.model_files = self.path / "model_files"  # Config and tokenizer, so that export needs no base model.
        self.start = self.model_files / "model.safetensors"  # Only of a small policy, which no hub has.
        self.superseded = self.path / "superseded"  # The logs as they were before a resume cut them back.
        self._lock = self.path / ".lock"

    @property
    def _contents(self) -> list[Path]:
        return [
            self.metrics,
            self.history,
            self.episodes,
            self.report,
            self.tensorboard,
            self.checkpoints,
            self.model_files,
            self.superseded,
            self.config,  # Last, so that a folder which is half cleared is still known as ours.
        ]

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Sole use of the folder. The system frees the lock when the process ends, however it ends.

        A new run that fails before its first update leaves nothing behind.
        """
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        had_lock_file = self._lock.exists()
        lock = acquire(self._lock)
        is_new = False
        try:
            is_new = self._is_new()
            yield
        except BaseException:
            abandoned = is_new and not self._has_progress()
            if abandoned:
                self._clear()
            if not had_lock_file and (abandoned or not is_new):
                self._lock.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # Folders that are not empty stay.
                for folder in created:
                    folder.rmdir()
            raise
        finally:
            lock.release()

    def _is_new(self) -> bool:
        found = [path for path in self._contents if path.exists()]
        if found and self.config not in found:
            raise UserError(
                f"{self.path} has no config.json, yet it holds {found[0].name}, which a new run would "
                "overwrite. Choose another --workdir."
            )
        return not found

    def _has_progress(self) -> bool:
        logged_steps = self.metrics.read_bytes().count(b"\n") if self.metrics.exists() else 0
        return logged_steps > 1 or any(self.checkpoints.glob("[0-9]*"))

    def _clear(self) -> None:
        for path in self._contents:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
