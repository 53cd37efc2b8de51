"""A model's source as one task has it open, with the tools that the task turns out to need."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

from gearsweep_workers.contract.drafts import Draft
from gearsweep_workers.contract.errors import BadInput, ErrorKind, ModelError
from gearsweep_workers.contract.receipts import DataUse
from gearsweep_workers.convert.log import StageLog
from gearsweep_workers.convert.records import Records
from gearsweep_workers.files.members import Member
from gearsweep_workers.ir.graph import GE_DOMAIN, Model
from gearsweep_workers.onnx.check import structural_fault
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.passes.precision.keep_dtype import KeepDtypeFile, with_added_nodes_labelled
from gearsweep_workers.passes.stage import Inputs, StageContext
from gearsweep_workers.sources.opening import open_source
from gearsweep_workers.sources.source import GearFactory, GearWriter, Source, StoredGears

if TYPE_CHECKING:
    from gearsweep_workers.verify.golden_results import GoldenResults
    from gearsweep_workers.verify.stage import VerifyStage


class _Malformed(ModelError):
    """A stage made an invalid graph of a valid one."""

    kind = ErrorKind.INTERNAL


class Site(NamedTuple):
    """Where, and with what, one task works on a model."""

    folder: Path
    records: Path
    scratch: Path
    worker: str | None = None
    threads: int = 1
    call_apart: Callable[..., Any] = operator.call
    pass_folders: Sequence[str] = ()
    memory: int | None = None


class OpenModel:
    def __init__(self, member: Member, site: Site, draft: Draft) -> None:
        self.member, self.site, self.draft = member, site, draft
        self.side_files = member.side_files()
        self.log = StageLog(draft.result, site.worker)
        self.records = Records(site.records, member.path, self.side_files)
        self._keep_dtype = KeepDtypeFile(site.folder)
        self._goldens: GoldenResults | None = None

    @cached_property
    def source(self) -> Source:
        return open_source(self.member.path, self.side_files)

    @cached_property
    def writer(self) -> GearWriter:
        return self.source.writer(self.site.folder, self.draft.options)

    @cached_property
    def prepared(self) -> GearFactory | StoredGears:
        options, test_data = self.draft.options, self.member.test_data
        if options.data or test_data:
            from gearsweep_workers.verify import golden_results  # Loads ONNX Runtime.

            folder = self.site.scratch / "goldens"
            self._goldens = golden_results.GoldenResults(
                self.source.model, options, test_data, folder
            )
        return self.source.prepare(options, self._goldens)

    @property
    def factory(self) -> GearFactory:
        assert isinstance(self.prepared, GearFactory)
        return self.prepared

    @cached_property
    def verifier(self) -> VerifyStage:
        from gearsweep_workers.verify.stage import VerifyStage  # Loads ONNX Runtime.

        where = self.site.scratch, self.site.threads, self.member.test_data
        return VerifyStage(self.source, self.factory, self.draft.options, *where)

    def context(self) -> StageContext:
        """It refers to this object, so to keep it here would form a cycle."""
        site, options = self.site, self.draft.options
        return StageContext(options, site.scratch, site.call_apart, self._inputs, site.pass_folders)

    def _inputs(self, gear: Gear, count: int) -> Inputs:
        return self.verifier.inputs_and_source(gear, count)

    def take_data_uses(self) -> tuple[DataUse, ...]:
        """Return what the stages made of the user's samples."""
        return (*self._goldens.uses, *self.verifier.take_uses()) if self._goldens else ()

    def write(self, model: Model, stem: str, *, is_for_host: bool = False) -> Path:
        """Write a file, and keep it only if it is well formed, whether or not it will be run."""
        sets_precision = self.draft.options.sets_precision and not is_for_host
        model = with_added_nodes_labelled(model) if sets_precision else model
        with _removed_on_failure(path := self.writer.write(model, stem)):
            if path.suffix == ".onnx" and (fault := self._fault(path)):
                raise self._source_fault() or _Malformed(
                    f"the result is not valid ONNX: {fault}. "
                    "This is a fault in gearsweep: please report it"
                )
        if sets_precision:
            self._keep_dtype.add(model)
        return path

    def _fault(self, path: Path) -> str | None:
        return structural_fault(path, holds_weights=self.draft.options.weights == "embedded")

    def _source_fault(self) -> BadInput | None:
        if GE_DOMAIN in self.source.model.opsets:
            return None
        with TemporaryDirectory(dir=self.site.folder) as scratch:
            writer = self.source.writer(Path(scratch), self.draft.options)
            fault = self._fault(writer.write(self.source.model, "source"))
        return BadInput(f"the model is not valid ONNX: {fault}") if fault else None


@contextmanager
def _removed_on_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except BaseException:
        path.unlink()
        raise
