"""The verdict on a step gear: it is walked from an empty cache to a full one, beside its source.

At each step the gear gets the rows that the source has made, and must give the source's logits and
new rows. So by induction it does so on its own rows too.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gearsweep_workers.contract.errors import InvalidGear, Mismatch, Unsupported
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.ops.flops import known_flops
from gearsweep_workers.passes.gear import Gear, Step
from gearsweep_workers.passes.precision.rounding import truly_rounded
from gearsweep_workers.passes.stage import Inputs
from gearsweep_workers.passes.step.counting import one_token_only
from gearsweep_workers.passes.step.decoder import Decoder
from gearsweep_workers.passes.step.rewrite import LOGITS
from gearsweep_workers.runtimes import tolerances
from gearsweep_workers.runtimes.compare import Difference, Outputs, compare
from gearsweep_workers.runtimes.loading import Loader
from gearsweep_workers.runtimes.ort import CannotRun, Session
from gearsweep_workers.sources.source import Runnable
from gearsweep_workers.verify.evidence import Evidence
from gearsweep_workers.verify.feeds import Feeds
from gearsweep_workers.verify.reference import Expected
from gearsweep_workers.verify.runners import GearRunner
from gearsweep_workers.verify.signs import has_no_number
from gearsweep_workers.verify.texts import Span, Text, joined, staggered, walk

_FEWEST_STEPS, _MOST_STEPS, _AFFORDABLE_FLOPS = 6, 48, 10**10
_MEASURED_STEPS = 4
_NUDGES, _MOST_MAGNIFIED = 4, 10


class _Case(NamedTuple):
    spans: Sequence[Span]
    feeds: Feeds
    samples: Sequence[Outputs]
    texts: Sequence[Text]


class Rollout:
    """Checks the step gears of one decoder, and gives other stages inputs that it made itself."""

    def __init__(
        self, decoder: Decoder, source: Runnable, options: ModelOptions, loader: Loader
    ) -> None:
        self._decoder, self._source, self._options = decoder, source, options
        self._loader = loader

    @cached_property
    def _session(self) -> Session:
        try:
            return Session(self._source.path, self._loader.threads)
        except CannotRun as error:
            raise _NoSource(f"ONNX Runtime cannot load the source: {error}") from None

    def inputs(self, gear: Gear, most: int) -> Inputs:
        texts = self._texts(gear)
        cases = list(self._measured(gear, texts))
        known = [(case.feeds, joined(case.samples, self._decoder)) for case in cases]

        def draw(seed: int) -> Feeds:
            step, random = _step(gear), np.random.default_rng(seed)
            pasts = random.integers(1, step.context - step.chunk + 1, step.batch).tolist()
            spans = [Span(past, step.chunk) if step.chunk else Span(0, 1) for past in pasts]
            return self._case(texts, spans, has_noise=False).feeds

        def source(feeds: Feeds) -> Outputs | None:
            return next((outputs for own, outputs in known if own is feeds), None)

        return Inputs([feeds for feeds, _ in known], len(known), False, draw, source)

    def expected(self, gear: Gear) -> Expected:
        """Return a step at which the cache has both rows and empty slots."""
        cases = list(self._measured(gear, self._texts(gear)))
        case = cases[-2:][0]
        return Expected(case.feeds, joined(case.samples, self._decoder), set())

    def check(self, written: Runnable, gear: Gear) -> Evidence:
        """Return a verdict other than `mismatch`, which is raised."""
        try:
            if not gear.narrowing:
                return self._rolled_out(written, gear)
            # Narrow types blur a small fault, so the gear must be right before it is narrowed.
            first = Gear(gear.standard, gear.shapes, step=gear.step, pinned=gear.pinned)
            evidence = self._rolled_out(self._written(first.model), first)
            rounded = self._written(truly_rounded(written.model))
            cases = self._measured(gear, self._texts(gear))
            evidence.add_findings(self._compared(rounded, gear, cases, gear.narrowing.tolerance))
        except _NoSource as error:
            return Evidence.skipped(str(error))
        return evidence

    def _written(self, model: Model) -> Runnable:
        return Runnable(self._loader.path(model), model)

    def _rolled_out(self, written: Runnable, gear: Gear) -> Evidence:
        tolerance = tolerances.of_model(gear.standard, chosen=self._options.tolerance)
        affordable = _AFFORDABLE_FLOPS // (known_flops(gear.standard) + 1)
        most, texts = min(max(affordable, _FEWEST_STEPS), _MOST_STEPS), self._texts(gear)
        try:
            cases = self._cases(gear, texts, most, is_hard=True)
            return self._compared(written, gear, cases, tolerance)
        except Mismatch:
            if _step(gear).chunk > 1:
                self._check_causal(texts[0], _step(gear), tolerance)
            raise

    def _check_causal(self, text: Text, step: Step, tolerance: float) -> None:
        """An export that was traced on one token may have lost its causal mask."""
        if compare(text.first_logits([0, 0]), text.first_logits([0, 1]), tolerance).fault:
            raise one_token_only(step, "a token sees those that follow it") from None

    def _compared(
        self, written: Runnable, gear: Gear, cases: Iterator[_Case], tolerance: float
    ) -> Evidence:
        evidence, first, has_moved = Evidence(), None, not _step(gear).chunk
        runner = None
        for case in cases:
            try:  # Unless the source runs, the gear need not.
                runner = runner or GearRunner(written, gear, self._loader.threads)
                outputs = runner.run(case.feeds)
            except CannotRun as error:
                raise Mismatch(f"the gear fails where its source runs: {error}") from None
            for sample, (span, want) in enumerate(zip(case.spans, case.samples, strict=True)):
                got = self._sample(outputs, sample, span.new)
                found = _difference(want, got, tolerance)
                if found.fault and _is_rounding(case.texts[sample], want, got, gear, tolerance):
                    evidence.remarks["the source magnifies rounding as much as the gear is off"] = (
                        None
                    )
                elif found.fault:
                    where = f"with {span.past} earlier tokens and {span.new} new"
                    raise Mismatch(f"{where}, {found.fault}", found.error)
                evidence.add_error(found.error)
                for name in filter(lambda name: has_no_number(want[name]), want):
                    evidence.doubts[name] = f"output {name!r} has no finite value"
                logits = {name: want[name] for name in want.keys() & {LOGITS}}
                first = first or logits
                has_moved |= bool(compare(first, logits, tolerance).fault)
            shown = {name: x for name, x in case.samples[0].items() if name == LOGITS}
            evidence.add_run(None, shown, gear, self._options.tolerance)
        if not has_moved:
            evidence.doubts[LOGITS] = "the logits are the same at every step"
        return evidence

    def _sample(self, outputs: Outputs, sample: int, new: int) -> Outputs:
        caches, own = {cache.present: cache for cache in self._decoder.caches}, {}
        for name, output in outputs.items():
            cache = caches.get(name)
            output = output.take([sample], cache.batch_axis if cache else 0)
            own[name] = output.take(range(new), cache.axis) if cache else output
        return own

    def _texts(self, gear: Gear) -> list[Text]:
        values, seeds = self._options.values, range(_step(gear).batch)
        try:
            return [Text(self._decoder, self._session, gear, values, seed) for seed in seeds]
        except CannotRun as error:
            raise InvalidGear(f"the source fails on its first token: {error}") from None

    def _measured(self, gear: Gear, texts: Sequence[Text]) -> Iterator[_Case]:
        """Yield whole chunks, with stale rows and no noise in the empty slots."""
        return self._cases(gear, texts, _MEASURED_STEPS, is_hard=False)

    def _cases(
        self, gear: Gear, texts: Sequence[Text], most: int, *, is_hard: bool
    ) -> Iterator[_Case]:
        step, random = _step(gear), np.random.default_rng(0)
        spans = walk(step, most, random, is_partial=is_hard) if step.chunk else [Span(0, 1)]
        for each in staggered(spans, step.batch):
            yield self._case(texts, each, has_noise=is_hard)

    def _case(self, texts: Sequence[Text], spans: Sequence[Span], *, has_noise: bool) -> _Case:
        steps = []
        for text, span in zip(texts, spans, strict=True):
            try:
                steps.append(text.step(span, has_noise=has_noise))
            except CannotRun as error:
                mend = "use a smaller --context, or --chunk 1" if span.past else "export it again"
                raise InvalidGear(
                    f"the source fails with {span.past} earlier tokens and {span.new} new "
                    f"({error}): {mend}"
                ) from None
        feeds, samples = zip(*steps, strict=True)
        return _Case(spans, joined(feeds, self._decoder), samples, texts)


class _NoSource(Unsupported):
    pass


def _difference(want: Outputs, got: Outputs, tolerance: float | dict[str, float]) -> Difference:
    """A step has few rows, which say little of a channel's own scale."""
    return compare(want, got, tolerance, tolerances.NARROW_LEEWAY)


def _is_rounding(text: Text, want: Outputs, got: Outputs, gear: Gear, tolerance: float) -> bool:
    """Sharp attention magnifies the order in which sums are done."""
    if gear.narrowing or _difference(want, got, _MOST_MAGNIFIED * tolerance).fault:
        return False
    runs = [text.nudged() for _ in range(_NUDGES)]
    moves = {
        n: max(_difference({n: x}, run, tolerance).error for run in runs) for n, x in want.items()
    }
    allowed = {name: max(tolerance, _NUDGES * move) for name, move in moves.items()}
    return not _difference(want, got, allowed).fault


def _step(gear: Gear) -> Step:
    assert gear.step
    return gear.step
