"""What an output folder holds, and so what a sweep into it need not do again.

The ledger is one Parquet file with an entry for each model: its receipt and all its rows. Workers
add to a journal beside it, which the driver folds in at the end of a sweep or, if it was killed,
at the start of the next. The four tables are views of the ledger.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import msgspec
import pyarrow as pa
import pyarrow.json

from gearsweep.results.tables import arrow_type, check_format, read_parquet, reader_of, write_table
from gearsweep_workers import stores
from gearsweep_workers.errors import ErrorKind
from gearsweep_workers.jobs.job import Entry, Job, Plan, Receipt, State
from gearsweep_workers.jobs.names import readable
from gearsweep_workers.jobs.output import CLAIMS, RECORDS, Output
from gearsweep_workers.rows import ModelResult, ModelRow

_SCHEMA = pa.schema(arrow_type(Entry))
_BATCH_LINES = 500


class Ledger:
    def __init__(self, output: Output) -> None:
        self._output = output
        self.receipts: dict[str, Receipt] = {}
        self._results: list[pa.StructArray] = []
        self._length = 0
        self._rows: dict[str, int] = {}
        """Where each model's rows are, counting through all the results."""
        self._lines: list[bytes] = []
        self._is_saved = True
        self.renewed: set[str] = set()
        """The names that were recorded since the sweep began."""
        if stores.stat(self._output.ledger):
            self._read()
        self._replay()

    def begin(self) -> None:
        """Start a sweep with an empty journal."""
        self.save()
        self.renewed.clear()

    def is_fresh(self, job: Job, plan: Plan) -> bool:
        """Say whether a job's outputs stand, without reading its files."""
        own = self.receipts.get(job.name)
        if not own or not job.stamp:
            return False
        for name in (job.only,) if job.only else (job.name, *own.members):
            receipt = self.receipts.get(name)
            if not receipt or receipt.state != State.DONE:
                return False
            now = (readable(job.source), job.stamp, plan.key(job.settings_of(name)))
            is_same = (receipt.source, receipt.stamp, receipt.key) == now
            if not (is_same and self._is_intact(receipt, job.source)):
                return False
        return True

    def add(self, line: bytes) -> None:
        self._lines.append(line)
        if len(self._lines) >= _BATCH_LINES:
            self._take_lines()

    def end(self) -> None:
        """End a sweep whose every entry has been added."""
        self._take_lines()
        if any(self.receipts[name].state == State.RETRY for name in self.renewed):
            self._settle_claims()

    def discard(self, is_stale: Callable[[Receipt], bool]) -> None:
        """Forget models, and remove their files."""
        for receipt in list(filter(is_stale, self.receipts.values())):
            self._output.remove(receipt.outputs)
            del self.receipts[receipt.name]
            self._rows.pop(receipt.name, None)
            self._is_saved = False

    def discard_former_members(self) -> None:
        """Forget the models that their archives, just opened again, no longer hold."""
        held = {
            n: {n, *r.members}
            for n, r in self.receipts.items()
            if n in self.renewed and r.state == State.DONE
        }
        self.discard(lambda old: old.job in held and old.name not in held[old.job])

    def save(self) -> None:
        if not self._is_saved:
            names = list(self.receipts)
            receipts = _parse([Entry(self.receipts[name]).encode() for name in names])
            results = self.results(names)
            write_table(self._output.ledger, receipts.set_column(1, "result", results))
            self._is_saved = True
        stores.remove_tree(self._output.journal)

    def has_rows(self, name: str) -> bool:
        return name in self._rows

    def results(self, names: Iterable[str]) -> pa.StructArray:
        """Return the ModelResults of these models, with a null for any that has none."""
        results = pa.concat_arrays([pa.nulls(0, arrow_type(ModelResult)), *self._results])
        self._results = [results]
        rows = [self._rows.get(name) for name in names]
        if rows == list(range(len(results))):  # Spares `convert` the import of Arrow's kernels.
            return results
        return results.take(pa.array(rows, pa.int64()))

    def _read(self) -> None:
        try:
            table = read_parquet(self._output.ledger)
        except pa.ArrowException:
            return  # A damaged ledger costs only the work that it would have saved.
        check_format(table, self._output.location)
        if table.schema.equals(_SCHEMA):
            self._take(table)
        else:  # Another version's rows are made anew. Its files are still ours to replace.
            for receipt in _receipts(table):
                receipt.state = State.CLAIMED
                self.receipts[receipt.name] = receipt

    def _replay(self) -> None:
        """Take in the journal of a sweep that did not end."""
        for line in self._journal(RECORDS):
            self.add(line)
        self._take_lines()
        self._settle_claims()

    def _settle_claims(self) -> None:
        """Account for the files of attempts that never came to be recorded."""
        for line in self._journal(CLAIMS):
            if not (claim := _receipt_in(line)):
                continue
            known = self.receipts.get(claim.name, claim)
            if claim.name in self.renewed:
                kept = {file.path for file in known.outputs}
                self._output.remove(file for file in claim.outputs if file.path not in kept)
            else:
                self.receipts[claim.name] = replace(claim, outputs=known.outputs + claim.outputs)
                self._rows.pop(claim.name, None)
                self._is_saved = False

    def _journal(self, kind: str) -> Iterator[bytes]:
        names = sorted(stores.list_names(self._output.journal))
        files = [f"{self._output.journal}/{name}" for name in names if name.endswith(kind)]
        for text in stores.map_over(stores.read_bytes, files):
            yield from filter(None, text.split(b"\n"))

    def _take_lines(self) -> None:
        lines, self._lines = self._lines, []
        if not lines:
            return
        try:
            table = _parse(lines)
        except pa.ArrowInvalid:
            table = pa.concat_tables(map(_parse_with_care, lines))
        self._take(table)
        self._is_saved = False

    def _take(self, table: pa.Table) -> None:
        has_rows = table.select(["result"]).flatten().flatten()["result.model.model"].to_pylist()
        columns = zip(_receipts(table), has_rows, table["unchanged"].to_pylist(), strict=True)
        for row, (receipt, has_result, is_unchanged) in enumerate(columns, self._length):
            self.receipts[receipt.name] = receipt
            if has_result:
                self._rows[receipt.name] = row
            elif not is_unchanged:
                self._rows.pop(receipt.name, None)
            elif receipt.name not in self._rows:
                receipt.state = State.CLAIMED
            if receipt.state != State.CLAIMED:
                self.renewed.add(receipt.name)
        self._results += table["result"].chunks
        self._length += len(table)

    def _is_intact(self, receipt: Receipt, source: str) -> bool:
        for side_file in receipt.side_files:
            if side_file.stamp is not None:
                stamp = stores.stamp(f"{stores.parent(source)}/{side_file.name}")
                if not stamp or stamp != side_file.stamp:
                    return False
        if self._output.is_remote:
            return all(self._stored.get(file.path) == file.size for file in receipt.outputs)
        return self._output.holds(receipt.outputs)

    @cached_property
    def _stored(self) -> dict[str, int]:
        """The size of each file in a store, from one listing in place of a request for each."""
        return {path: file.size for path, file in stores.list_files(self._output.location).items()}


def _receipts(table: pa.Table) -> list[Receipt]:
    return msgspec.convert(table["receipt"].to_pylist(), list[Receipt])


def _receipt_in(line: bytes) -> Receipt | None:
    try:
        return msgspec.convert(json.loads(line)["receipt"], Receipt)
    except ValueError:  # Cut short by a kill or a full disk. What it announced never began.
        return None


def _parse(lines: Sequence[bytes]) -> pa.Table:
    if not lines:
        return _SCHEMA.empty_table()
    text = b"\n".join(lines)
    return pyarrow.json.read_json(
        reader_of(text),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        pyarrow.json.ParseOptions(_SCHEMA, unexpected_field_behavior="ignore"),
    )


def _parse_with_care(line: bytes) -> pa.Table:
    """Parse one entry in Python, which reads the infinities and NaNs that Arrow's JSON refuses.

    A value that no column can hold then fails its own model alone.
    """
    try:
        return pa.Table.from_pylist([json.loads(line)], _SCHEMA)
    except (ValueError, TypeError, OverflowError) as error:
        if not (receipt := _receipt_in(line)):
            return _parse([])
        row = ModelRow(model=receipt.name)
        row.fail(ErrorKind.INTERNAL, f"its rows do not fit the tables: {error}")
        return _parse([Entry(receipt, ModelResult(row)).encode()])
