"""The inputs on which a gear is measured."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

import numpy as np

from gearsweep_workers.contract.rows import TriedRange
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.ir.tensors import Array, is_float
from gearsweep_workers.ops.flops import flops, known_flops
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.passes.precision.practice import POSITIONS, practical_ranges
from gearsweep_workers.passes.stage import StageContext
from gearsweep_workers.runtimes.compare import Outputs

Feeds = dict[str, Array]
Run = Callable[[Feeds], Outputs | None]
"""Returns a gear's outputs before it is narrowed, or None if it fails."""

_MOST_DATA_SETS = 16
_MOST_SEEDED_SETS, _MOST_FRESH_SETS, _SEEDED_FLOPS = 4, 64, 10**9
"""A small gear has few output elements, so one set of inputs says little, and more cost little."""
_FLOPS_OF_A_CALL, _FLOPS_OF_A_BYTE = 50_000, 25
"""Guesses at what is not counted: a node's call, and a port or the result of an unknown node."""
_SETS_FOR_BRANCHES, _MOST_STEERED_SETS = 8, 17
_FIRST_SPARE_SEED = 100
_FEWEST_POSITIONS = 8
_SMALLEST_VOCABULARY = 256
_SPECIAL_TOKENS = (1, 0, 2, -1, 3)
"""Vocabularies start or end with them, and they make a language model's largest values."""


@dataclass(eq=False)
class Case:
    feeds: Feeds
    expected: Outputs
    error: float = math.inf
    """That of the last form that was tried on it."""
    samples: Outputs | None = None
    is_stretched: bool = False


class GearInputs:
    """The user's data; or else seeded inputs, and those stretched to their ranges in practice."""

    def __init__(
        self,
        gear: Gear,
        context: StageContext,
        borrowed: Sequence[Feeds] = (),
        *,
        stretches: bool = True,
    ) -> None:
        """What is `borrowed` is data that was given for other gears. The cause of a mismatch is
        sought on verification's inputs, which are not stretched."""
        self._model, self._values, self._borrowed = gear.standard, context.options.values, borrowed
        self._affordable = _affordable_runs(self._model)
        has_branches = any(node.op == "If" for node in self._model.graph.walk())
        least = _SETS_FOR_BRANCHES if has_branches else 1
        self._count = max(min(self._affordable, _MOST_SEEDED_SETS), least)
        most = _MOST_DATA_SETS if context.options.data else self._count
        given = context.inputs(gear, _MOST_STEERED_SETS if has_branches else most)
        self.given = given._replace(sets=given.sets[: max(given.verified, self._count)])
        self._is_guessed = not (context.options.data and self.given.is_data)
        self._is_step = bool(gear.step)
        self._may_stretch = stretches
        self._seeds = count(_FIRST_SPARE_SEED)
        self._stretches: list[list[TriedRange]] = []
        """The ranges of each set. Each is tried alone, as a large input hides others' errors."""
        self.tried: list[TriedRange] = []

    @property
    def is_cheap(self) -> bool:
        return self._affordable > _MOST_SEEDED_SETS

    def first(self, run: Run) -> list[Case]:
        sets = self.given.sets
        if not (cases := _cases(run, sets)):
            return []
        usual = cases[0]
        shaped = (_shaped_like(usual.feeds, each) for each in self._borrowed)
        new = [each for each in shaped if not any(_are_equal(each, own) for own in sets)]
        cases += (real := [case for case in _cases(run, new) if _is_as_finite(case, usual)])
        if self._is_guessed:
            cases += _cases(run, self._with_special_tokens(usual.feeds))
        if self._is_guessed and self._may_stretch and not real:
            cases += self._stretched(run, usual)
        return cases

    def fresh(self, run: Run) -> list[Case]:
        """Return cases of the same kinds, on which no choice has been made."""
        if not self._is_guessed:
            return []
        size = max(min(self._affordable, _MOST_FRESH_SETS), self._count)
        sets = list(map(self.given.draw, islice(self._seeds, size)))
        return _cases(run, sets + [self._within(each, sets[0]) for each in self._stretches])

    def _free(self) -> list[str]:
        """A step gear's caches and lengths are the model's own doing."""
        names = () if self._is_step else self._model.graph.inputs
        return [name for name in names if name not in self._values]

    def _with_special_tokens(self, feeds: Feeds) -> list[Feeds]:
        special = {}
        for name in self._free():
            if (ids := feeds[name]).dtype.kind == "i" and ids.max(
                initial=0
            ) >= _SMALLEST_VOCABULARY:
                special[name] = ids.copy()
                special[name].flat[::2] = np.resize(_SPECIAL_TOKENS, (ids.size + 1) // 2)
        return [feeds | special] if special else []

    def _stretched(self, run: Run, usual: Case) -> Iterator[Case]:
        """Leave out a range that the model does not take, and halve positions until it does."""
        groups = defaultdict[object, list[TriedRange]](list)
        for name in self._free():
            for each in practical_ranges(self._model, name, usual.feeds[name].shape):
                groups[each if each.kind == POSITIONS else (each.kind, each.high)].append(each)
        for ranges in groups.values():
            while True:
                found = _cases(run, [self._within(ranges, usual.feeds)])
                if found and _is_as_finite(found[0], usual):
                    self._stretches.append(ranges)
                    self.tried += ranges
                    yield replace(found[0], is_stretched=True)
                    break
                if ranges[0].kind != POSITIONS or ranges[0].high < 2 * _FEWEST_POSITIONS:
                    break
                ranges = [replace(ranges[0], high=ranges[0].high // 2)]

    def _within(self, ranges: Sequence[TriedRange], feeds: Feeds) -> Feeds:
        random = np.random.default_rng(next(self._seeds))
        return feeds | {each.input: _drawn(each, feeds[each.input], random) for each in ranges}


def loudness(feeds: Feeds) -> float:
    numbers = (x.astype(float) for x in feeds.values() if is_float(x) or x.dtype.kind in "iu")
    return sum(math.log1p(np.abs(x).max(initial=0, where=np.isfinite(x))) for x in numbers)


def _affordable_runs(model: Model) -> int:
    """Nothing bounds the cost of a gear whose shapes or trips are only known at run time."""
    nodes = list(model.graph.walk())
    results = (name for node in nodes for name in node.outputs if name)
    types = list(map(model.type, (*model.graph.inputs, *results)))
    if not all(each.is_static for each in types) or any(node.op == "Loop" for node in nodes):
        return 1
    ports = sum(model.type(name).nbytes for name in (*model.graph.inputs, *model.graph.outputs))
    work = flops(model) or known_flops(model) + _FLOPS_OF_A_BYTE * sum(t.nbytes for t in types)
    return _SEEDED_FLOPS // (work + _FLOPS_OF_A_BYTE * ports + _FLOPS_OF_A_CALL * (len(nodes) + 1))


def _drawn(bounds: TriedRange, like: Array, random: np.random.Generator) -> Array:
    """Return noise, half of it sorted into a ramp: real signals are smooth, and so add up."""
    numbers = random.uniform(bounds.low, bounds.high, like.shape or 1)
    ramp = np.array_split(numbers, 2, axis := int(np.argmax(numbers.shape)))[0]
    ramp.sort(axis)
    if bounds.kind == POSITIONS:
        numbers.flat[-1] = bounds.high - 1
    return numbers.reshape(like.shape).astype(like.dtype)


def _cases(run: Run, sets: Sequence[Feeds]) -> list[Case]:
    return [Case(feeds, outputs) for feeds in sets if (outputs := run(feeds))]


def _is_as_finite(case: Case, usual: Case) -> bool:
    """Inputs that break the model in float32 are none that it takes."""
    broken = (n for n, x in case.expected.items() if is_float(x) and not np.isfinite(x).all())
    return not any(np.isfinite(usual.expected.get(name, np.inf)).all() for name in broken)


def _shaped_like(own: Feeds, other: Feeds) -> Feeds:
    """Cut or repeat another gear's inputs, along each axis, to the shapes of one's own."""
    shaped = dict(own)
    for name in own.keys() & other.keys():
        if (value := other[name]).size and value.ndim == own[name].ndim:
            for axis, size in enumerate(own[name].shape):
                value = value.take(range(size), axis, mode="wrap")
            shaped[name] = value
    return shaped


def _are_equal(first: Feeds, second: Feeds) -> bool:
    return all(np.array_equal(x, second[name]) for name, x in first.items())
