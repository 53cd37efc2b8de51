"""The operators that keep the most models from running wholly on an NPU."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from gearsweep.results.tables import Sweep

_FATES = {"refused": "refused", "cpu": "on the CPU", "wrong": "wrong"}


@dataclass
class Blocker:
    op: str
    fates: list[str] = field(default_factory=list)
    """What becomes of it, by the target's description or by a compiler's own word."""
    models: list[str] = field(default_factory=list)


def blockers(sweep: Sweep) -> list[Blocker]:
    """Return them by the number of their models, the most first."""
    fates: dict[str, dict[str, None]] = {}
    models: dict[str, dict[str, None]] = {}
    for model, op, fate in _blocked(sweep):
        fates.setdefault(op, {})[fate] = None
        models.setdefault(op, {})[model] = None
    found = [Blocker(op, list(fates[op]), list(models[op])) for op in sorted(models)]
    return sorted(found, key=lambda each: -len(each.models))


def _blocked(sweep: Sweep) -> Iterator[tuple[str, str, str]]:
    for model, nodes in sweep.stored["gears"].rows("model", "blocked_nodes"):
        yield from ((model, node["op"], _FATES[node["fate"]]) for node in nodes or ())
    for model, backend, nodes in sweep.stored["backends"].rows("model", "backend", "cpu_nodes"):
        yield from ((model, node["type"], f"on the CPU in {backend}") for node in nodes or ())
