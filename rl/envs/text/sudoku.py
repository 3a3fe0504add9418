"""Text Sudoku under the rules of Agentic ESOpt: one cell a turn, a fresh prompt each turn, reward at the end."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from esopt.rl.envs.text import sudoku_grids
from esopt.rl.envs.text.sudoku_files import select_puzzles
from esopt.rl.rollout import reply_format

_INSTRUCTIONS = """\
Let's finish a Sudoku, one cell per message. When it is done, each of the nine rows, nine columns and nine \
3x3 boxes holds every digit from 1 to 9. Rows count down from the top and columns across from the left, \
both starting at 1. A dot is a blank. Only blanks can be written to, and what you write is final.
Pick one of the blanks listed below and send your move as a single line, with no reasoning or other text:
set <row> <col> <value>"""


class Move(NamedTuple):
    row: int
    column: int
    value: int


def parse_move(reply: str) -> Move | None:
    """As lenient as the paper: tries a JSON object, then each line with an action verb, then the whole answer."""
    reply = reply_format.action(reply)
    if move := _json_move(reply):
        return move
    with_verb = [line for line in reply.splitlines() if re.search(r"(?i)\b(?:set|fill|place|action)\b", line)]
    for text in (*with_verb, reply):
        named_cell = re.search(r"(?i)\br\s*([1-9])\s*c\s*([1-9])\b\D*([1-9])\b", text)
        digits = named_cell.groups() if named_cell else re.findall(r"\b[1-9]\b", text)[:3]
        if len(digits) == 3:
            return Move(*map(int, digits))
    return None


def _json_move(reply: str) -> Move | None:
    start = reply.find("{")
    if start < 0:
        return None
    try:
        fields = json.loads(reply[start : reply.index("}", start) + 1])
        return Move(*(int(fields[key] if key in fields else fields[key[0]]) for key in ("row", "col", "value")))
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None


def _render(grid: Sequence[int]) -> str:
    def line(label: str, marks: Sequence[str]) -> str:
        return f"{label} " + " | ".join(" ".join(marks[start : start + 3]) for start in (0, 3, 6))

    rows = [line(f"r{row + 1}", [str(digit or ".") for digit in grid[9 * row : 9 * row + 9]]) for row in range(9)]
    rule = "   ------+-------+------"
    return "\n".join([line("c:", "123456789"), rule, *rows[:3], rule, *rows[3:6], rule, *rows[6:]])


class Sudoku:
    """The text Sudoku of [Agentic ESOpt](https://github.com/zz1358m/Agentic-ESOpt), with its rules and our own prompts.

    Each turn is a fresh prompt with the rules, the last feedback, the original puzzle, the board and its blanks. A move
    is `set <row> <col> <value>`. A JSON object, `r1c2 3`, or the first three standalone digits outside any reasoning
    also count. A move that cannot be parsed, is out of range or names a filled cell costs the turn and changes nothing.
    A wrong digit in a blank is accepted like a right one, and is final. The episode ends on a full board, or after
    three turns per blank. The reward is 1 for a valid board, else 0.

    `env.horizon` is the number of blanks (default 5). Generated puzzles may have more than one solution.
    `env.train_file` and `env.eval_file` each replace the generator for their split. `env.horizon`, if set, then selects
    the puzzles with that many blanks.

    A puzzle file has one puzzle a line, or is a JSON list, or is a table with a `puzzle` column. A puzzle is 81
    characters, nine lists of nine digits, or a JSON object with either under `"puzzle"`, as in the paper's files. A
    blank is `0` or `.`. Empty lines are skipped, as are lines that start with `#`, `//` or a code fence. Encodings,
    title lines and size limits are [as for questions](../tasks.md#files-of-questions). `esopt data` shows the puzzles.
    """

    context = "fresh"
    max_new_tokens = 64
    drops_cut_replies = keys_follow_seeds = True
    max_turns = sudoku_grids.MOVES_PER_BLANK * 81  # Never reached: each puzzle has its own limit.

    def __init__(self, split: str = "train", horizon: int | None = None, task_file: str | None = None) -> None:
        del split  # Generated puzzles are held out by their seeds, and files by being two files.
        self._blanks = sudoku_grids.blank_count(horizon, default=5)
        self._puzzles = [] if task_file is None else select_puzzles(task_file, horizon)
        self.num_tasks, self.task_keys = len(self._puzzles) or None, self._puzzles

    def reset(self, *, seed: int) -> tuple[str, dict[str, Any]]:
        puzzles = self._puzzles
        self.puzzle = puzzles[seed % len(puzzles)] if puzzles else sudoku_grids.generate(seed, self._blanks)
        self.board = list(self.puzzle)
        self._turns = 0
        return self._prompt(feedback=None), {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        blanks, feedback = self.board.count(0), self._play(parse_move(reply))
        self._turns += 1
        full, solved = all(self.board), sudoku_grids.is_solved(self.board)
        out_of_turns = not full and self._turns >= sudoku_grids.MOVES_PER_BLANK * self.puzzle.count(0)
        info = {"success": solved, "invalid_action": self.board.count(0) == blanks}
        return self._prompt(feedback), float(solved), full, out_of_turns, info

    def _play(self, move: Move | None) -> str:
        if move is None:
            return "I found no move in that. Write one as: set <row> <col> <value>"
        if not all(1 <= number <= 9 for number in move):
            return "That move was skipped: its three numbers have to lie between 1 and 9."
        cell, name = 9 * (move.row - 1) + move.column - 1, f"r{move.row}c{move.column}"
        if self.puzzle[cell]:
            return f"That move was skipped: {name} is one of the puzzle's clues."
        if self.board[cell]:
            return f"That move was skipped: you wrote to {name} earlier."
        self.board[cell] = move.value
        return f"{name} now holds {move.value}."

    def _prompt(self, feedback: str | None) -> str:
        blanks = [f"r{cell // 9 + 1}c{cell % 9 + 1}" for cell, digit in enumerate(self.board) if not digit]
        parts = [
            _INSTRUCTIONS,
            feedback and f"About your last message: {feedback}",
            f"The puzzle as it began:\n{_render(self.puzzle)}",
            f"The board now (turn {self._turns + 1}, blanks left: {len(blanks)}):\n{_render(self.board)}",
            f"Blanks: {', '.join(blanks)}",
        ]
        return "\n\n".join(filter(None, parts))
