"""The kinds of change, and how much growth is allowed before it counts as one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from gearsweep.common.errors import UsageError
from gearsweep_workers.contract.rows import Verdict

VERDICT_STRENGTH: dict[str, int] = {Verdict.SKIPPED: 0, Verdict.INCONCLUSIVE: 1, Verdict.PASSED: 2}


class ChangeKind(StrEnum):
    """In the order in which changes are shown."""

    NEWLY_FAILING = "newly_failing"
    NEWLY_WRONG = "newly_wrong"
    NEWLY_REFUSED = "newly_refused"
    NEWLY_ON_CPU = "newly_on_cpu"
    OUTPUTS_DRIFTED = "outputs_drifted"
    WEAKER_VERDICT = "weaker_verdict"
    PADDING_UNSAFE = "padding_unsafe"
    INPUTS_CHANGED = "inputs_changed"
    OUTPUTS_CHANGED = "outputs_changed"
    GROWTH = "growth"
    SLOWER = "slower"
    MISSING = "missing"
    GEARS_MISSING = "gears_missing"
    FIXED = "fixed"
    KNOWN_FAILURE_PASSES = "known_failure_passes"
    FAILURE_CHANGED = "failure_changed"
    STRONGER_VERDICT = "stronger_verdict"
    OPERATORS_CHANGED = "operators_changed"
    MODEL_CHANGED = "model_changed"
    ADDED = "added"
    GEARS_ADDED = "gears_added"


@dataclass(slots=True)
class Change:
    """One kind of change to one model, however many of its gears it touches."""

    model: str
    kind: ChangeKind
    regression: bool
    detail: str
    gears: list[str] = field(default_factory=list)
    """The input shapes of the gears that changed. `detail` speaks of the first."""
    causes: list[str] = field(default_factory=list)
    """Which of `model`, `settings` and `library` differ between the sweeps."""
    cause: str = ""
    """The same in words, with the names of the settings and the libraries."""
    reproduce: str | None = None

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}


Thresholds = Mapping[str, float | None]
"""The growth allowed, in percent, by measure. None allows any."""

DEFAULT_THRESHOLDS: Thresholds = {
    "nodes": 5,
    "conversions": 0,
    "dynamic": 0,
    "size": 5,
    "memory": 5,
    "time": None,
    "latency": None,
}


def with_defaults(thresholds: Thresholds) -> Thresholds:
    for name, percent in thresholds.items():
        if name not in DEFAULT_THRESHOLDS:
            known = ", ".join(DEFAULT_THRESHOLDS)
            raise UsageError(f"there is no threshold named {name!r}: use one of {known}")
        if percent is not None and not 0 <= percent < math.inf:
            raise UsageError(f"the threshold {name} is {percent}: give a percentage of 0 or more")
    return {**DEFAULT_THRESHOLDS, **thresholds}
