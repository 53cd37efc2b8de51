"""Which models the page lists one by one, and the totals, which count every model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from gearsweep.changes.kinds import Change
from gearsweep.results.failures import FailureGroup
from gearsweep.results.tables import Sweep, model_names
from gearsweep_workers.contract.rows import Verdict

# A browser opens a page of this many in a few seconds.
_MOST_MODELS = 10_000
_MOST_GEARS = 100_000

_COUNTED_BY = {
    "models": ("status", "known_failure"),
    "gears": ("status", "verification"),
    "backends": ("backend", "error_kind", "verification"),
}


def listed_models(
    sweep: Sweep, failures: Sequence[FailureGroup], changes: Sequence[Change]
) -> set[str]:
    gears = Counter(sweep.stored["gears"].values("model"))
    listed: set[str] = set()
    room = _MOST_GEARS
    for name in _by_urgency(sweep, failures, changes):
        if name not in listed:
            if len(listed) == _MOST_MODELS or (room := room - gears[name]) < 0:
                break
            listed.add(name)
    return listed


def _by_urgency(
    sweep: Sweep, failures: Sequence[FailureGroup], changes: Sequence[Change]
) -> Iterator[str]:
    yield from (group.models[0] for group in failures)
    yield from (change.model for change in changes if change.regression)
    yield from (name for group in failures for name in group.models)
    yield from (change.model for change in changes)
    verdicts = sweep.stored["gears"].rows("model", "verification")
    yield from (name for name, verdict in verdicts if verdict != Verdict.PASSED)
    yield from model_names(sweep)


def totals(sweep: Sweep) -> dict[str, Any]:
    """Return each table's rows, counted by the columns that the page's filters test, and sums."""
    found: dict[str, Any] = {}
    for name, columns in _COUNTED_BY.items():
        counts = Counter(sweep.stored[name].rows(*columns)).items()
        found[name] = [dict(zip(columns, row, strict=True), count=n) for row, n in counts]
    models = sweep.stored["models"]
    for column in ("source_bytes", "output_bytes", "seconds"):
        found[column] = sum(filter(None, models.values(column)))
    stages = sweep.stored["stages"].rows("started", "seconds")
    ends = chain((start + seconds for start, seconds in stages if start), models.values("started"))
    return found | {"finished": max(filter(None, ends), default=None)}
