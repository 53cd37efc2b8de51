"""Whether a gear, given a smaller input with zeros added, gives that input's result."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from gearsweep_workers.contract.errors import ModelError, Unsupported
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.contract.rows import Crop, Padding
from gearsweep_workers.ir.dtypes import InputShapes, Type
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.request.varying import VaryingDim, varying_dims
from gearsweep_workers.runtimes import tolerances
from gearsweep_workers.runtimes.compare import Outputs, compare, difference, flattened
from gearsweep_workers.runtimes.isolation import Died, call_isolated
from gearsweep_workers.runtimes.loading import Loader
from gearsweep_workers.runtimes.ort import CannotRun
from gearsweep_workers.sources.source import GearFactory
from gearsweep_workers.verify.boundaries import within_and_up_to
from gearsweep_workers.verify.feeds import FeedMaker, Feeds
from gearsweep_workers.verify.hidden_leaks import Hidden, hidden_tensors, padding_may_win
from gearsweep_workers.verify.leaks import Side, cropped, first_leak, padded_feeds, real_difference
from gearsweep_workers.verify.reference import Expected, InputHints, Reference
from gearsweep_workers.verify.source_runs import SourceRunner
from gearsweep_workers.verify.stage import VerifyStage

_SHORT_SIZES = (2, 4, 8, 16, 32)
"""Not 1, at which axes broadcast that must otherwise be equal."""


class _Trial(NamedTuple):
    """Inputs that are smaller than a gear in one dim."""

    gear: Model
    small: Model
    """What a gear of their own size would be."""
    missing: int
    feeds: list[Feeds]
    """The last has real data right up to the padding."""
    case: Expected
    tolerance: float


class _Finding(NamedTuple):
    error: float
    leak: str | None = None
    doubt: str | None = None


class PaddingCheck:
    """Runs gears as they were first made, so that no later stage's rounding passes for a leak."""

    def __init__(
        self,
        factory: GearFactory,
        verify: VerifyStage,
        options: ModelOptions,
        scratch: Path,
        threads: int,
        memory: int | None = None,
    ) -> None:
        """The trials may take so much memory, or else half of what the machine has free."""
        self._factory, self._data, self._options = factory, verify.data, options
        self._memory = memory or psutil.virtual_memory().available // 2
        self._loader = Loader(scratch / "padding", threads)
        self._hints = InputHints(options.tolerance or tolerances.of_model(factory.model))

    def verdicts(self, gears: Sequence[Gear], seen: Sequence[InputShapes]) -> list[Padding]:
        """`seen` has shapes that will be padded, even along a dim in which all gears are alike."""
        shapes = [*(gear.shapes for gear in gears), *seen]
        inputs = {
            name: self._factory.model.type(name)
            for name in shapes[0]
            if all(name in each for each in shapes)
        }
        dims = _with_constant_sums(varying_dims(inputs, shapes), inputs, shapes)
        # Two sessions map the weights, which takes addresses and no memory.
        mapped = 2 * sum(tensor.type.nbytes for tensor in gears[0].standard.constants.values())
        try:  # In a process of their own, trials cost no gear whatever becomes of them.
            verdicts = call_isolated(
                lambda: [self._dim_verdict(dim, dims, gears, bool(seen)) for dim in dims],
                self._memory + mapped,
            )
        except Died as error:
            verdicts = [Padding(cause=f"the trials {error}")] * len(dims)
        return [
            _in_ports_of(gears[0], replace(verdict, input=name, axis=axis, dim=dim.name))
            for dim, verdict in zip(dims, verdicts, strict=True)
            for name, axis in dim.places
        ]

    def _dim_verdict(
        self, dim: VaryingDim, dims: Sequence[VaryingDim], gears: Sequence[Gear], has_traffic: bool
    ) -> Padding:
        # The model may need two dims to be equal, though their names differ.
        alike = [place for other in dims if other.sizes == dim.sizes for place in other.places]
        for moved in [dim] + [dim._replace(places=alike)] * (alike != dim.places):
            try:
                return self._verdict(list(self._trials(moved, gears, has_traffic)))
            except (ModelError, CannotRun) as error:
                cause = f"no smaller input could be tried: {error}"
            except MemoryError:
                return Padding(cause="a trial ran out of memory")
            except Exception as error:
                return Padding(cause=f"a trial failed: {error!r}")
        return Padding(cause=cause)

    def _trials(
        self, dim: VaryingDim, gears: Sequence[Gear], has_traffic: bool
    ) -> Iterator[_Trial]:
        """Try much padding in the cheapest gear that can take any, and little in the longest."""
        least = min(dim.sizes)
        able = [(size, gear) for size, gear in zip(dim.sizes, gears, strict=False) if size > least]
        if not able:
            raise Unsupported("the gears that are long enough have failed")
        able.sort(key=lambda pair: sum(map(_elements, pair[1].shapes.values())))
        (size, cheapest), (most, longest) = able[0], max(able, key=lambda pair: pair[0])
        failures = []
        # An odd size shows what strides hide, and a gear's own size is one that the model takes.
        asked = {(size, least): cheapest, (size, size // 2 | 1): cheapest}
        asked.setdefault((most, most - 1), longest)
        asked = {sizes: gear for sizes, gear in asked.items() if sizes[1] < sizes[0]}
        for (full, smaller), gear in asked.items():
            try:
                yield self._trial(gear, dim, full, smaller)
            except (ModelError, CannotRun) as error:
                failures.append(error)
        if len(failures) == len(asked):
            raise failures[0]
        # Against a few real steps, padding wins a maximum that it loses against many.
        for short in (each for each in _SHORT_SIZES if each < least and not has_traffic):
            with suppress(ModelError, CannotRun):
                yield self._trial(cheapest, dim, size, short)
                break

    def _trial(self, gear: Gear, dim: VaryingDim, full: int, size: int) -> _Trial:
        shapes, factory, options = dict(gear.shapes), self._factory, self._options
        for name, axis in set(dim.places):
            dims = Type(shape=shapes[name]).dims
            shapes[name] = (*dims[:axis], dims[axis] - (full - size), *dims[axis + 1 :])
        pinned = _with_pins_shortened(gear.pinned, factory.model, dim, full, size)
        made = factory.source.make(Gear(factory.model, shapes, pinned=pinned))
        small = Gear(made.standard, made.shapes, pinned=made.pinned)
        runner = SourceRunner(small.model, partial(self._loader.session, small.model))
        maker = FeedMaker(small, factory.model, options.values, factory.plan.ranges)
        case = next(Reference(runner, small, maker, options, self._data, self._hints).cases())
        inputs, run = small.model.graph.inputs, partial(runner.run, batching=None)
        feeds = within_and_up_to(size, case.feeds, inputs, dict(dim.places), options.values, run)
        tolerance = tolerances.of_padding(gear.standard, options.tolerance)
        return _Trial(gear.standard, small.model, full - size, feeds, case, tolerance)

    def _verdict(self, trials: Sequence[_Trial]) -> Padding:
        side: Side = "end"
        found, cause = self._worst(trials, side), None
        if found.leak:
            if (front := self._worst(trials, "front")).leak:
                return Padding(safe=False, max_error=_finite(found.error), cause=found.leak)
            cause = f"only padding at the front is safe: at the end, {found.leak}"
            found, side = front, "front"
        if found.doubt or all(trial.case.doubt for trial in trials):
            return Padding(cause=found.doubt or trials[0].case.doubt)
        crops = _crops(trials)
        return Padding(safe=True, max_error=found.error, cause=cause, side=side, crops=crops)

    def _worst(self, trials: Sequence[_Trial], side: Side) -> _Finding:
        """Return the first leak, or else the largest error and the first doubt."""
        largest, doubt = 0.0, None
        for trial in trials:
            for found in self._findings(trial, side):
                if found.leak:
                    return found
                largest, doubt = max(largest, found.error), doubt or found.doubt
        return _Finding(largest, doubt=doubt)

    def _findings(self, trial: _Trial, side: Side) -> Iterator[_Finding]:
        hidden = list(hidden_tensors(trial.small, trial.gear))
        small = self._loader.session(trial.small, [each.small_name for each in hidden])
        gear = self._loader.session(trial.gear, [each.name for each in hidden])
        for feeds in trial.feeds:
            want, padded = small.run(feeds), padded_feeds(feeds, trial.gear, side)
            try:
                got = gear.run(padded)
            except CannotRun as error:
                yield _Finding(math.inf, f"the gear fails on a padded input: {error}")
                return
            yield self._in_outputs(trial, feeds, want, got, side)
            for each in hidden:
                yield self._in_hidden(trial, feeds, each, feeds | want, padded | got, side)

    def _in_outputs(
        self, trial: _Trial, feeds: Feeds, want: Outputs, got: Outputs, side: Side
    ) -> _Finding:
        names = trial.gear.graph.outputs
        want, got = (flattened({name: each[name] for name in names}) for each in (want, got))
        for name, axis, surplus in _surpluses(trial):
            shape = list(got[name].shape)
            shape[axis] -= surplus
            got[name] = cropped(got[name], shape, side)
        steady = {name: output for name, output in want.items() if name not in trial.case.noisy}
        error, fault = compare(steady, got, trial.tolerance)
        return _Finding(error, fault and (self._cause(trial, feeds, names, side) or fault))

    def _in_hidden(
        self, trial: _Trial, feeds: Feeds, hidden: Hidden, want: Outputs, got: Outputs, side: Side
    ) -> _Finding:
        node, tolerance = hidden.node, trial.tolerance
        real, padded = want[hidden.small_name], got[hidden.name]
        error, fault = real_difference(real, padded, tolerance)
        if fault:
            cause = self._cause(trial, feeds, [hidden.name], side) or f"{hidden.name!r} {fault}"
            return _Finding(error, f"{cause}, though {node} hides that on some inputs")
        is_in_place = not difference(real, cropped(padded, real.shape, side), tolerance).fault
        is_judged = is_in_place and feeds is trial.feeds[-1]
        if is_judged and padding_may_win(node, trial.gear, real, padded, side, tolerance):
            return _Finding(0, doubt=f"the padding may win in {node} on other inputs")
        return _Finding(0)

    def _cause(self, trial: _Trial, feeds: Feeds, ends: Sequence[str], side: Side) -> str | None:
        """Only a leak at the end is reported, so only that is traced to its node."""
        if side == "end":
            with suppress(CannotRun, MemoryError):
                models = trial.small, trial.gear
                if node := first_leak(*models, feeds, ends, trial.tolerance, self._loader):
                    return f"{node} lets the padding in"
        return None


def _with_constant_sums(
    dims: Sequence[VaryingDim], inputs: Mapping[str, Type], shapes: Sequence[InputShapes]
) -> list[VaryingDim]:
    """A decoder's mask follows its cache and its new tokens, even if they always add up alike."""
    places = [list(dim.places) for dim in dims]
    for (one, a), (other, b) in itertools.combinations(enumerate(dims), 2):
        totals = set(map(sum, zip(a.sizes, b.sizes, strict=True)))
        of_a, of_b = ({name for name, _ in dim.places} for dim in (a, b))
        if len(totals) == 1 and of_a.isdisjoint(of_b):
            wholes = [
                (name, axis)
                for name, declared in inputs.items()
                if name not in of_a | of_b
                for axis, dim in enumerate(declared.shape or ())
                if not isinstance(dim, int) and {(s[name] or ())[axis] for s in shapes} == totals
            ]
            places[one] += wholes
            places[other] += wholes
    return [dim._replace(places=own) for dim, own in zip(dims, places, strict=True)]


def _with_pins_shortened(
    pinned: Mapping[str, Array], source: Model, dim: VaryingDim, full: int, size: int
) -> dict[str, Array]:
    """A pin along the same dim, such as BERT's token types, is as long as the inputs are."""
    names = {(source.type(name).shape or ())[axis] for name, axis in dim.places}

    def shortened(name: str, value: Array) -> Array:
        axes = zip(source.type(name).shape or (), value.shape, strict=False)
        is_moved = (not isinstance(own, int) and own in names and n == full for own, n in axes)
        return value[(*(slice(size if moves else None) for moves in is_moved), ...)]

    return {name: shortened(name, value) for name, value in pinned.items()}


def _in_ports_of(gear: Gear, found: Padding) -> Padding:
    """Count axes as the written gear does, whose ports may be transposed."""

    def moved(port: str, axis: int) -> int:
        return gear.port_perms[port].index(axis) if port in gear.port_perms else axis

    crops = [replace(crop, axis=moved(crop.output, crop.axis)) for crop in found.crops]
    return replace(found, axis=moved(found.input, found.axis), crops=crops)


def _surpluses(trial: _Trial) -> Iterator[tuple[str, int, int]]:
    """Yield how much longer an output's axis is in the gear. What the data decides is not cut."""
    for name in trial.gear.graph.outputs:
        full, small = (model.type(name).shape or () for model in (trial.gear, trial.small))
        for axis, (a, b) in enumerate(zip(full, small, strict=False)):
            if isinstance(a, int) and isinstance(b, int) and a > b:
                yield name, axis, a - b


def _crops(trials: Sequence[_Trial]) -> list[Crop]:
    found = [{(name, axis): n for name, axis, n in _surpluses(trial)} for trial in trials]
    pairs = list(zip(found, trials, strict=True))
    return [
        Crop(*place, same_amount=all(each.get(place) == trial.missing for each, trial in pairs))
        for place in dict.fromkeys(place for each in found for place in each)
    ]


def _elements(shape: tuple[object, ...] | None) -> int:
    return math.prod(dim for dim in shape or () if isinstance(dim, int))


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None
