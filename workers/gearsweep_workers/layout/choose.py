"""Chooses each operator's plan, to convert the fewest bytes.

A value costs its size once for each layout beyond the first that its ports have. From each
conversion, each of its layouts is offered to every operator that it can reach, and a minimum cut
says which of them should switch. With two formats, one such move finds the optimum.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from gearsweep_workers.dtypes import byte_count
from gearsweep_workers.layout.cut import KEEP, SWITCH, minimum_cut
from gearsweep_workers.layout.network import Network, Operator, Port
from gearsweep_workers.layout.offers import Offers
from gearsweep_workers.layout.recipes import Layout, memory_order
from gearsweep_workers.layout.rules import Plan

_ASSUMED_OPEN_DIM = 256
_MOST_VISITS = 32  # Of one value. Real models need a few; the limit keeps any model's time linear.
_BLAME_DISTANCE = 64
# A cost is one integer: bytes count first, then conversions, then the Reshapes that stand for some.
_CONVERSION = 1 << 24
_BYTE = 1 << 48


class _Change(NamedTuple):
    """What one port would do if its operator, a vertex of the cut, switched."""

    vertex: int
    old: Layout
    new: Layout


def choose_plans(offers: Offers, *, may_add_bytes: bool) -> None:
    """Set the plans of the operators that are not fixed.

    Costs weigh loops and open dims by guesses. Without `may_add_bytes`, a move must not add to
    the plain total of bytes either.
    """
    _Search(offers, may_add_bytes).run()


class _Search:
    def __init__(self, offers: Offers, may_add_bytes: bool) -> None:
        self._offers = offers
        self._network = offers.network
        self._constants = offers.network.model.constants
        self._may_add_bytes = may_add_bytes
        self._tallies: dict[str, dict[Layout, int]] = {}
        self._tried: defaultdict[Operator, set[Layout]] = defaultdict(set)
        self._visits: Counter[str] = Counter()

    def run(self) -> None:
        network = self._network
        seeds = [network.value(operator.values[port]) for operator, port, _ in network.planned()]
        seeds += [view.value for view in network.views.values()]
        queue = deque(value for value in dict.fromkeys(seeds) if value not in self._constants)
        while queue:
            value = queue.popleft()
            for layout in list(self._tally(value)):
                if len(self._tally(value)) > 1 and (move := self._spread(value, layout)):
                    queue += self._take_best_part(move)

    def _tally(self, value: str) -> dict[Layout, int]:
        """Count a value's ports by their layout."""
        if value not in self._tallies:
            tally = self._tallies[value] = {}
            for port in self._network.ports[value]:
                layout = self._network.layout_at(*port)
                tally[layout] = tally.get(layout, 0) + 1
        return self._tallies[value]

    def _spread(self, start: str, layout: Layout) -> dict[Operator, Plan]:
        """Return a new plan for each operator that a layout can reach, unless that was tried."""
        move: dict[Operator, Plan] = {}
        reached = {start}
        frontier = self._offer_at(start, layout, move)
        if all(plan.frame in self._tried[operator] for operator, plan in move.items()):
            return {}
        for operator in frontier:
            self._tried[operator].add(move[operator].frame)
            for value, _, new in self._changes(operator, move[operator]):
                if value not in reached:
                    reached.add(value)
                    frontier += self._offer_at(value, new, move)
        return move

    def _offer_at(self, value: str, layout: Layout, move: dict[Operator, Plan]) -> list[Operator]:
        self._visits[value] += 1
        takers = []
        for operator, port in self._network.ports[value]:
            if self._visits[value] > _MOST_VISITS:
                break
            if operator not in move and self._network.layout_at(operator, port) != layout:
                own = self._network.seen_by(operator.values[port], layout)
                plan = self._offers.offer(operator, port, own)
                if plan and plan.frame != operator.plan.frame:
                    move[operator] = plan
                    takers.append(operator)
        return takers

    def _changes(self, operator: Operator, plan: Plan) -> Iterator[tuple[str, Layout, Layout]]:
        """Yield each value that a new plan stores otherwise. Constants are packed for nothing."""
        old_layouts, stored = operator.plan.layouts, self._network.stored
        for port in plan.layouts.keys() | old_layouts.keys():
            value, new = stored(operator.values[port], plan.layouts.get(port))
            if value not in self._constants:
                _, old = stored(operator.values[port], old_layouts.get(port))
                if old != new:
                    yield value, old, new

    def _take_best_part(self, move: dict[Operator, Plan]) -> list[str]:
        """Switch the operators that a minimum cut picks, if that gains; return changed values."""
        operators = dict(enumerate(move, SWITCH + 1))
        changes: defaultdict[str, list[_Change]] = defaultdict(list)
        for vertex, operator in operators.items():
            for value, old, new in self._changes(operator, move[operator]):
                changes[value].append(_Change(vertex, old, new))
        edges: defaultdict[frozenset[int], int] = defaultdict(int)
        for value, ports in changes.items():
            for pins, weight in self._edges(value, ports):
                edges[pins] += weight
        switched = minimum_cut(edges)

        tallies = {}
        for value, ports in changes.items() if switched else ():
            if moved := [change for change in ports if change.vertex in switched]:
                tally = Counter(self._tally(value))
                tally.subtract(change.old for change in moved)
                tally.update(change.new for change in moved)
                tallies[value] = dict(+tally)
        if not self._gains(tallies):
            return []
        self._tallies.update(tallies)
        for vertex in switched:
            operator = operators[vertex]
            self._tried[operator] = {operator.plan.frame}
            operator.plan = move[operator]
        return list(tallies)

    def _edges(self, value: str, changes: list[_Change]) -> Iterator[tuple[frozenset[int], int]]:
        """Yield a value's share of the hypergraph, for its conversions and for its Reshapes."""
        shape, tally = self._network.shape(value), self._tally(value)
        staying = dict(tally)
        for change in changes:
            staying[change.old] -= 1
        fixed = {layout for layout, count in staying.items() if count}
        edges = _layout_edges(changes, fixed)
        orders = {layout: memory_order(shape, layout) for _, *both in changes for layout in both}
        orders.update({layout: memory_order(shape, layout) for layout in fixed})
        weight = self._weight(value)
        if len(set(orders.values())) == len(orders):
            yield from ((pins, weight + 1) for pins in edges)
            return
        yield from ((pins, 1) for pins in edges)
        moving = [_Change(vertex, orders[old], orders[new]) for vertex, old, new in changes]
        settled = {orders[layout] for layout in fixed}
        settled.update(change.old for change in moving if change.old == change.new)
        yield from ((pins, weight) for pins in _layout_edges(moving, settled))

    def _weight(self, value: str) -> int:
        dtype, shape, _ = self._network.model.type(value)
        size = math.prod(dim if isinstance(dim, int) else _ASSUMED_OPEN_DIM for dim in shape or ())
        return byte_count(dtype, size) * self._network.repeats.get(value, 1) * _BYTE + _CONVERSION

    def _gains(self, tallies: dict[str, dict[Layout, int]]) -> bool:
        added_cost = added_bytes = 0
        for value, tally in tallies.items():
            shape, before = self._network.shape(value), self._tally(value)
            added = len({memory_order(shape, layout) for layout in tally})
            added -= len({memory_order(shape, layout) for layout in before})
            added_cost += len(tally) - len(before)
            if added:
                added_cost += added * self._weight(value)
                added_bytes += added * self._network.model.type(value).nbytes
        return added_cost < 0 and (self._may_add_bytes or added_bytes <= 0)


def _layout_edges(changes: list[_Change], fixed: set[Layout]) -> list[frozenset[int]]:
    """Return hyperedges that count a value's layouts, but for a constant.

    An old layout is paid for unless all its ports switch, and a new one unless none does. Where
    a layout is both, it may be paid for twice: then the cut is cautious, but never wrong.
    """
    leaving: dict[Layout, set[int]] = {}
    arriving: dict[Layout, set[int]] = {}
    for vertex, old, new in changes:
        if old not in fixed:
            leaving.setdefault(old, set()).add(vertex)
        if new not in fixed:
            arriving.setdefault(new, set()).add(vertex)
    if len(leaving) == 1 and list(leaving.values()) == list(arriving.values()):
        return [frozenset(*leaving.values())]  # One layout if the ports agree, and else two.
    edges = [frozenset((SWITCH, *vertices)) for vertices in leaving.values()]
    return edges + [frozenset((KEEP, *vertices)) for vertices in arriving.values()]


def conversion_reason(offers: Offers, writer: Port, reader: Port) -> str:
    return f"between {_blamed(offers, writer[0])!r} and {_blamed(offers, reader[0])!r}"


def _blamed(offers: Offers, start: Operator) -> Operator:
    """Return the nearest operator that holds this one in its layout."""
    network: Network = offers.network
    near = [start]
    for operator in near:
        if operator.is_fixed or operator in offers.refusers or not offers.rules(operator):
            return operator
        for port, name in enumerate(operator.values[:_BLAME_DISTANCE]):
            if len(network.shape(name)) > 1 and name not in network.model.constants:
                layout = network.layout_at(operator, port)
                for other in network.ports[network.value(name)][:_BLAME_DISTANCE]:
                    is_new = len(near) < _BLAME_DISTANCE and other[0] not in near
                    if is_new and network.layout_at(*other) == layout:
                        near.append(other[0])
    return start
