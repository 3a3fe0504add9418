"""Reads CSV, TSV and Parquet."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from esopt.models.errors import UserError, check_for_outage, optional_import
from esopt.rl.tasks import records
from esopt.rl.tasks.records import IsHeader, Record

_DELIMITERS = ",\t;|"
_MOST_TITLE_LINES = 30
_KEPT_AS_TEXT = re.compile(r'="([^"]*)"')  # How a spreadsheet is told to keep 007.


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def find_header(text: str, is_header: IsHeader) -> Header | None:
    csv.field_size_limit(max(csv.field_size_limit(), records.MOST_BYTES))
    for number, line in enumerate(itertools.islice(io.StringIO(text), _MOST_TITLE_LINES + 1), 1):
        for delimiter in _DELIMITERS:
            names = next(csv.reader([line.rstrip()], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(list(map(records.plain, names))):
                while not names[-1].strip():
                    names.pop()
                return Header(number, delimiter, names)
    return None


def read_text(text: str, header: Header, path: Path) -> list[Record]:
    def read(quoted: bool) -> list[Record]:
        return list(records.limited(_rows(text, header, path, quoted), path))

    # Many programs write TSV without quoting, so that a quotation mark is plain text.
    unquoted = None
    if header.delimiter == "\t" and '"' in text:
        with contextlib.suppress(UserError):
            unquoted = read(quoted=False)
    try:
        rows = read(quoted=True)
    except UserError as error:
        if unquoted is None or not isinstance(error.__cause__, csv.Error):
            raise
        return unquoted
    if unquoted and len(unquoted) > len(rows) and all(all(list(row.content.values())[1:2]) for row in unquoted):
        place = next((row.place for row in rows if "\n" in "".join(row.content.values())), rows[0].place)
        raise UserError(f"{path}, {place}: a quotation mark may be text, or may join lines. Save the file as CSV.")
    return rows


def _rows(text: str, header: Header, path: Path, quoted: bool) -> Iterator[Record]:
    lines = itertools.islice(io.StringIO(text.rstrip("\x1a")), header.line, None)
    reader = csv.reader(
        lines,
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    names = list(map(records.plain, header.names))
    while True:
        place = f"line {header.line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UserError(
                f"{path}, {place}: a quotation mark is out of place ({error}). Put the whole cell in quotation marks, "
                "and double those inside it."
            ) from error
        if cells is None:
            return
        if any(map(str.strip, cells[len(names) :])):
            raise UserError(
                f"{path}, {place}: it has {len(cells)} cells, and the header has {len(names)}. Put a cell that holds "
                f"{header.delimiter!r} in quotation marks."
            )
        repeats_header = records.plain(cells[0] if cells else "") == names[0] and (
            list(map(records.plain, cells[: len(names)])) == names
        )
        if any(map(str.strip, cells)) and not repeats_header:
            texts = (kept[1] if (kept := _KEPT_AS_TEXT.fullmatch(cell)) else cell for cell in cells)
            yield Record(
                place, records.as_fields(zip(header.names, itertools.chain(texts, itertools.repeat("")), strict=False))
            )


def read_parquet(data: bytes, path: Path, wanted: Collection[str]) -> list[Record]:
    """Only the columns whose `plain` names are `wanted` have values."""
    arrow, parquet = (optional_import(name, "parquet", f"Reading {path}") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        file = parquet.ParquetFile(arrow.BufferReader(data))
        if file.metadata.num_rows > records.MOST_RECORDS:
            raise records.too_large(path, f"{records.MOST_RECORDS:,} tasks")
        names, rows, size = file.schema_arrow.names, [], 0
        for batch in file.iter_batches(256, columns=[name for name in names if records.plain(name) in wanted]):
            if (size := size + batch.nbytes) > records.MOST_BYTES:
                raise records.too_large(path, f"{records.MOST_BYTES // 2**20} MB of tasks once it is unpacked")
            rows += batch.to_pylist()
    except (arrow.ArrowException, OSError, ValueError) as error:
        check_for_outage(error, path)
        raise UserError(f"{path} is a damaged Parquet file ({error}). Download or copy it again.") from error
    return [Record(f"row {number}", dict.fromkeys(names) | row) for number, row in enumerate(rows, 1)]
