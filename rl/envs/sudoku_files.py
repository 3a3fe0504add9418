"""Reads puzzle files: JSON lines, a JSON list, or one puzzle a line as 81 characters."""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from esopt.models.errors import UserError
from esopt.rl.envs.sudoku_grids import Grid, conflict
from esopt.rl.text_files import read_text

_CELLS = {".": 0} | {str(digit): digit for digit in range(10)}
_EXPECTED = (
    'Give each puzzle as 9 lists of 9 digits or as 81 characters, with 0 or . for a blank, alone or under "puzzle".'
)


def read_puzzles(path: str) -> tuple[Grid, ...]:
    """In the file's order. Stored solutions are not read: a board is judged by the rules."""
    file = Path(path).expanduser()
    # Every concurrent episode has its own environment, and they share one reading.
    return _read(file, file.absolute(), file.stat().st_mtime_ns if file.exists() else None)


def select_puzzles(path: str, blanks: int | None) -> list[Grid]:
    every = read_puzzles(path)
    selected = [puzzle for puzzle in every if blanks in (None, puzzle.count(0))]
    if not selected:
        counts = sorted({puzzle.count(0) for puzzle in every})
        raise UserError(f"{path} has no puzzle with {blanks} blanks. Set env.horizon to one of {counts}.")
    return selected


@functools.lru_cache(maxsize=4)
def _read(file: Path, *_version: object) -> tuple[Grid, ...]:
    puzzles = []
    for place, entry in _entries(file):
        try:
            puzzles.append(_grid(entry))
        except (ValueError, RecursionError) as error:
            cause = f"it is not valid JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
            raise UserError(f"{file}, {place}: {cause}. {_EXPECTED}") from error
    if not puzzles:
        raise UserError(f"{file} holds no puzzle. {_EXPECTED}")
    return tuple(puzzles)


def _entries(file: Path) -> Iterator[tuple[str, Any]]:
    text = read_text(file)
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and re.match(r"\s*[\[{][ \t]*\n", text):  # One value, on many lines.
            raise UserError(f"{file}, line {error.lineno}: it is not valid JSON ({error.msg}). {_EXPECTED}") from error
        whole = None
    if isinstance(whole, dict):
        yield "puzzle 1", whole
    elif isinstance(whole, list):
        is_one_grid = all(_is_row(item) for item in whole) and len(whole) == 9
        yield from ((f"puzzle {number}", item) for number, item in enumerate([whole] if is_one_grid else whole, 1))
    else:
        for number, line in enumerate(text.split("\n"), 1):
            line = line.strip("\ufeff\x1a").strip()  # Marks that joining files leaves behind.
            if line and not line.startswith(("#", "//", "```")):
                yield f"line {number}", line


def _is_row(item: Any) -> bool:
    return (
        isinstance(item, str | list) and len(item) == 9 and not (isinstance(item[0], str | list) and len(item[0]) == 9)
    )


def _grid(entry: Any) -> Grid:
    if isinstance(entry, str) and entry.startswith(("{", "[", '"')):
        entry = json.loads(entry)
    if isinstance(entry, dict):
        named = {key.strip().lower(): value for key, value in entry.items()}
        if "puzzle" not in named:
            raise ValueError('it has no "puzzle"')
        entry = named["puzzle"]
    cells = _cells(entry)
    if len(cells) != 81:
        raise ValueError(f"it has {len(cells)} cells, not 81")
    grid = tuple(map(_digit, cells))
    if unit := conflict(grid):
        raise ValueError(f"a digit stands twice in {unit}, so it has no solution")
    if all(grid):
        raise ValueError("it has no blank")
    return grid


def _cells(entry: Any) -> list[Any]:
    if isinstance(entry, str):
        return list(re.sub(r"[\s,;|]", "", entry))
    if not isinstance(entry, list):
        raise ValueError(f"the puzzle is {json.dumps(entry)[:40]}")
    if len(entry) == 81:
        return entry
    for number, row in enumerate(entry, 1):
        if not _is_row(row):
            raise ValueError(f"row {number} does not have 9 cells")
    return [cell for row in entry for cell in row]


def _digit(cell: Any) -> int:
    text = str(cell).strip().removesuffix(".0")
    if text not in _CELLS:
        raise ValueError(f"the cell {text[:20]!r} is not a digit")
    return _CELLS[text]
