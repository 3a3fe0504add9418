"""Reads a user's text file, however their editor or spreadsheet encoded it."""

import codecs
from pathlib import Path
from typing import Protocol

from esopt.models.errors import UserError, check_for_outage

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16, whose mark it starts with.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Readable(Protocol):
    def read_bytes(self) -> bytes: ...


def read_if_present(path: Readable) -> str | None:
    """It does not look first, since another process may remove the file in between."""
    try:
        return read_text(path)
    except UserError as error:
        if isinstance(error.__cause__, FileNotFoundError | NotADirectoryError):
            return None
        raise


def read_text(path: Readable) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, with every kind of line ending turned into a newline."""
    try:
        data = path.read_bytes()
    except OSError as error:
        check_for_outage(error, path)
        raise UserError(f"Cannot read {path}: {error.strerror}. Relative paths start from {Path.cwd()}.") from error
    return decode(data, path)


def decode(data: bytes, path: object) -> str:
    for encoding in _likely_encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeError:
            continue
        if "\0" not in text:
            if encoding == "cp1252":
                _check_not_mostly_utf8(data, path)
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise UserError(f"{path} is not a text file. Save it as UTF-8 text.")


def _check_not_mostly_utf8(data: bytes, path: object) -> None:
    text = data.decode(errors="replace")
    if len(text) - len(text.encode("ascii", errors="ignore")) >= 2 * text.count("\ufffd"):
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise UserError(
            f"{path}, line {line}: it is not UTF-8, as the rest is. Type that line again, and save as UTF-8."
        )


def _likely_encodings(data: bytes) -> list[str]:
    if marked := [encoding for mark, encoding in _MARKS.items() if data.startswith(mark)]:
        return marked[:1]
    if 0 in data[:2]:  # UTF-16 without a mark, beginning with an ASCII character.
        return ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    return ["utf-8-sig", "cp1252"]
