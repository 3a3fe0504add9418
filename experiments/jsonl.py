"""Files that a crash cannot leave unreadable: JSON lines that only grow, and whole files put in place at once."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from esopt.models.errors import UserError, writing_to
from esopt.rl.text_files import read_text


def read(path: Path) -> list[dict[str, Any]]:
    """The rows, less a last one that a crash cut short. A file that is absent has none."""
    if not path.exists():
        return []
    lines = read_text(path).split("\n")
    rows = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError:
            if number == len(lines):
                break
            row = None
        if not isinstance(row, dict):
            raise UserError(f"Line {number} of {path} is not a JSON object. Restore the file from a copy.")
        rows.append(row)
    return rows


def append(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with writing_to(path):
        _write(path, "a", _lines(rows))


def rewrite(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    replace_file(path, _lines(rows))


def replace_file(path: Path, text: str) -> None:
    staged = path.with_name(f".{path.name}.tmp")
    with writing_to(path):
        try:
            _write(staged, "w", text)
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)


def _lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def _write(path: Path, mode: str, text: str) -> None:
    with path.open(mode, encoding="utf-8", errors="replace") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())  # A checkpoint must never be ahead of the logs.
