"""A question with its right answers."""

import string
from typing import NamedTuple

LETTERS = string.ascii_uppercase  # Of the options.


class Task(NamedTuple):
    question: str  # With its passage and its options.
    answers: tuple[str, ...]  # Any of them is right.
    image: str | None = None
    system: str | None = None
    options: tuple[str, ...] = ()
