"""What Sokoban and FrozenLake share: moves on a square grid, and RAGEN's format for a turn in text."""

import abc
from collections.abc import Callable, Iterator
from typing import Any

from esopt.rl.envs.built_in import check_number
from esopt.rl.rollout import reply_format

Cell = tuple[int, int]  # Row and column, from 0.

MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
MOVES_A_TURN = 2
_FORMAT_PENALTY = 0.1


def moved(cell: Cell, move: Cell, times: int = 1) -> Cell:
    return cell[0] + times * move[0], cell[1] + times * move[1]


def square(first: int, stop: int) -> list[Cell]:
    return [(row, column) for row in range(first, stop) for column in range(first, stop)]


def by_distance(start: Any, neighbours: Callable[[Any], Iterator[Any]]) -> Iterator[list[Any]]:
    """Breadth-first search: yields the states at distance 1 from `start`, then those at distance 2, and so on."""
    seen, level = {start}, [start]
    while level := list(dict.fromkeys(after for state in level for after in neighbours(state) if after not in seen)):
        seen.update(level)
        yield level


def drawing(size: int, symbol: Callable[[Cell], str]) -> str:
    return "\n".join("".join(symbol((row, column)) for column in range(size)) for row in range(size))


class GridGame(abc.ABC):
    """The game is [RAGEN](https://github.com/mll-lab-nu/RAGEN)'s, with our own prompts and generator. `env.horizon` is
    the number of turns (default 5), and every task can be solved within it. A fifth of all tasks, chosen by their
    content, is held out. To train on it, set `env.name` in the `countdown` preset.

    The model reasons in `<think>` tags, unless `env.args` has `"think": false`. It then gives moves in `<answer>` tags,
    such as `Left || Up`. Only the first two are played. A turn with an unknown move, or with none, costs 0.1.
    """

    rules: str
    stop_strings = ("</answer>",)
    drops_cut_replies = True

    def __init__(self, horizon: int, think: bool) -> None:
        check_number("horizon", horizon, 1, 1000)
        self.max_turns, self._think = horizon, think
        self.reply_prefix, self.max_new_tokens = ("<think>", 400) if think else ("<answer>", 16)

    @abc.abstractmethod
    def begin(self, seed: int) -> None: ...

    @abc.abstractmethod
    def move(self, move: Cell) -> tuple[float, bool, bool]:
        """(reward, done, success)"""

    @abc.abstractmethod
    def view(self) -> str: ...

    def reset(self, *, seed: int) -> tuple[str, dict[str, Any]]:
        self.begin(seed)
        form = "Reason inside <think> </think>, then give" if self._think else "Give"
        return (
            f"{self.rules} Positions are (row, column), from 0. The moves are Up, Down, Left and Right. {form} one or "
            f"two of them, as in <answer>Left || Up</answer>. You have {self.max_turns} turns.\n\n{self.view()}",
            {},
        )

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        names = [name.strip().lower() for name in (reply_format.answer(reply) or "").split("||")][:MOVES_A_TURN]
        understood = all(name in MOVES for name in names)
        total, done, success = 0.0 if understood else -_FORMAT_PENALTY, False, False
        for name in names:
            if name in MOVES and not done:
                reward, done, success = self.move(MOVES[name])
                total += reward
        note = "" if understood else "Only Up, Down, Left and Right inside <answer> </answer> count.\n"
        return note + self.view(), total, done, False, {"success": success, "invalid_action": not MOVES.keys() & names}
