"""The four Parquet tables of a sweep. Their columns are the fields of the workers' row classes."""

import dataclasses
import json
import os
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gearsweep.errors import UsageError
from gearsweep.locations import locate
from gearsweep_workers import stores
from gearsweep_workers.rows import GearRow, ModelResult, ModelRow, OpRow, StageRow, Status

FORMAT_VERSION = 1
ROWS = {"models": ModelRow, "gears": GearRow, "stages": StageRow, "ops": OpRow}

_METADATA_KEY = b"gearsweep"
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


@dataclass(frozen=True, repr=False)
class Sweep:
    """A sweep's folder, and what its tables hold."""

    location: str
    models: pa.Table
    gears: pa.Table
    stages: pa.Table
    ops: pa.Table
    settings: dict[str, Any]
    versions: dict[str, str]
    complete: bool = True
    """False where the sweep was stopped, so that some models have no row yet."""

    @property
    def ok(self) -> bool:
        return self.complete and Status.FAILED not in self.models["status"].to_pylist()

    def __repr__(self) -> str:
        return f"<Sweep {self.location}: {len(self.models)} models, {len(self.gears)} gears>"


@cache
def arrow_type(kind: Any) -> pa.DataType:
    """Return the Arrow type for an annotation. Any column may hold nulls."""
    if isinstance(kind, types.UnionType):
        return arrow_type(typing.get_args(kind)[0])
    if typing.get_origin(kind) is list:
        return pa.list_(arrow_type(typing.get_args(kind)[0]))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return pa.struct([(name, arrow_type(t)) for name, t in typing.get_type_hints(kind).items()])
    return _SCALARS[str if issubclass(kind, str) else kind]


def split(results: pa.StructArray) -> dict[str, pa.Table]:
    """Turn an unsliced array of ModelResults into the four tables."""
    rows = {name: results.field(name).values for name in ("gears", "stages", "ops")}
    rows = {"models": results.field("model")} | rows
    return {name: pa.Table.from_struct_array(array) for name, array in rows.items()}


def save(sweep: Sweep) -> None:
    metadata = {
        "format_version": FORMAT_VERSION,
        "settings": sweep.settings,
        "versions": sweep.versions,
        "complete": sweep.complete,
    }
    encoded = {_METADATA_KEY: json.dumps(metadata)}
    for name in reversed(ROWS):
        table = getattr(sweep, name).replace_schema_metadata(encoded)
        write_parquet(f"{sweep.location}/{name}.parquet", table)


def write_results(
    folder: str | os.PathLike[str],
    results: Iterable[ModelResult],
    settings: Mapping[str, Any] | None = None,
    versions: Mapping[str, str] | None = None,
) -> Sweep:
    """Write rows that are at hand as a sweep's tables."""
    rows = pa.array(map(dataclasses.asdict, results), arrow_type(ModelResult))
    sweep = Sweep(
        locate(folder), **split(rows), settings=dict(settings or {}), versions=dict(versions or {})
    )
    save(sweep)
    return sweep


def load(folder: str | os.PathLike[str]) -> Sweep:
    """Read the tables of a sweep, from a folder or a store."""
    location = locate(folder)
    try:
        tables = {name: read_parquet(f"{location}/{name}.parquet") for name in ROWS}
        metadata = json.loads((tables["models"].schema.metadata or {})[_METADATA_KEY])
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(f"{location} is not a sweep's folder: its tables are missing") from None
    except KeyError:
        raise UsageError(f"{location}/models.parquet was not written by gearsweep") from None
    except (OSError, pa.ArrowException) as error:
        raise UsageError(f"cannot read the tables in {location}: {error}") from None
    if metadata.pop("format_version") > FORMAT_VERSION:
        raise UsageError(f"{location} was written by a later gearsweep: upgrade to read it")
    tables = {name: _with_all_columns(table, ROWS[name]) for name, table in tables.items()}
    return Sweep(location, **tables, **metadata)


def read_parquet(location: str) -> pa.Table:
    return pq.ParquetFile(reader_of(stores.read_bytes(location))).read(use_threads=False)


def reader_of(data: bytes) -> pa.BufferReader:
    """Copy into Arrow's memory: its threads abort the process if they free Python's at exit."""
    sink = pa.BufferOutputStream()
    sink.write(data)
    return pa.BufferReader(sink.getvalue())


def write_parquet(location: str, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", use_compliant_nested_type=False)
    stores.write_bytes(location, memoryview(sink.getvalue()))


def _with_all_columns(table: pa.Table, row: type) -> pa.Table:
    """Columns are only ever added, so those that a sweep lacks are read as nulls."""
    for column in arrow_type(row):
        if column.name not in table.column_names:
            table = table.append_column(column, pa.nulls(len(table), column.type))
    return table
