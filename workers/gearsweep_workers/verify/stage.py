"""Verifying the files of one model, and recording the verdicts in its rows."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import mkdtemp

from gearsweep_workers.contract.errors import Mismatch, Unsupported
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.contract.rows import GearRow, ModelRow, Verdict
from gearsweep_workers.files import stores
from gearsweep_workers.files.data_files import fetch_data, list_data
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.onnx.write import OnnxWriter
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.passes.stage import Inputs
from gearsweep_workers.sources.source import GearFactory, Source
from gearsweep_workers.verify.data import Data, Use
from gearsweep_workers.verify.feeds import Feeds, Style, has_open_inputs
from gearsweep_workers.verify.parts import Rigour
from gearsweep_workers.verify.record import Record
from gearsweep_workers.verify.reference import Expected
from gearsweep_workers.verify.verifier import Trial, Verifier

_WEAKEST_FIRST = (Verdict.SKIPPED, Verdict.INCONCLUSIVE, Verdict.PASSED)


Styles = dict[bool, Style | None]
"""The inputs on which a source's outputs say something, by whether their sizes are guesses."""


class VerifyStage:
    def __init__(
        self,
        source: Source,
        factory: GearFactory,
        options: ModelOptions,
        scratch: Path,
        threads: int,
        test_data: Sequence[Path],
    ) -> None:
        self._source = source
        self._options = options
        self._factory = factory
        self._scratch = scratch
        self._threads = threads
        data = options.data
        given = fetch_data(list_data(data), stores.parent(data), scratch / "data") if data else ()
        self.data = Data(given, test_data, source.model, options)
        self._records: dict[Model, Record] = {}
        self._verifiers: dict[tuple[Model | None, bool], Verifier] = {}
        self.first_styles: Styles | None = None
        """A gear's inputs follow from the first gear's, whichever others this process has made."""

    def take_lessons(self) -> tuple[list[Use], Styles]:
        """Return what the gears since the last call have shown of the whole model."""
        uses, self.data.uses = self.data.uses, []
        verifiers = self._verifiers.items()
        styles = {guesses: v.habits.telling_style for (own, guesses), v in verifiers if not own}
        return uses, styles

    def inputs(self, gear: Gear, count: int) -> list[Feeds]:
        """Return up to `count` sets of inputs in the source's ports: the user's, or else seeded."""
        return self.inputs_and_source(gear, count).sets

    def inputs_and_source(self, gear: Gear, count: int) -> Inputs:
        return self._verifier(gear).inputs(gear, count)

    def expected(self, gear: Gear) -> Expected:
        """Return inputs with the source's outputs on them, or raise Unsupported."""
        return self._verifier(gear).expected(gear)

    def check_gear(self, path: Path, history: Sequence[tuple[str, Gear]], row: GearRow) -> None:
        """Check the file of the last gear in a history, which has the result of each stage."""
        gear = history[-1][1]
        view = _as_compared(gear)
        try:
            record = self._check(path, gear.model, view)
            if view is not gear and record.is_run:
                view = gear
                record.add_findings(rounded := self._check(path, gear.model, gear))
                record = record if rounded.is_run else rounded
        except Mismatch as error:
            row.verification, row.verification_reason = Verdict.MISMATCH, str(error)
            row.max_error = error.max_error
            raise self._blamed(error, view, history) from None
        record.fill(row, gear.caveat)
        if self._options.merge:
            self._records[gear.model] = record

    def check_merged(self, path: Path, merged: Model, made: Sequence[Gear], row: ModelRow) -> None:
        verdicts = []
        for index, gear in enumerate(made):
            try:
                alone = self._records[gear.model]
                together = self._check(path, merged, _as_compared(gear), alone)
                verdicts += [alone.verdict, together.verdict]
            except Mismatch as error:
                row.merged_verification = Verdict.MISMATCH
                raise Mismatch(
                    f"after the merge stage, at gear {index}, {error}", stage="merge"
                ) from None
        row.merged_verification = min(verdicts, key=_WEAKEST_FIRST.index)

    def _emptied(self, name: str) -> Path:
        """Return a new scratch folder in place of the last, so that no path means two files."""
        folder = self._scratch / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        return Path(mkdtemp(dir=folder))

    @cached_property
    def _forms(self) -> OnnxWriter:
        return OnnxWriter(self._emptied("forms"))

    def _verifier(self, gear: Gear) -> Verifier:
        guesses_sizes = has_open_inputs(gear.standard)
        key = gear.reference, guesses_sizes
        if key not in self._verifiers:
            self._verifiers.clear()
            self._verifiers[key] = Verifier(
                self._factory.runnable_reference(gear, partial(self._emptied, "source")),
                self._options,
                self._factory.plan.ranges,
                self.data,
                self._forms,
                threads=self._threads,
                guesses_sizes=guesses_sizes,
            )
        if self.first_styles is not None and not gear.reference:
            self._verifiers[key].habits.telling_style = self.first_styles.get(guesses_sizes)
        return self._verifiers[key]

    def _check(self, path: Path, model: Model, gear: Gear, alone: Record | None = None) -> Record:
        try:
            verifier = self._verifier(gear)
            written = self._factory.runnable_gear(path, model, gear, partial(self._emptied, "gear"))
        except Unsupported as error:
            return Record.skipped(str(error))
        options = self._options
        # A GE file's tensors get their names anew when it is read back.
        keeps_names = written.path == path and not options.passes
        is_reordered = (
            gear.batching or options.layout != "onnx" or options.io_layout or options.opset
        )
        rigour = Rigour(options.tolerance, keeps_names, keeps_names and not is_reordered)
        return verifier.check(Trial(written, gear, rigour, alone))

    def _blamed(self, error: Mismatch, gear: Gear, history: Sequence[tuple[str, Gear]]) -> Mismatch:
        with suppress(Unsupported):  # The search for a cause runs other forms, which may not run.
            if cause := gear.narrowing and gear.cause and gear.cause():
                stage = next(name for name, each in history if each.narrowing)
                return Mismatch(f"after the {stage} stage, {error}; {cause}", stage=stage)
        stage = self._first_wrong_stage(history)
        return Mismatch(f"after the {stage} stage, {error}", stage=stage)

    def _first_wrong_stage(self, history: Sequence[tuple[str, Gear]]) -> str:
        """Check what each stage that changed the model left, but the last, which is wrong."""
        changes: dict[Model, tuple[str, Gear]] = {}
        for stage, gear in history:
            changes.setdefault(gear.model, (stage, gear))
        *earlier, (last, _) = changes.values()
        for stage, gear in earlier:
            writer = self._source.writer(self._emptied("stage"), self._options)
            try:
                self._check(writer.write(gear.model, "gear"), gear.model, _as_compared(gear))
            except Mismatch:
                return stage
        return last


def _as_compared(gear: Gear) -> Gear:
    """A source that was narrow already can be compared as closely as any, and then rounded too."""
    return replace(gear, narrowing=None) if gear.is_narrow_as_exported else gear
