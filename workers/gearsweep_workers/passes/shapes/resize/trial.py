"""Deciding a gear's doubts: by the user's golden results, by the user's word, or not at all."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gearsweep_workers.contract.errors import InvalidGear, ModelError, Unsupported
from gearsweep_workers.ir.dtypes import InputShapes
from gearsweep_workers.passes.shapes.goldens import Goldens
from gearsweep_workers.passes.shapes.resize.readings import STAYS, Doubt, Picks, Readings, named
from gearsweep_workers.passes.shapes.resize.tracer import MEND
from gearsweep_workers.passes.shapes.resize.transform import Resized, resize
from gearsweep_workers.specialise.specialiser import Specialiser

MOST_TRIALS = 256
MOST_SECONDS = 120
_MOST_SIZES = 4
_MOST_LISTED = 12
_BY_DATA = "give --data a golden result for each output at"


class _Attempt(NamedTuple):
    readings: Readings
    result: Resized | ModelError

    @property
    def doubts(self) -> Mapping[str, Doubt]:
        return self.readings.doubts


def _attempt(old: Specialiser, shapes: InputShapes, picks: Picks) -> _Attempt:
    readings = Readings(picks)
    try:
        return _Attempt(readings, resize(old, shapes, readings))
    except (InvalidGear, Unsupported) as error:
        return _Attempt(readings, error)


class Resizer:
    """Resizes the sources of one model's gears."""

    def __init__(self, goldens: Goldens | None, *, takes_likelier: bool) -> None:
        self._goldens, self._takes_likelier = goldens, takes_likelier
        self._misses: dict[Hashable, str | None] = {}

    def resized(self, old: Specialiser, own: InputShapes, shapes: InputShapes) -> Resized:
        """Rewrite the source of a specialiser that has run at the source's `own` sizes."""
        picks: Picks = {}
        attempt = _attempt(old, shapes, picks)
        undecided = dict(attempt.doubts)
        if sizes := self._telling_sizes(old, own, shapes, attempt):
            trial = _ReadingSearch(old, sizes, self._miss)
            picks = trial.fitting()
            attempt = _attempt(old, shapes, picks) if picks else attempt
            undecided = trial.undecided(picks, shapes, attempt)
        if isinstance(attempt.result, ModelError):
            raise _with_hint(attempt.result, undecided)
        has_likelier = all(doubt.has_likelier for doubt in undecided.values())
        if undecided and not (self._takes_likelier and has_likelier):
            raise _refusal(undecided, was_tried=bool(sizes), has_likelier=has_likelier)
        decided = [
            f"{finding}: it {picks.get(finding, next(iter(doubt.values)))}, "
            + ("on your word" if finding in undecided else "as the golden results show")
            for finding, doubt in attempt.doubts.items()
        ]
        return replace(attempt.result, decided=decided)

    def _telling_sizes(
        self, old: Specialiser, own: InputShapes, shapes: InputShapes, attempt: _Attempt
    ) -> list[InputShapes]:
        """A gear with no doubts is tried too, for what left no trace, unless it will be verified
        against golden results of its own size."""
        if not self._goldens or (isinstance(attempt.result, ModelError) and not attempt.doubts):
            return []
        sizes = [size for size in self._goldens.sizes(old.source, shapes) if size != own]
        if shapes in sizes:
            return [shapes] if attempt.doubts else []
        telling = []
        for size in sizes[:_MOST_SIZES]:
            other = _attempt(old, size, {})
            if attempt.doubts if other.doubts else isinstance(other.result, Resized):
                telling.append(size)
        return telling

    def _miss(self, old: Specialiser, shapes: InputShapes, attempt: _Attempt) -> str | None:
        """Gears share their runs, where they have taken the same values."""
        assert self._goldens
        if isinstance(attempt.result, ModelError):
            return str(attempt.result)
        key = tuple(shapes.items()), frozenset(attempt.readings.taken.items())
        if key not in self._misses:
            try:
                model = Specialiser(attempt.result.model, old.memo).specialise(shapes)
            except (InvalidGear, Unsupported) as error:
                return str(error)
            self._misses[key] = self._goldens.miss(model)
        return self._misses[key]


class _ReadingSearch:
    """Tries readings at the sizes of some golden results, for a bounded time."""

    def __init__(
        self,
        old: Specialiser,
        sizes: Sequence[InputShapes],
        miss: Callable[[Specialiser, InputShapes, _Attempt], str | None],
    ) -> None:
        self._old, self._sizes, self._miss = old, sizes, miss
        self._left, self._end = MOST_TRIALS, time.monotonic() + MOST_SECONDS

    def fitting(self) -> Picks:
        """Return readings that give the golden results, with the fewest steps from the likelier."""
        waiting: deque[Picks] = deque([{}])
        seen: set[Hashable] = set()
        misses: list[str] = []
        while waiting and not (misses and self._is_over):
            picks = waiting.popleft()
            attempts, miss = self._tried(picks)
            if miss is None:
                return picks
            misses.append(miss)
            others = [other for other in _others(attempts) if other[0] not in picks]
            alike: dict[str, dict[str, str]] = defaultdict(dict)  # Layers repeat their doubts.
            for finding, reading in others:
                alike[reading][finding] = reading
            for step in (*alike.values(), *(dict([other]) for other in others)):
                if (key := frozenset((more := {**picks, **step}).items())) not in seen:
                    seen.add(key)
                    waiting.append(more)
        tried = f" of the {len(misses)} that there was time for" if waiting else ""
        raise Unsupported(
            f"no reading of the model's sizes{tried} gives the golden results (with the likelier, "
            f"{misses[0]}): check the data, or {MEND}"
        )

    def undecided(self, picks: Picks, shapes: InputShapes, gear: _Attempt) -> dict[str, Doubt]:
        """Return the gear's doubts that the golden results do not meet, or fit in two ways."""
        attempts = [_attempt(self._old, size, picks) for size in self._sizes]
        undecided = {}
        for finding, each in gear.doubts.items() if self._sizes != [shapes] else ():
            met = [other.doubts[finding] for other in attempts if finding in other.doubts]
            if all(other.is_slight for other in met) and (met or len(each.values) == 1):
                undecided[finding] = each
        for finding, reading in _others([gear, *attempts]):
            doubt = gear.doubts.get(finding)
            if doubt and finding not in undecided:
                taken = gear.readings.taken[finding]
                differs = doubt.values.get(reading, doubt.values.get(STAYS)) != taken
                if differs and (self._is_over or not self._tried({**picks, finding: reading})[1]):
                    fitting = picks.get(finding, next(iter(doubt.values)))
                    undecided[finding] = doubt._replace(values=named(fitting, reading))
        return undecided

    @property
    def _is_over(self) -> bool:
        return self._left <= 0 or time.monotonic() > self._end

    def _tried(self, picks: Picks) -> tuple[list[_Attempt], str | None]:
        self._left -= 1
        attempts = [_attempt(self._old, size, picks) for size in self._sizes]
        misses = (self._miss(self._old, *pair) for pair in zip(self._sizes, attempts, strict=True))
        return attempts, next(filter(None, misses), None)


def _others(attempts: Sequence[_Attempt]) -> Iterator[tuple[str, str]]:
    """Yield findings with readings that were not taken, one for each different set of values."""
    for finding in dict.fromkeys(finding for each in attempts for finding in each.doubts):
        met = [each for each in attempts if finding in each.doubts]
        tables = [each.doubts[finding].values for each in met]
        seen = {tuple(each.readings.taken.get(finding, STAYS) for each in met)}
        for reading in dict.fromkeys(reading for table in tables for reading in table):
            values = tuple(table.get(reading, table.get(STAYS)) for table in tables)
            if values not in seen:
                seen.add(values)
                yield finding, reading


def _listed(doubts: Mapping[str, Doubt]) -> str:
    lines = []
    for finding, (values, has_likelier, _) in list(doubts.items())[:_MOST_LISTED]:
        first, *rest = values
        other = next((each for each in rest if values[each] != values[first]), None)
        likelier = f"{'likelier' if has_likelier else 'maybe'} it {first}"
        lines.append(f"{finding} ({likelier}{f', or it {other}' if other else ''})")
    more = len(doubts) - len(lines)
    return "; ".join(lines) + (f"; and {more} more" if more else "")


def _refusal(doubts: Mapping[str, Doubt], *, was_tried: bool, has_likelier: bool) -> Unsupported:
    if was_tried:
        cause, size = "the golden results do not tell the readings apart", "the gear's own size"
    else:
        cause, size = "the export does not say what holds at another size", "any other size"
    word = "pass --change-fixed-dims to take the likelier readings; or " * has_likelier
    return Unsupported(f"{cause}: {_listed(doubts)}. Either {word}{_BY_DATA} {size}; or {MEND}")


def _with_hint(error: ModelError, doubts: Mapping[str, Doubt]) -> ModelError:
    if open_ := {finding: doubt for finding, doubt in doubts.items() if len(doubt.values) > 1}:
        error.args = (
            f"{error}. It may come of a doubt, which --data can settle: {_listed(open_)}",
        )
    return error
