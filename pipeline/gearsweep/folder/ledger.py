"""What an output folder holds, and so what a sweep into it need not do again.

The ledger is one file with a receipt for each model. Workers note new receipts in a journal beside
it, which the driver folds in at the end of a sweep or, if it was killed, at the start of the next.
Reading it changes nothing in the folder. Only an `Entry` for each receipt stays in memory.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain

import msgspec
import pyarrow as pa

from gearsweep.common.batches import batched
from gearsweep.folder import adoption
from gearsweep.folder.store_listing import StoreListing
from gearsweep.planning.entries import Entry, Spool
from gearsweep.results.parquet import Snapshot, replacing, writing
from gearsweep.results.tables import Sweep
from gearsweep_workers.contract.job import Job, JobContext, Report
from gearsweep_workers.contract.receipts import Build, Receipt, decode_receipt
from gearsweep_workers.files import stores
from gearsweep_workers.files.stores import FileStat
from gearsweep_workers.jobs.output import MODELS, NOTE_SUFFIX, Output, read_note
from gearsweep_workers.jobs.publishing import ModelFolder

_FORMAT = 2
_SCHEMA = pa.schema({"encoded": pa.large_binary()})
_BATCH_RECEIPTS = 500


class Ledger:
    def __init__(self, output: Output, tables: Sweep | None) -> None:
        self._output = output
        self._is_saved = False
        self._spool = Spool()
        self.entries: dict[str, Entry] = {}
        self._read(tables)
        for receipt in self._journal():
            self._put(receipt)
        self.renewed: set[str] = set()
        """The models that this sweep has recorded."""
        self._unjournaled: dict[str, Entry] = {}
        self._has_begun = False

    def is_fresh(self, job: Job, context: JobContext) -> bool:
        """Say, without opening a file, whether a job's outputs stand."""
        own = self.entries.get(job.name)
        if context.force or not (own and job.stamp):
            return False
        for name in sorted({job.name, *job.models_among(own.members or [])}):
            entry = self.entries.get(name)
            if not (entry and entry.is_recorded):
                return False
            receipt = entry.receipt()
            if (receipt.source, receipt.stamp) != (job.source, job.stamp):
                return False
            if receipt.members is None:
                build, settings = receipt.builds[0], job.settings_of(name)
                if not (build.is_compiled and context.has_backends(build, settings)):
                    return False
                if build.key != context.key(settings) or not self._is_untouched(receipt, build):
                    return False
        return True

    def vouches_for(self, name: str, started: float) -> bool:
        """Say whether the files of a model's row are still those that it describes."""
        entry = self.entries.get(name)
        if not (entry and entry.is_recorded and entry.started == started):
            return False
        receipt = entry.receipt()
        if self._are_in_place(name, receipt.builds[0]):
            return True
        if build := ModelFolder(self._output, name).intact(receipt.builds[0]):
            self._put(replace(receipt, builds=[build, *receipt.builds[1:]]))
        return bool(build)

    def begin(self) -> None:
        self.save()
        self._has_begun = True

    def add(self, report: Report) -> None:
        if report.is_journaled:
            self._renew(report.receipt)
        else:
            self._unjournaled[report.receipt.name] = self._entry(report.receipt)

    def end(self) -> None:
        """Take in whatever else the journal has: a lost job reports nothing."""
        if not self._has_begun:
            return
        for receipt in self._journal(but=self.renewed):
            self._renew(receipt)
        for name, entry in self._unjournaled.items():
            earlier = self.entries.get(name)
            self._renew(entry.receipt().following(earlier.receipt() if earlier else None))
        self._has_begun = False

    def discard(self, entries: Iterable[Entry]) -> None:
        """Remove all the files of these models."""
        for receipt in map(Entry.receipt, entries):
            rows = [build for build in receipt.builds if not build.files]
            emptied = replace(receipt, builds=rows, loose=receipt.paths)
            self._put(emptied if rows else replace(emptied, is_recorded=False))

    def save(self) -> None:
        """Clear up after the workers, and start an empty journal."""
        for entry in list(self.entries.values()):
            if entry.has_loose_files:
                with suppress(OSError):  # They stay on the list, for the next sweep.
                    entry = self._put(ModelFolder(self._output, entry.name).tidied(entry.receipt()))
            if not (entry.is_recorded or entry.has_outputs or entry.has_loose_files):
                del self.entries[entry.name]
        if not self._is_saved:
            with (
                replacing(self._output.ledger) as [draft],
                writing(draft, _SCHEMA, format_version=_FORMAT) as writer,
            ):
                for batch in batched(map(Entry.encoded, self.entries.values()), _BATCH_RECEIPTS):
                    writer.write_table(pa.table([batch], schema=_SCHEMA))
            self._is_saved = True
        stores.remove_tree(self._output.journal)

    def _read(self, tables: Sweep | None) -> None:
        adopted: Iterable[Receipt] = ()
        try:
            file = Snapshot(self._output.ledger)
            file.check_format(self._output.location, _FORMAT)
            rows = (row for batch in file.batches(_BATCH_RECEIPTS) for row in batch.to_pylist())
            if "encoded" in file.schema.names:
                for encoded in (row["encoded"] for row in rows):
                    self._put(decode_receipt(encoded), encoded)
                self._is_saved = True
            else:
                adopted = adoption.from_format_1(rows, self._output)
        except (FileNotFoundError, pa.ArrowException, msgspec.DecodeError):
            # A lost ledger costs only the work that it would have saved.
            self.entries.clear()
            named = adoption.from_tables(tables, self._output) if tables else []
            adopted = chain(named, adoption.from_format_1([], self._output))
        for receipt in adopted:
            self._put(receipt)

    def _journal(self, but: Iterable[str] = ()) -> Iterator[Receipt]:
        journal = self._output.journal
        notes = {name for name in stores.list_names(journal) if name.endswith(NOTE_SUFFIX)}
        notes.difference_update(self._output.note_of(name).rpartition("/")[2] for name in but)
        for batch in batched(notes, _BATCH_RECEIPTS):
            yield from filter(None, stores.map_over(read_note, [f"{journal}/{n}" for n in batch]))

    def _renew(self, receipt: Receipt) -> None:
        entry = self._put(receipt)
        (self.renewed.add if entry.is_recorded else self.renewed.discard)(entry.name)

    def _put(self, receipt: Receipt, encoded: bytes | None = None) -> Entry:
        self._is_saved = False
        new = self._entry(receipt, encoded)
        if (entry := self.entries.setdefault(new.name, new)) is not new:
            entry.become(new)  # Its job would keep a replaced one in memory.
        return entry

    def _entry(self, receipt: Receipt, encoded: bytes | None = None) -> Entry:
        return Entry.of(receipt, encoded or receipt.encode(), self._spool)

    def _is_untouched(self, receipt: Receipt, build: Build) -> bool:
        for name, stamp in build.side_files.items():
            location = f"{stores.parent(receipt.source)}/{name}"
            if stamp is not None and not (stamp and stamp == stores.stamp(location)):
                return False
        return self._are_in_place(receipt.name, build)

    def _are_in_place(self, name: str, build: Build) -> bool:
        found = ((self._stat(name, file.path), file) for file in build.files)
        return all(now and now.version == file.version for now, file in found)

    @cached_property
    def _stat(self) -> Callable[[str, str], FileStat | None]:
        """Describes a file in a model's folder."""
        models = f"{self._output.location}/{MODELS}"
        if self._output.is_remote:
            return StoreListing(models, self.entries).stat
        return lambda name, path: stores.stat(f"{models}/{name}/{path}")
