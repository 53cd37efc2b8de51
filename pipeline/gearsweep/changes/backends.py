"""What changed in how the back ends take one model's gears."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gearsweep.changes.growth import BACKEND_MEASURES, grown
from gearsweep.changes.kinds import VERDICT_STRENGTH, ChangeKind, Thresholds
from gearsweep.results.flat_rows import rows
from gearsweep.results.tables import Sweep
from gearsweep_workers.contract.rows import Verdict
from gearsweep_workers.contract.settings import Compiler

BACKEND_FAILURES = {ChangeKind.NEWLY_WRONG, ChangeKind.NEWLY_REFUSED}
_MOST_NAMED = 3


class SweptBackend(NamedTuple):
    model: str
    gear: int
    backend: str
    version: str | None
    error_kind: str | None
    error: str | None
    error_stage: str | None
    verification: str
    latency_seconds: float | None
    cpu_nodes: list[dict[str, str]] | None


ByName = Mapping[str, SweptBackend]
ByGear = Mapping[int, ByName]


def backend_records(sweep: Sweep) -> Mapping[str, ByGear]:
    found: dict[str, dict[int, dict[str, SweptBackend]]] = defaultdict(dict)
    for row in map(SweptBackend._make, rows(sweep.backends, SweptBackend._fields)):
        found[row.model].setdefault(row.gear, {})[row.backend] = row
    return found


def changed_versions(old: ByGear, new: ByGear) -> list[str]:
    before, after = (
        {name: row.version for gear in side.values() for name, row in gear.items() if row.version}
        for side in (old, new)
    )
    changed = (name for name, version in after.items() if before.get(name, version) != version)
    return [f"{name} {before[name]} -> {after[name]}" for name in changed]


def built_in(backends: ByGear) -> set[str]:
    return {name for gear in backends.values() for name in gear} - {Compiler.name}


def has_own_kind(row: SweptBackend) -> bool:
    """Say whether a row's outcome is told here. A `command` that fails is its gear's failure."""
    return row.error_stage != "compile"


def backend_changes(
    old: ByName, new: ByName, thresholds: Thresholds, *, same_request: bool
) -> Iterator[tuple[ChangeKind, bool, str]]:
    """Yield each change to one gear: its kind, whether it is for the worse, and its detail."""
    for name, after in new.items():
        before = old.get(name)
        if before and (fallen := _newly_on_cpu(before, after)):
            rest = f" and {len(fallen) - _MOST_NAMED} more" if fallen[_MOST_NAMED:] else ""
            yield ChangeKind.NEWLY_ON_CPU, True, f"{name}: {', '.join(fallen[:_MOST_NAMED])}{rest}"
        if not has_own_kind(after):
            continue
        if after.error_kind:
            failure = f"{after.error_kind}: {after.error}"
            is_wrong = after.verification == Verdict.MISMATCH
            if not (before and before.error_kind) or (
                is_wrong and before.verification != Verdict.MISMATCH
            ):
                yield (
                    ChangeKind.NEWLY_WRONG if is_wrong else ChangeKind.NEWLY_REFUSED,
                    True,
                    failure,
                )
            elif before.error_kind != after.error_kind:
                yield ChangeKind.FAILURE_CHANGED, False, f"was {before.error_kind}, now {failure}"
        elif before and before.error_kind:
            yield ChangeKind.FIXED, False, f"was {before.error_kind}: {before.error}"
        elif before:
            yield from _verdict_change(name, before.verification, after.verification)
            for text in grown(before, after, BACKEND_MEASURES, thresholds).values():
                yield ChangeKind.SLOWER, True, f"{name}: {text}"
    for name, before in old.items():
        if not (name in new or same_request or before.error_kind):
            yield from _verdict_change(name, before.verification, Verdict.SKIPPED)


def _newly_on_cpu(old: SweptBackend, new: SweptBackend) -> list[str]:
    """Exporters and compilers rename nodes, so only a type of which there are more counts."""
    if old.cpu_nodes is None or new.cpu_nodes is None:
        return []
    before, after = (Counter(node["type"] for node in each.cpu_nodes or ()) for each in (old, new))
    known = {(node["type"], node["name"]) for node in old.cpu_nodes}
    more = [(n["type"], n["name"]) for n in new.cpu_nodes if after[n["type"]] > before[n["type"]]]
    return [f"{op} {name!r}" for op, name in [each for each in more if each not in known] or more]


def _verdict_change(name: str, old: str, new: str) -> Iterator[tuple[ChangeKind, bool, str]]:
    if old != new:
        weaker = VERDICT_STRENGTH[new] < VERDICT_STRENGTH[old]
        kind = ChangeKind.WEAKER_VERDICT if weaker else ChangeKind.STRONGER_VERDICT
        yield kind, weaker, f"{name}: {old} -> {new}"
