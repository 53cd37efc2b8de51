"""Reads a manifest: a table with a row for each model, and per-model settings as columns."""

import re
import tomllib
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from gearsweep.common.errors import warn
from gearsweep.planning.config import blaming, read_layer
from gearsweep.planning.user_tables import check_distinct, read_table
from gearsweep_workers.contract.declaring import alternatives
from gearsweep_workers.contract.settings import MODEL_KEYS, Layer
from gearsweep_workers.contract.traffic import plain_title
from gearsweep_workers.files import stores

_PATH_COLUMNS = ("path", "model")
_KINDS = {  # A literal counts as its type.
    key: {type(each) if isinstance(each, str | int) else each for each in alternatives(option.kind)}
    for key, option in MODEL_KEYS.items()
}
_TEXT_KEYS = {key for key, option in MODEL_KEYS.items() if option.file or str in _KINDS[key]}
_TEXT_KEYS |= {"ge.inputShape", "ge.dynamicDims"}
_SPELLINGS = {key.lower(): key for key in (*_TEXT_KEYS, "ge.dynamicNodeType")}
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}


def is_manifest(location: str) -> bool:
    return location.lower().endswith((".csv", ".tsv", ".parquet"))


def read_manifest(location: str) -> Iterator[tuple[str, Layer]]:
    """Yield each model's path, as it is written, with its settings."""
    folder = Path() if stores.is_remote(location) else Path(location).parent
    with blaming(location):
        rows = _rows(location)
        remarks = {column for _, row in rows for column in row if _is_remark(column)}
    if remarks:
        warn(f"{location}: no setting is named {' or '.join(sorted(remarks))}, so that is not used")
    for number, row in rows:
        with blaming(f"{location}, row {number}"):
            cells = {
                key: cell
                for key, cell in row.items()
                if cell not in (None, "") and key not in remarks
            }
            paths = [cells.pop(column) for column in _PATH_COLUMNS if column in cells]
            if not paths:
                raise ValueError("the model's path is empty")
            values = {key: _value(key, cell) for key, cell in cells.items()}
            layer = read_layer(values, folder, MODEL_KEYS)
        yield str(paths[0]).replace("\\", "/"), layer


def _is_remark(column: str) -> bool:
    """Tell a column of the user's own, such as `owner`, from a setting, even a misspelt one."""
    key = column.partition(".")[0]
    return bool(key) and not get_close_matches(key, [*_PATH_COLUMNS, *MODEL_KEYS], cutoff=0.7)


def _rows(location: str) -> list[tuple[int, dict[str, Any]]]:
    table = read_table(location, lambda cells, _: any(_column(c) in _PATH_COLUMNS for c in cells))
    if table is None:
        raise ValueError("no header row has a column named `path`")
    header = [_column(title) for title in table.titles]
    check_distinct(header)
    if len(set(header).intersection(_PATH_COLUMNS)) != 1:
        raise ValueError("it needs one column, named `path` or `model`, that locates the models")
    return [
        (number, dict(zip(header, map(_without_nulls, cells), strict=True)))
        for number, cells in table.rows
    ]


def _without_nulls(cell: Any) -> Any:
    """Arrow gives each row's struct the fields of every other row's, as nulls."""
    if isinstance(cell, dict):
        return {key: _without_nulls(value) for key, value in cell.items() if value is not None}
    return [_without_nulls(item) for item in cell] if isinstance(cell, list) else cell


def _column(title: str) -> str:
    name = plain_title(title)
    return _SPELLINGS.get(name, name)


def _value(key: str, cell: Any) -> Any:
    if not (option := MODEL_KEYS.get(key.partition(".")[0])):
        return cell
    if re.fullmatch(r"[0-9]+\.0", str(cell)) and int in (*_KINDS.get(key, ()), *option.short_kinds):
        cell = str(cell).removesuffix(".0")  # pandas makes floats of a column that has gaps.
    if not isinstance(cell, str) or key in _TEXT_KEYS:
        return cell
    if cell.lower() in _BOOLEANS:
        return _BOOLEANS[cell.lower()]
    try:
        return tomllib.loads(f"value = {cell}")["value"]
    except tomllib.TOMLDecodeError:
        if key in MODEL_KEYS and str in option.short_kinds and not cell.startswith(("[", "{")):
            return cell
        raise ValueError(f"{key} is {cell!r}: write it as it would stand in the config") from None
