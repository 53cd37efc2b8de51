"""Which units to keep, to be rid of the most error at the least cost."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gearsweep_workers.ops.flops import known_flops
from gearsweep_workers.passes.precision.blame import Rounding
from gearsweep_workers.passes.precision.network import Kept, Network, Unit

_WEIGHTS_COUNT = 3
"""How many times as much as arithmetic or nodes, since size is what narrowing surely saves."""


class WideCandidate(NamedTuple):
    unit: Unit
    power: float
    """The squared error that comes back if it is narrow, once those before it are."""
    reason: str


def wide_candidates(
    network: Network, kept: Kept, blamed: Mapping[Rounding, float], power: float
) -> Iterator[WideCandidate]:
    """Yield the units that share the blame for a squared error, the least worth keeping first.

    A rounding is undone only while all on its path are float32. So begin with every unit kept, and
    let go of the one that saves least for its cost. Its neighbours then save less in turn.
    """
    paths = {each: [u for u in network.path(*each) if u not in kept] for each in blamed}
    saved = defaultdict[Unit, dict[Rounding, float]](dict)
    for rounding, path in paths.items():
        for unit in path:
            saved[unit][rounding] = blamed[rounding]
    costs, places = _costs(network), {unit: at for at, unit in enumerate(network.units)}
    reasons = {unit: _reason(parts) for unit, parts in saved.items()}

    def worth(unit: Unit) -> tuple[float, int]:
        return sum(saved[unit].values()) / costs[unit], places[unit]

    queue = sorted(map(worth, saved))
    while queue:
        unit = network.units[heapq.heappop(queue)[1]]
        if (parts := saved.pop(unit, None)) is None:
            continue
        for rounding in parts:
            for other in filter(saved.__contains__, paths[rounding]):
                del saved[other][rounding]
                heapq.heappush(queue, worth(other))
        yield WideCandidate(unit, power * sum(parts.values()), reasons[unit])


def _reason(parts: Mapping[Rounding, float]) -> str:
    worst = max(parts, key=parts.__getitem__)
    return f"rounding {worst.value!r} made {100 * parts[worst]:.2g}% of the error"


def _costs(network: Network) -> dict[Unit, float]:
    """Return each unit's share of the weights, the arithmetic and the nodes, summed."""
    units, constants = network.units, network.model.constants
    weights = [sum(constants[n].size for n in unit.reads if n in constants) for unit in units]
    work = [known_flops(network.model, [unit.node]) for unit in units]
    all_weights, all_work = sum(weights) or 1, sum(work) or 1
    return {
        unit: _WEIGHTS_COUNT * size / all_weights + flops / all_work + 1 / len(units)
        for unit, size, flops in zip(units, weights, work, strict=True)
    }
