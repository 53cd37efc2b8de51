"""Verifying the files of one model, and recording the verdicts in its rows."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from tempfile import mkdtemp

from gearsweep_workers.contract.errors import Mismatch, Unsupported
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.contract.receipts import DataUse, Proof
from gearsweep_workers.contract.rows import GearRow, ModelRow, Verdict
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.onnx.write import OnnxWriter
from gearsweep_workers.passes.gear import Gear, History
from gearsweep_workers.passes.stage import Inputs
from gearsweep_workers.runtimes import tolerances
from gearsweep_workers.runtimes.backend import TestVector
from gearsweep_workers.runtimes.compare import Outputs, flattened
from gearsweep_workers.runtimes.loading import Loader
from gearsweep_workers.runtimes.ort import CannotRun, Session
from gearsweep_workers.runtimes.ports import transposed
from gearsweep_workers.runtimes.ties import Ranking
from gearsweep_workers.sources.source import GearFactory, Runnable, Source
from gearsweep_workers.sources.steps import StepFactory
from gearsweep_workers.verify.data import Data, Use
from gearsweep_workers.verify.evidence import Evidence
from gearsweep_workers.verify.feeds import STYLES, has_open_inputs
from gearsweep_workers.verify.graph_file import GraphFile
from gearsweep_workers.verify.masked import padded_positions
from gearsweep_workers.verify.pairs import with_tail_file
from gearsweep_workers.verify.rankings import find_ranking, ranked_outputs
from gearsweep_workers.verify.reference import Expected
from gearsweep_workers.verify.rollout import Rollout
from gearsweep_workers.verify.runners import in_gear_ports, in_source_ports
from gearsweep_workers.verify.verifier import Subject, Verifier

_WEAKEST_FIRST = (Verdict.SKIPPED, Verdict.INCONCLUSIVE, Verdict.PASSED)
_NO_SOURCE = "it agrees with the gear, but the source cannot run at these shapes"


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
        self.data = Data(source.model, options, test_data, scratch)
        self._verifiers: dict[tuple[Model | None, bool], Verifier] = {}
        self.first_styles: tuple[tuple[bool, int], ...] | None = None
        """A gear's inputs follow from the first gear's, whichever others this process has seen."""

    @property
    def styles(self) -> tuple[tuple[bool, int], ...]:
        """The inputs on which the source's outputs say something, by whether sizes are guesses."""
        found = ((own, g, v.hints.sensitive_style) for (own, g), v in self._verifiers.items())
        return tuple(
            (guesses, STYLES.index(style)) for own, guesses, style in found if style and not own
        )

    def take_uses(self) -> tuple[Use, ...]:
        uses, self.data.uses = self.data.uses, []
        return tuple(uses)

    def data_notes(self, uses: Iterable[DataUse]) -> list[str]:
        return self.data.notes(map(Use._make, uses))

    def inputs_and_source(self, gear: Gear, count: int) -> Inputs:
        """Return up to `count` sets of inputs in the source's ports: the user's, or else seeded."""
        return (self._rollout or self._verifier(gear)).inputs(gear, count)

    def test_vector(self, path: Path, gear: Gear, row: GearRow) -> TestVector:
        """Return what to hold the gear's artifacts to, or raise Unsupported."""
        chosen = self._options.backend_tolerance
        tolerance = tolerances.of_artifact(gear.standard, row.max_error, chosen)
        if gear.changed_dims:
            feeds = self.inputs_and_source(gear, 1).sets[0]
            try:
                outputs = flattened(Session(path).run(in_gear_ports(feeds, gear)))
            except CannotRun as error:
                raise Unsupported(f"ONNX Runtime cannot run the gear: {error}") from None
            case = Expected(feeds, in_source_ports(outputs, gear), set(), _NO_SOURCE)
        else:
            case = (self._rollout or self._verifier(gear)).expected(gear)
            if row.verification == Verdict.INCONCLUSIVE:
                case = replace(case, doubt=row.verification_reason)
            outputs = transposed(case.steady, gear.port_perms)
        rankings = list(filter(None, self._rankings(gear, case, tolerance)))
        feeds, padded = in_gear_ports(case.feeds, gear), self._padded(gear, case)
        return TestVector(feeds, outputs, tolerance, case.doubt, rankings, padded)

    def _padded(self, gear: Gear, case: Expected) -> Outputs:
        session = cache(partial(self._loader.session, gear.standard))
        with suppress(CannotRun):
            found = padded_positions(
                gear.standard, case.feeds, lambda x: flattened(session().run(x))
            )
            return transposed(found, gear.port_perms)
        return {}

    def _rankings(self, gear: Gear, case: Expected, tolerance: float) -> Iterator[Ranking | None]:
        if ranked := ranked_outputs(gear.standard):
            file = GraphFile(self._loader.path(gear.standard), self._threads)
            for node, names in ranked.items():
                want = {name: x for name, x in case.steady.items() if name in names}
                with suppress(CannotRun):
                    yield find_ranking(node, file, case.feeds, want, gear.port_perms, tolerance)

    def check_gear(
        self, path: Path, gear: Gear, row: GearRow, history: Callable[[], History]
    ) -> tuple[str, ...]:
        """Fill in a row's verdict, and return the digests of outputs that only amplify an error."""
        view = _as_compared(gear)
        try:
            evidence = self._check(path, gear.model, view)
            if view is not gear and evidence.is_run:
                view = gear
                evidence.add_findings(rounded := self._check(path, gear.model, gear))
                evidence = evidence if rounded.is_run else rounded
            if gear.tail and evidence.is_run:
                view = gear.tail.whole
                pair = with_tail_file(gear, gear.tail, path.with_name(str(row.tail_path)))
                at_cut, evidence = evidence, self._check(self._written(pair), pair, view)
                evidence.add_findings(at_cut)
                evidence.doubts = at_cut.doubts | evidence.doubts
        except Mismatch as error:
            row.verification, row.verification_reason = Verdict.MISMATCH, str(error)
            row.max_error = error.max_error
            stages = history()
            if gear.tail and not view.tail:  # The later stages were found right at the cut.
                stages = stages[: 1 + sum(not each.tail for _, each in stages)]
            raise self._blamed(error, view, stages, row) from None
        evidence.fill(row, gear.caveat)
        return tuple(sorted(evidence.amplified))

    def check_merged(
        self,
        path: Path,
        merged: Model,
        made: Sequence[Gear],
        alone: Sequence[tuple[Verdict, Proof]],
        row: ModelRow,
    ) -> None:
        verdicts = []
        for index, (gear, (verdict, proof)) in enumerate(zip(made, alone, strict=True)):
            try:
                found = Evidence(amplified=set(proof.amplified))
                verdicts += [verdict, self._check(path, merged, _as_compared(gear), found).verdict]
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

    def _written(self, model: Model) -> Path:
        return OnnxWriter(self._emptied("pair")).write(model, "pair")

    @cached_property
    def _loader(self) -> Loader:
        return Loader(self._emptied("forms"), self._threads)

    @cached_property
    def _rollout(self) -> Rollout | None:
        if not isinstance(factory := self._factory, StepFactory):
            return None
        source = factory.runnable_reference(factory.asked()[0], partial(self._emptied, "source"))
        return Rollout(factory.decoder, source, self._options, self._loader)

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
                self._loader,
                guesses_sizes=guesses_sizes,
            )
        if self.first_styles is not None and not gear.reference:
            style = dict(self.first_styles).get(guesses_sizes)
            self._verifiers[key].hints.sensitive_style = None if style is None else STYLES[style]
        return self._verifiers[key]

    def _check(
        self, path: Path, model: Model, gear: Gear, alone: Evidence | None = None
    ) -> Evidence:
        if self._rollout:
            return self._rollout.check(Runnable(path, model), gear)
        try:
            verifier = self._verifier(gear)
            written = self._factory.runnable_gear(path, model, gear, partial(self._emptied, "gear"))
        except Unsupported as error:
            return Evidence.skipped(str(error))
        # A GE file's tensors get their names anew when it is read back.
        keeps_names = written.path == path and gear.keeps_names
        is_exact = keeps_names and gear.keeps_arithmetic and not gear.batching
        gear = replace(gear, keeps_names=keeps_names, keeps_arithmetic=is_exact)
        return verifier.check(Subject(written, gear, alone))

    def _blamed(self, error: Mismatch, gear: Gear, history: History, row: GearRow) -> Mismatch:
        with suppress(Unsupported):  # The search for a cause runs other forms, which may not run.
            search = history[-1][1].cause
            if gear.narrowing and search and (cause := search()):
                stage = next(name for name, each in history if each.narrowing)
                blamed = Mismatch(f"after the {stage} stage, {error}; {cause.text}", stage=stage)
                blamed.reason, blamed.op = cause.reason, cause.op
                row.needs_float32 = list(cause.needs_float32)
                return blamed
        stage = self._first_wrong_stage(history)
        return Mismatch(f"after the {stage} stage, {error}", stage=stage)

    def _first_wrong_stage(self, history: History) -> str:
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
