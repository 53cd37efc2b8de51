"""What an export leaves open: a 10 on an axis of 100 may be a tenth of it, or just 10."""

import math
from collections.abc import Callable, Hashable, Mapping
from fractions import Fraction
from functools import lru_cache
from itertools import product
from typing import NamedTuple, TypeVar

from gearsweep_workers.contract.errors import InvalidGear

STAYS = "stays as it is"
Picks = Mapping[str, str]
"""The reading to take for a finding, where that is not the likelier."""
_Value = TypeVar("_Value", bound=Hashable)
_USUAL_SHARES = sorted(
    {Fraction(part, whole) for whole in (3, 8, 20) for part in range(1, whole)}
    | {Fraction(1, whole) for whole in (*range(2, 17), 32, 50, 64, 100)}
)
_ROUNDINGS: Mapping[str, Callable[[Fraction], int]] = {
    "rounded down": math.floor,
    "rounded": round,
    "rounded up": math.ceil,
}


class Doubt(NamedTuple):
    values: Mapping[str, Hashable]
    """What each reading gives at the new sizes, the likelier first. A lone reading is doubted
    because there may be others that we cannot write down."""
    has_likelier: bool = True
    is_slight: bool = False
    """Set where the size changes so little that a share of it would stay as it is."""


class Readings:
    """Takes one reading of each finding, and notes where another would give another gear.

    A finding and a reading are sentences that speak only of the source. So they are the same at
    all new sizes, and what a trial picks at one size can be taken at another.
    """

    def __init__(self, picks: Picks) -> None:
        self._picks = picks
        self.taken: dict[str, Hashable] = {}
        self.doubts: dict[str, Doubt] = {}

    def take(self, finding: str, values: Mapping[str, _Value]) -> _Value:
        """Return a reading's value. One that follows a size that does not change is not listed."""
        reading = self._picks.get(finding, next(iter(values)))
        if reading not in values and STAYS not in values:
            raise InvalidGear(f"{finding}, and at these sizes it cannot be that it {reading}")
        self.taken[finding] = value = values[reading if reading in values else STAYS]
        return value

    def choose(
        self, finding: str, values: Mapping[str, _Value], *, has_likelier: bool = True
    ) -> _Value:
        """Take a reading, which is a doubt unless they all agree."""
        if len(set(values.values())) > 1:
            self.doubts[finding] = Doubt(values, has_likelier)
        return self.take(finding, values)

    def doubt(self, finding: str, *readings: str, is_slight: bool = False) -> None:
        self.doubts[finding] = Doubt(named(*readings or [STAYS]), is_slight=is_slight)


def named(*readings: str) -> dict[str, str]:
    """Return readings that have no number for a value, and always differ."""
    return {reading: reading for reading in readings}


@lru_cache(1024)
def counts(count: int, old: int, new: int, name: str = "the size") -> Mapping[str, int]:
    """Return what a count of positions may become when its axis goes from `old` to `new`."""
    values = {STAYS: count}
    if count <= 1 or old <= 0:
        return values
    usual = [
        (share, how)
        for share in sorted(_USUAL_SHARES, key=lambda share: abs(share * old - count))
        for how, rounded in _ROUNDINGS.items()
        if rounded(share * old) == count
    ]
    for share, how in usual or product([Fraction(count, old)], _ROUNDINGS):
        values[f"is {share} of {name}, {how}"] = _ROUNDINGS[how](share * new)
    if count == math.isqrt(old):
        values[f"is the root of {name}"] = math.isqrt(new)
    if old > 1 and new and count % (unit := math.ceil(math.log(old))) == 0:  # As in Informer.
        values[f"grows with the logarithm of {name}"] = count // unit * math.ceil(math.log(new))
    if count <= old:
        values[f"is {name} less {old - count}"] = max(new - old + count, 0)
    return values
