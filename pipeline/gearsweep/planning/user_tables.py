"""Reads a table as people and spreadsheets write it: CSV with any usual separator, or Parquet."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gearsweep_workers.files import stores

_MOST_TITLE_ROWS = 20
_MARKDOWN_FENCE = re.compile(r"(?:`{3,}|~{3,}) *\w*")
_MARKDOWN_RULE = re.compile(r"(?::?-{3,}:?)++")

_Rows = Iterator[tuple[int, Sequence[Any]]]


class UserTable(NamedTuple):
    titles: list[str]
    rows: _Rows
    """Each row's number, and a cell for each title."""


def read_table(
    location: str, is_header: Callable[[list[str], list[str]], bool]
) -> UserTable | None:
    """Return None if a CSV file has no header, which `is_header` tells by a row and the next."""
    if location.lower().endswith(".parquet"):
        return _parquet_table(location)
    text = stores.read_bytes(location).decode("utf-8-sig")
    for separator in ",;\t|":
        rows = _filled_rows(text, separator)
        top = list(itertools.islice(rows, _MOST_TITLE_ROWS))
        for below, (_, cells) in enumerate(top, 1):
            if is_header(cells, top[below][1] if below < len(top) else []):
                body = _up_to_fence(itertools.chain(top[below:], rows))
                return UserTable(list(filter(None, cells)), _under(cells, body))
    return None


def check_distinct(columns: list[str]) -> None:
    for column in columns:
        if columns.count(column) > 1:
            raise ValueError(f"there are two columns named {column!r}")


def _filled_rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            joined = "".join(cells := list(map(str.strip, row)))
            if joined and not _MARKDOWN_RULE.fullmatch(joined):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(str(error)) from None


def _up_to_fence(rows: Iterator[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
    """End a table that was pasted with its Markdown fence. The opening one passes for a title."""
    for number, cells in rows:
        if _MARKDOWN_FENCE.fullmatch(cells[0]) and not any(cells[1:]):
            for later, _ in rows:
                raise ValueError(f"row {later} follows the fence in row {number}: keep one table")
            return
        yield number, cells


def _under(header: list[str], rows: Iterator[tuple[int, list[str]]]) -> _Rows:
    has_gaps = not all(header)
    for number, cells in rows:
        if has_gaps or len(cells) != len(header):
            pairs = list(itertools.zip_longest(header, cells, fillvalue=""))
            for stray in (cell for title, cell in pairs if cell and not title):
                raise ValueError(
                    f"row {number} has the value {stray!r} under no column: name the column, "
                    "or put quotes around a cell that holds the separator"
                )
            cells = [cell for title, cell in pairs if title]
        yield number, cells


def _parquet_table(location: str) -> UserTable:
    from gearsweep.results.parquet import Snapshot

    table = Snapshot(location).read()
    # pandas leaves that column after a filter.
    table = table.select([i for i, n in enumerate(table.column_names) if n != "__index_level_0__"])
    columns = [column.to_pylist(maps_as_pydicts="strict") for column in table.columns]
    return UserTable(table.column_names, enumerate(zip(*columns, strict=True), 1))
