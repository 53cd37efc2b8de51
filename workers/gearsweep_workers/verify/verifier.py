"""The verdict on a gear: end to end first, then by parts where that cannot decide."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, count, islice
from pathlib import Path

from onnx.helper import np_dtype_to_tensor_dtype

from gearsweep_workers.contract.errors import InvalidGear, Mismatch, Unsupported
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.graph import GE_DOMAIN, Model
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.passes.precision.rounding import truly_rounded
from gearsweep_workers.passes.stage import Inputs
from gearsweep_workers.runtimes import tolerances
from gearsweep_workers.runtimes.compare import Difference, Outputs, compare
from gearsweep_workers.runtimes.loading import Loader
from gearsweep_workers.runtimes.ort import CannotRun, Session
from gearsweep_workers.sources.source import Runnable
from gearsweep_workers.verify.data import Data
from gearsweep_workers.verify.evidence import Evidence, digest, listed
from gearsweep_workers.verify.feeds import STYLES, FeedMaker, Feeds
from gearsweep_workers.verify.golden import check_golden, check_without_source
from gearsweep_workers.verify.graph_file import Digests, GraphFile
from gearsweep_workers.verify.lookups import check_tables
from gearsweep_workers.verify.own_rounding import check_own_rounding
from gearsweep_workers.verify.parts import Findings, Parts
from gearsweep_workers.verify.reference import Expected, InputHints, Reference
from gearsweep_workers.verify.runners import GearRunner, in_gear_ports
from gearsweep_workers.verify.signs import decides, has_no_number, varying
from gearsweep_workers.verify.source_runs import SourceRunner
from gearsweep_workers.verify.structural_match import NoMatch, SourceGraph, StructuralMatch
from gearsweep_workers.verify.twins import is_made_alike

_TRIED = "tried: set `data` or `values`"


@dataclass(frozen=True)
class Subject:
    """What a check is of: a written gear, and what relates it to the source."""

    written: Runnable
    gear: Gear
    alone: Evidence | None = None
    """For a merged model, which has no parts to compare: what was found of the gear's own file."""

    @property
    def form(self) -> tuple[Model, bool]:
        """What is run: a model, under true rounding or as it is."""
        return self.written.model, bool(self.gear.narrowing)


class Verifier:
    """Checks the gears of one source."""

    def __init__(
        self,
        source: Runnable,
        options: ModelOptions,
        ranges: Mapping[str, Mapping[int, tuple[int, int | None]]],
        data: Data,
        loader: Loader,
        *,
        guesses_sizes: bool = False,
    ) -> None:
        """With `guesses_sizes`, inputs have open dims, and a guess may be one that crashes."""
        self._guesses_sizes = guesses_sizes
        self._source = source
        self._options = options
        self._ranges = ranges
        self._data = data
        self._loader, self._threads = loader, loader.threads
        self._loaded: dict[tuple[Model, bool], GearRunner] = {}
        self._seeds: dict[str, int] = {}
        self._good_tables: set[Tensor] = set()
        self._digests: Digests = {}
        load = partial(_loaded, source, self._threads, bool(options.out_nodes), guesses_sizes)
        self._source_runner = SourceRunner(source.model, load)
        self.hints = InputHints(tolerances.of_model(source.model, chosen=options.tolerance))

    @cached_property
    def _source_file(self) -> GraphFile:
        return self._file(self._source.path)

    @cached_property
    def _source_graph(self) -> SourceGraph:
        return SourceGraph(self._source_file, self._source.model.graph.outputs)

    def inputs(self, gear: Gear, most: int) -> Inputs:
        maker, cases = self._maker(gear), list[Expected]()
        with suppress(Unsupported):
            cases += () if gear.changed_dims else islice(self._cases(self._reference(gear)), most)
        feeds = [case.feeds for case in cases]
        feeds = feeds or [batch.feeds for batch in islice(self._data.batches(gear, maker), most)]
        source = partial(self._source_outputs, gear, cases)
        is_data = bool(cases[0].batch if cases else feeds)
        draw = partial(maker.draw, cases[0].style if cases else STYLES[0])
        drawn = () if is_data else map(draw, count(1 if cases else 0))
        return Inputs(list(islice(chain(feeds, drawn), most)), len(feeds), is_data, draw, source)

    def _source_outputs(self, gear: Gear, cases: list[Expected], feeds: Feeds) -> Outputs | None:
        with suppress(CannotRun):
            if cases and not self._source_runner.is_random:
                known = next((case.outputs for case in cases if case.feeds is feeds), None)
                return known or self._source_runner.run(feeds, gear.batching)
        return None

    def expected(self, gear: Gear) -> Expected:
        return next(self._cases(self._reference(gear)))

    def check(self, subject: Subject) -> Evidence:
        """Return a verdict other than `mismatch`, which is raised."""
        if subject.form not in self._loaded:  # A merged model is loaded once for all gears.
            self._loaded.clear()
        gear, evidence, first = subject.gear, Evidence(), None
        try:
            if gear.changed_dims and isinstance(self._source_runner.session, Session):
                return self._check_resized(subject)
            reference = self._reference(gear)
            if gear.is_narrow_as_exported:
                return self._check_own_rounding(subject, reference)
            if match := self._match(subject):
                with suppress(Mismatch):  # Unless the source loads, the gear need not.
                    reference.shortcut = self._runner(subject, match=match).run_for_source
            for case in self._cases(reference):
                self._compare(subject, reference, case, evidence)
                first = first or case
                for name in evidence.doubts.keys() & case.outputs.keys() - first.noisy:
                    if compare({name: first.outputs[name]}, case.outputs, 0).fault:
                        del evidence.doubts[name]  # It has moved after all, and the gear's with it.
            if first and gear.narrowing:
                self._check_file_runs(subject, first.feeds)
            elif not (subject.alone or match):
                chosen = self._options.tolerance
                check_tables(self._source.model, subject.written, gear, chosen, self._good_tables)
        except _SourceFails as error:
            self._runner(subject, refusal=InvalidGear)
            return Evidence.skipped(str(error))
        except Unsupported as error:
            return Evidence.skipped(str(error))
        return evidence

    def _maker(self, gear: Gear) -> FeedMaker:
        return FeedMaker(gear, self._source.model, self._options.values, self._ranges)

    def _file(self, path: Path) -> GraphFile:
        file = GraphFile(path, self._threads, self._digests)
        file.seed(self._seeds)
        return file

    def _reference(self, gear: Gear) -> Reference:
        maker = self._maker(gear)
        return Reference(self._source_runner, gear, maker, self._options, self._data, self.hints)

    def _match(self, subject: Subject) -> StructuralMatch | None:
        """A guess at a size may crash the runtime, so the source must be the first to meet it."""
        gear, (path, model) = subject.gear, subject.written
        is_changed = gear.narrowing or gear.changed_dims or not gear.keeps_arithmetic
        if is_changed or subject.alone or self._guesses_sizes:
            return None
        with suppress(NoMatch):
            return StructuralMatch(self._source_graph, self._file(path), model)
        return None

    def _cases(self, reference: Reference) -> Iterator[Expected]:
        try:
            yield from reference.cases()
        except CannotRun as error:
            raise _SourceFails(self._not_run("source", error)) from None

    def _not_run(self, which: str, error: CannotRun) -> str:
        mend = "ask for a gear, or " if self._guesses_sizes else ""
        return f"the {which} does not run on generated inputs ({mend}set `values`): {error}"

    def _runner(
        self,
        subject: Subject,
        refusal: type[Exception] = Mismatch,
        match: StructuralMatch | None = None,
    ) -> GearRunner:
        if subject.form not in self._loaded:
            gear, written = subject.gear, subject.written
            # Other gears get only inputs that the source has survived.
            isolated = self._guesses_sizes and bool(gear.changed_dims)
            if gear.narrowing:
                written = written._replace(path=self._loader.path(truly_rounded(written.model)))
            try:
                runner = GearRunner(written, gear, self._threads, isolated=isolated, match=match)
            except CannotRun as error:
                raise refusal(f"ONNX Runtime cannot load the gear: {error}") from None
            self._loaded[subject.form] = runner
        return self._loaded[subject.form]

    def _check_own_rounding(self, subject: Subject, reference: Reference) -> Evidence:
        try:
            runner = self._runner(subject, refusal=CannotRun)
            return check_own_rounding(subject.gear, runner, self._cases(reference), self._loader)
        except CannotRun as error:
            return Evidence.skipped(f"the source does not run under true rounding: {error}")

    def _check_file_runs(self, subject: Subject, feeds: Feeds) -> None:
        """Run a narrow file itself, if ONNX Runtime can: it has few kernels for bfloat16."""
        gear, (path, model) = subject.gear, subject.written
        dtypes = {known.dtype for known in model.types.values()}
        if GE_DOMAIN not in gear.model.opsets and DType.BFLOAT16 not in dtypes:
            try:
                Session(path, self._threads).run(feeds | in_gear_ports(feeds, gear))
            except CannotRun as error:
                raise Mismatch(f"the file does not run in its narrow types: {error}") from None

    def _check_resized(self, subject: Subject) -> Evidence:
        """The source cannot vouch for the first stage, but its result can for all that follow."""
        gear, first = subject.gear, subject.gear.standard
        evidence = Evidence() if gear.is_narrow_as_exported else self._check_alone(subject)
        if evidence.is_run and (subject.written.model is not first or gear.narrowing):
            source = Runnable(self._loader.path(first), first)
            settings = self._options, self._ranges, self._data, self._loader
            verifier = Verifier(source, *settings, guesses_sizes=self._guesses_sizes)
            as_first = replace(gear, changed_dims=[], batching=None)
            evidence.add_findings(verifier.check(replace(subject, gear=as_first)))
        return evidence

    def _check_alone(self, subject: Subject) -> Evidence:
        """Run a gear that is beyond its source's reach. Only golden results can vouch for it."""
        gear, evidence = subject.gear, Evidence()
        runner = self._runner(subject, refusal=InvalidGear)
        reference, changed = self._reference(gear), listed(gear.changed_dims, ", ")
        is_proved = check_without_source(reference, runner, evidence)
        for style in STYLES if not evidence.inputs else ():
            try:
                outputs = runner.run(reference.maker.draw(style, seed=0))
            except CannotRun as error:
                failure = error
            else:
                steady = {} if runner.is_random else outputs
                evidence.add_run(None, steady, gear, self._options.tolerance)
                break
        if not evidence.inputs and self._guesses_sizes:
            return Evidence.skipped(self._not_run("gear", failure))
        if not evidence.inputs:
            raise InvalidGear(f"the model does not run once {changed}: {failure}")
        if not is_proved:
            evidence.doubts[""] = f"it runs, but the source cannot: {changed}"
        return evidence

    def _compare(
        self, subject: Subject, reference: Reference, case: Expected, evidence: Evidence
    ) -> None:
        gear, steady = subject.gear, case.steady
        try:
            outputs = case.outputs if case.is_gears_own else self._runner(subject).run(case.feeds)
        except CannotRun as error:
            raise Mismatch(f"the gear fails on inputs that the source accepts: {error}") from None
        allowed, tight = _tolerances(gear, steady, self._options.tolerance)
        whole = compare(steady, outputs, allowed, gear.leeway)
        if whole.fault and subject.alone and digest(outputs) in subject.alone.amplified:
            whole = Difference(0.0, None)
        is_open = bool(case.noisy or (whole.error and compare(steady, outputs, tight).fault))
        blind: set[str] = set()
        if not (evidence.inputs or subject.alone):  # Only on the first inputs.
            insensitive, blind = reference.insensitive_outputs(case, tight)
            if not (is_open or case.is_gears_own):
                is_open = bool(insensitive) or decides(gear.standard)

        has_parts = not (subject.alone or gear.narrowing)
        found = self._by_parts(subject, case.feeds, blind) if is_open and has_parts else None
        if found and found.faults:
            first = found.faults[0]
            error_size = whole.error if whole.fault else first.difference.error
            raise Mismatch("; ".join(filter(None, (whole.fault, str(first)))), error_size)
        is_judged = found and not found.unjudged
        if whole.fault and not is_judged:
            raise Mismatch(whole.fault, whole.error)
        if whole.fault:
            evidence.amplified.add(digest(outputs))
        evidence.add_error(found.error if found else whole.error)

        if case.noisy and not is_judged:
            evidence.doubts[""] = str(case.doubt)
        for name in sorted(blind):
            if has_no_number(steady[name]):
                evidence.doubts[name] = (
                    f"output {name!r} has no finite value on any inputs {_TRIED}"
                )
            elif not (case.is_gears_own or (found and name in found.made_alike)):
                evidence.doubts[name] = f"output {name!r} is the same on all inputs {_TRIED}"
        if case.batch:
            check_golden(reference, case, case.batch, outputs, evidence)
        # Where the gear is proved, the source's outputs stand for it, alike in every layout.
        own = {name: outputs[name] for name in steady}
        shown = own if evidence.doubts or gear.narrowing else steady
        shown = (found.outputs if found else {}) | shown  # With the noise seeded.
        evidence.add_run(case.batch, shown, gear, self._options.tolerance)

    def _by_parts(self, subject: Subject, feeds: Feeds, blind: set[str]) -> Findings | None:
        """Compare the parts if they can be run, and then the nodes behind what shows nothing."""
        gear, (path, model) = subject.gear, subject.written
        source, file = self._source_file, self._file(path)
        try:
            found = Parts(source, file, model, gear, self._options.tolerance).compare(feeds)
        except CannotRun:
            return None
        if not found.faults and (blind or found.unjudged):
            may_vary = varying(gear.standard)
            names = (blind | found.unjudged).intersection(found.shared)
            found.made_alike = {n for n in names if is_made_alike(n, source, file, found, may_vary)}
            found.unjudged -= found.made_alike
        return found


class _SourceFails(Unsupported):
    """The source loads, but runs on none of the inputs tried."""


def _loaded(source: Runnable, threads: int, is_cut: bool, isolated: bool) -> Session:
    if is_cut:  # What was cut off may be what ONNX Runtime cannot run.
        file = GraphFile(source.path, threads)
        return file.session(source.model.graph.outputs, {}, isolated=isolated)
    return Session(source.path, threads, isolated=isolated)


def _tolerances(
    gear: Gear, outputs: Outputs, chosen: float | None
) -> tuple[dict[str, float], dict[str, float]]:
    """Return how far each output may be off, and how far without a look at the parts."""
    chosen = gear.narrowing.tolerance if gear.narrowing else chosen
    allowed = {
        name: tolerances.of_types(np_dtype_to_tensor_dtype(x.dtype), chosen=chosen)
        for name, x in outputs.items()
    }
    share = 0.0 if gear.keeps_arithmetic else tolerances.NEGLIGIBLE_SHARE
    return allowed, {n: share * x if chosen is None else x for n, x in allowed.items()}
