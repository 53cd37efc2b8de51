"""The verdict on a gear."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gearsweep_workers import operators
from gearsweep_workers.errors import InvalidGear, Mismatch, Unsupported
from gearsweep_workers.gears.gear import Gear
from gearsweep_workers.graph import Model
from gearsweep_workers.onnx_files.parse import parse_file
from gearsweep_workers.options import ModelOptions
from gearsweep_workers.rows import Fingerprint, Verdict
from gearsweep_workers.runtime import CannotRun, Session
from gearsweep_workers.source import Runnable
from gearsweep_workers.verify.branches import branch_variants
from gearsweep_workers.verify.compare import Outputs, Tolerance, without_finite_values
from gearsweep_workers.verify.feeds import STYLES, FeedMaker, Feeds, Style
from gearsweep_workers.verify.runners import GearRunner, run_source, session_showing

_REPEATS_TO_FIND_NOISE = 3
_MAX_SHOWN_BYTES = 1 << 30


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    reason: str | None = None
    max_error: float | None = None
    fingerprints: list[Fingerprint] = field(default_factory=list)


@dataclass(frozen=True)
class Trial:
    """A written gear, and what relates it to the source."""

    written: Runnable
    gear: Gear
    """The gear in standard operators, before any change of layout."""
    port_perms: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Reference:
    feeds: Feeds
    outputs: Outputs
    doubt: str | None
    """Why agreeing with these outputs would prove nothing."""


class Verifier:
    """Checks the gears of one source."""

    def __init__(
        self,
        source: Runnable,
        options: ModelOptions,
        ranges: Mapping[str, Mapping[int, tuple[int, int | None]]],
        *,
        threads: int = 1,
        test_data: Sequence[Path] = (),
    ) -> None:
        self._source = source
        self._values = options.values
        self._ranges = ranges
        self._threads = threads
        self._test_data = test_data
        self._tolerance = Tolerance.for_model(source.model, options.tolerance)
        self._is_random = any(map(operators.is_random, source.model.graph.walk()))
        self._telling_style: Style | None = None

    @cached_property
    def _session(self) -> Session | CannotRun:
        try:
            return Session(self._source.path, self._threads)
        except CannotRun as error:
            return error

    def check(self, trial: Trial) -> Finding:
        """Return a verdict other than `mismatch`, which is raised."""
        if isinstance(self._session, CannotRun):
            return Finding(Verdict.SKIPPED, f"ONNX Runtime cannot load the source: {self._session}")
        try:
            if trial.gear.changed_dims:
                return self._check_alone(trial)
            reference = self._reference(self._session, trial.gear)
        except Unsupported as error:
            return Finding(Verdict.SKIPPED, str(error))
        except CannotRun as error:
            self._runner(trial, refusal=InvalidGear)
            reason = f"the source does not run on generated inputs (set `values`): {error}"
            return Finding(Verdict.SKIPPED, reason)
        return self._compare(self._session, trial, reference)

    def _runner(self, trial: Trial, refusal: type[Exception] = Mismatch) -> GearRunner:
        try:
            return GearRunner(
                trial.written.path, trial.written.model, trial.port_perms, self._threads
            )
        except CannotRun as error:
            raise refusal(f"ONNX Runtime cannot load the gear: {error}") from None

    def _check_alone(self, trial: Trial) -> Finding:
        runner = self._runner(trial, refusal=InvalidGear)
        maker = FeedMaker(trial.gear.model, self._values, self._ranges)
        changed = ", ".join(trial.gear.changed_dims)
        for style in STYLES:
            try:
                runner.run(maker.draw(style, seed=0))
            except CannotRun as error:
                failure = error
            else:
                return Finding(Verdict.INCONCLUSIVE, f"it runs, but the source cannot: {changed}")
        raise InvalidGear(f"the model does not run once {changed}: {failure}")

    def _candidates(self, maker: FeedMaker, gear: Gear) -> Iterator[tuple[Style, Feeds]]:
        if not self._values:
            yield from ((STYLES[0], feeds) for feeds in maker.from_test_data(self._test_data))
        for style in sorted(STYLES, key=lambda style: style != self._telling_style):
            yield style, maker.draw(style, seed=0)
        # The source may run at these shapes on one side of an If only.
        for feeds in branch_variants(gear.model, maker.draw(STYLES[0], seed=0), self._values):
            yield STYLES[0], feeds

    def _reference(self, source: Session, gear: Gear) -> _Reference:
        """Find inputs on which the source runs and, if there are any, gives telling outputs."""
        maker = FeedMaker(gear.model, self._values, self._ranges)
        doubtful: list[_Reference] = []
        failures = []
        for style, feeds in self._candidates(maker, gear):
            try:
                outputs = run_source(source, feeds, gear.batching)
            except CannotRun as error:
                failures.append(error)
                continue
            if self._is_random and self._varying(outputs, run_source(source, feeds, gear.batching)):
                return _Reference(feeds, outputs, None)
            if name := without_finite_values(outputs):
                doubt = f"output {name!r} has no finite value on any inputs tried: set `values`"
            elif style == self._telling_style or self._responds(
                source, gear, maker, style, outputs
            ):
                self._telling_style = style
                return _Reference(feeds, outputs, None)
            else:
                doubt = "the outputs did not depend on the inputs: set `values`"
            doubtful = doubtful or [_Reference(feeds, outputs, doubt)]
        if not doubtful:
            raise failures[0]
        return doubtful[0]

    def _responds(
        self, source: Session, gear: Gear, maker: FeedMaker, style: Style, outputs: Outputs
    ) -> bool:
        """Say whether other inputs give outputs that verification would tell from these."""
        try:
            other = run_source(source, maker.draw(style, seed=1), gear.batching)
        except CannotRun:
            return False
        return bool(self._varying(outputs, other))

    def _varying(self, first: Outputs, second: Outputs) -> set[str]:
        difference = self._tolerance.difference
        return {name for name, output in first.items() if difference(output, second.get(name))[1]}

    def _compare(self, source: Session, trial: Trial, reference: _Reference) -> Finding:
        runner, batching = self._runner(trial), trial.gear.batching
        noisy: set[str] = set()
        largest = 0.0
        variants = branch_variants(trial.gear.model, reference.feeds, self._values)
        for feeds in (reference.feeds, *variants):
            try:
                wanted = (
                    reference.outputs
                    if feeds is reference.feeds
                    else run_source(source, feeds, batching)
                )
            except CannotRun:
                continue  # A branch that the source cannot take at these shapes either.
            try:
                got = runner.run(feeds)
            except CannotRun as error:
                raise Mismatch(
                    f"the gear fails on inputs that the source accepts: {error}"
                ) from None
            for _ in range(_REPEATS_TO_FIND_NOISE * self._is_random):
                noisy |= self._varying(wanted, run_source(source, feeds, batching))
                if noisy.issuperset(wanted):
                    break
            for name in (name for name in wanted if name not in noisy):
                error_size, fault = self._tolerance.difference(wanted[name], got.get(name))
                if fault:
                    start = self._first_difference(trial, feeds) or name
                    raise Mismatch(
                        f"output {name!r} {fault}; the first tensor to differ is {start!r}"
                    )
                largest = max(largest, error_size)
            if feeds is reference.feeds:
                steady = got
        doubt = f"output {min(noisy)!r} is random" if noisy else reference.doubt
        prints = [self._tolerance.fingerprint(n, x) for n, x in steady.items() if n not in noisy]
        return Finding(Verdict.INCONCLUSIVE if doubt else Verdict.PASSED, doubt, largest, prints)

    def _first_difference(self, trial: Trial, feeds: Feeds) -> str | None:
        """Run both again, showing every tensor that they have in common."""
        model = trial.written.model
        names = list(_shared_tensors(self._source.path, trial.gear, model))
        try:
            source = session_showing(self._source.path, self._threads, values=names)
            wanted = run_source(source, feeds, trial.gear.batching)
            runner = GearRunner(trial.written.path, model, trial.port_perms, self._threads, names)
            differing = self._varying(wanted, runner.run(feeds))
        except (CannotRun, MemoryError):
            return None
        in_order = (name for node in model.graph.nodes for name in node.outputs)
        return next((name for name in in_order if name in differing), None)


def _shared_tensors(source: Path, gear: Gear, written: Model) -> Iterator[str]:
    in_source = {name for node in parse_file(source).graph.node for name in node.output}
    if gear.batching:
        in_source &= gear.batching.axes.keys()
    budget = _MAX_SHOWN_BYTES
    for node in written.graph.nodes:
        for name in in_source.intersection(node.outputs).difference(("", *written.graph.outputs)):
            budget -= written.type(name).nbytes
            if budget >= 0 and written.type(name) == gear.model.type(name):
                yield name
