"""What all formats of task files are read into, and their limits."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from esopt.models.errors import UserError, check_for_outage

MOST_BYTES, MOST_RECORDS, MOST_LEVELS = 256 * 2**20, 10**6, 32

IsHeader = Callable[[Collection[str]], bool]  # Asked of the `plain` names of a row's or an object's fields.


class Record(NamedTuple):
    place: str  # Such as "line 3".
    content: Any  # Numbers are the text that the file has.


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip(" \t\n\xa0\ufeff")).casefold()


def as_fields(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A repeated name gets a space after it, so that its value is not lost and its `plain` name stays."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        fields[name + " " * len(fields) if name in fields else name] = value
    return fields


def too_large(path: Path, what: str) -> UserError:
    return UserError(f"{path} has more than {what}, which is the limit. Save a part of it as a file of its own.")


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            # A pipe has no size.
            if path.stat().st_size <= MOST_BYTES and len(data := file.read(MOST_BYTES + 1)) <= MOST_BYTES:
                return data
    except OSError as error:
        check_for_outage(error, path)
        raise UserError(f"Cannot read {path}: {error.strerror}. Relative paths start from {Path.cwd()}.") from error
    raise too_large(path, f"{MOST_BYTES // 2**20} MB")


def limited(records: Iterable[Record], path: Path) -> Iterable[Record]:
    for count, record in enumerate(records):
        if count == MOST_RECORDS:
            raise too_large(path, f"{MOST_RECORDS:,} tasks")
        yield record


def version(path: Path) -> tuple[Any, ...]:
    """For a cache of what was read: every concurrent episode has its own environment, and they share one reading."""
    return (path.absolute(), path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else ()
