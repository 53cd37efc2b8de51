"""What the source gives at a gear's shapes, on inputs that its outputs are sensitive to."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.ir.tensors import is_float
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.runtimes.compare import Outputs, compare, difference
from gearsweep_workers.runtimes.ort import CannotRun
from gearsweep_workers.verify.branches import branch_variants
from gearsweep_workers.verify.data import Batch, Data, Sample
from gearsweep_workers.verify.feeds import STYLES, FeedMaker, Feeds, Style
from gearsweep_workers.verify.signs import (
    has_moved,
    has_no_number,
    is_flat,
    is_mostly_still,
    moved,
    varying,
)
from gearsweep_workers.verify.source_runs import SourceRunner

_REPEATS_TO_FIND_NOISE = 3


@dataclass(frozen=True)
class Expected:
    feeds: Feeds
    outputs: Outputs
    noisy: set[str]
    """The outputs that differ from run to run."""
    doubt: str | None = None
    """Why agreeing with the outputs would not prove a gear right."""
    batch: Batch | None = None
    """The user's data, if the inputs are not seeded."""
    style: Style = STYLES[0]
    other: Outputs | None = field(default=None, repr=False)
    """The outputs on other inputs, if those have been run."""
    is_gears_own: bool = False
    """The outputs are the gear's, which was shown to compute just what the source does."""

    @property
    def steady(self) -> Outputs:
        return {name: output for name, output in self.outputs.items() if name not in self.noisy}


@dataclass
class InputHints:
    """What one gear's runs show of the source, and spare the next gear."""

    least_move: float
    """How far an output must move, as a share of its scale, to have said anything."""
    sensitive_style: Style | None = None
    is_input_sensitive: bool = False


@dataclass
class Reference:
    """The source, at the shapes of one gear."""

    source: SourceRunner
    gear: Gear
    maker: FeedMaker
    options: ModelOptions
    data: Data
    hints: InputHints
    shortcut: Callable[[Feeds], Outputs | None] = lambda feeds: None
    """Returns the source's outputs, if they can be had without running it."""

    def cases(self) -> Iterator[Expected]:
        """Yield what a gear is checked on. Raise CannotRun if the source fails on all inputs."""
        first, has_distinct_rows = None, False
        for batch in self.data.batches(self.gear, self.maker):
            try:
                case = replace(self._run(batch.feeds), batch=batch)
            except CannotRun as error:
                self.data.record(batch, f"the source fails on it: {error}")
                continue
            self.data.record(batch)
            has_distinct_rows |= not batch.has_repeats
            first = first or case
            yield case
        if first is None:
            yield (first := self.seeded())
        elif not has_distinct_rows:  # Equal rows would hide a mixing of samples.
            with suppress(CannotRun):
                yield self.seeded()
        for feeds in self._branch_variants(first.feeds):
            with suppress(CannotRun):  # The source may not take a branch at these shapes either.
                yield self._run(feeds)

    def seeded(self) -> Expected:
        doubtful: Expected | None = None
        failures = []
        for style, feeds in self._candidates():
            try:
                found = replace(self._run(feeds), style=style)
            except CannotRun as error:
                failures.append(error)
                continue
            if found.noisy or not (found := self._with_doubt(found)).doubt:
                return found
            doubtful = doubtful or found
        if doubtful is None:
            raise failures[0]
        return doubtful

    def insensitive_outputs(
        self, case: Expected, tolerances: Mapping[str, float]
    ) -> tuple[set[str], set[str]]:
        """Return the outputs that could hide a fault, and those that show nothing at all."""
        outputs = case.steady
        blind = {name for name, x in outputs.items() if not x.size or has_no_number(x)}
        insensitive = blind | {name for name, x in outputs.items() if not is_float(x)}
        # One more run for a model, not for each gear, and none where nothing can hide.
        if outputs and (insensitive or not self.hints.is_input_sensitive) and not case.is_gears_own:
            other = case.other or self._on_other_inputs(case)
            for name, output in outputs.items():
                movement = moved(output, other.get(name), tolerances[name])
                insensitive |= {name} if is_mostly_still(movement) else set()
                is_still = is_flat(output) if other is case.outputs else not movement.any()
                blind |= {name} if is_still else set()
        if insensitive:
            fixed = set(self.gear.standard.graph.outputs) - varying(self.gear.standard)
            insensitive, blind = insensitive - fixed, blind - fixed
        self.hints.is_input_sensitive = not (insensitive or case.is_gears_own)
        return insensitive, blind

    def misses(
        self, sample: Sample, noisy: set[str], tolerances: Mapping[str, float]
    ) -> str | None:
        """Say how the source, run on one sample alone, differs from its golden results."""
        try:
            outputs = self.source.run(sample.feeds, None)
        except CannotRun as error:
            return f"it cannot be run alone: {error}"
        golden = {n: x for n, x in sample.golden_like(outputs).items() if n not in noisy}
        return compare(golden, outputs, tolerances).fault

    def _outputs(self, feeds: Feeds) -> Outputs:
        return self.shortcut(feeds) or self.source.run(feeds, self.gear.batching)

    def _run(self, feeds: Feeds) -> Expected:
        own = self.shortcut(feeds)
        outputs = own or self.source.run(feeds, self.gear.batching)
        noisy: set[str] = set()
        for _ in range(_REPEATS_TO_FIND_NOISE if self.source.is_random else 0):
            if not noisy.issuperset(outputs):
                again = self._outputs(feeds)
                noisy |= {n for n, x in outputs.items() if difference(x, again.get(n), 0).fault}
        doubt = f"output {min(noisy)!r} is random" if noisy else None
        return Expected(feeds, outputs, noisy, doubt, is_gears_own=bool(own))

    def _candidates(self) -> Iterator[tuple[Style, Feeds]]:
        for style in sorted(STYLES, key=lambda style: style != self.hints.sensitive_style):
            yield style, self.maker.draw(style, seed=0)
        # The source may run at these shapes on one side of an If only.
        for feeds in self._branch_variants(self.maker.draw(STYLES[0], seed=0)):
            yield STYLES[0], feeds

    def _branch_variants(self, feeds: Feeds) -> Iterator[Feeds]:
        return branch_variants(self.gear.standard, feeds, self.options.values)

    def _with_doubt(self, case: Expected) -> Expected:
        """This chooses the inputs, and so must stay as it is for `diff` to read older sweeps."""
        for name, output in case.outputs.items():
            if has_no_number(output):
                doubt = f"output {name!r} has no finite value on any inputs tried: set `values`"
                return replace(case, doubt=doubt)
        if case.style != self.hints.sensitive_style:
            other, least = self._on_other_inputs(case), self.hints.least_move
            case = replace(case, other=other)
            if not any(has_moved(x, other.get(n), least) for n, x in case.outputs.items()):
                return replace(case, doubt="the outputs did not depend on the inputs: set `values`")
        self.hints.sensitive_style = case.style
        return case

    def _on_other_inputs(self, case: Expected) -> Outputs:
        try:
            return self._outputs(self.maker.draw(case.style, seed=1))
        except CannotRun:
            return case.outputs
