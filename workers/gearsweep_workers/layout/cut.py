"""Exact minimum cuts of hypergraphs, with weights of any size.

Networks are mostly chains and small diamonds, which safe contractions dissolve. SciPy is slow to
load, and is called only when they leave more than a few vertices.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np

KEEP, SWITCH = 0, 1
_MOST_EDGES_TO_CONTRACT = 24
_MOST_TO_ENUMERATE = 6
_CAPACITY_BITS = 29  # SciPy adds capacities to flows in 32 signed bits.

Edges = Mapping[frozenset[int], int]
"""Each set of vertices, and what it costs to have them on both sides."""


def minimum_cut(edges: Edges) -> set[int]:
    """Return the vertices on SWITCH's side of a cheapest cut between it and KEEP."""
    if not any(KEEP in pins for pins in edges):
        return set().union(*edges) - {SWITCH}
    graph = _Hypergraph(edges)
    graph.contract()
    rest = graph.edges()
    free = sorted(set().union(*rest) - {KEEP, SWITCH})
    side = maximum_flow_cut(rest) if len(free) > _MOST_TO_ENUMERATE else _cheapest_side(rest, free)
    for vertex, leader in reversed(graph.merges):
        if leader in side:
            side.add(vertex)
    return side - {SWITCH}


def _cheapest_side(edges: Edges, free: list[int]) -> set[int]:
    sides = ({SWITCH, *some} for size in range(len(free) + 1) for some in combinations(free, size))
    return min(
        sides,
        key=lambda side: sum(cost for pins, cost in edges.items() if pins & side and pins - side),
    )


@dataclass(slots=True, eq=False)
class _WideEdge:
    pins: set[int]
    weight: int


class _Hypergraph:
    def __init__(self, edges: Edges) -> None:
        self.merges: list[tuple[int, int]] = []
        self._pairs: defaultdict[int, dict[int, int]] = defaultdict(dict)
        self._wide: defaultdict[int, dict[_WideEdge, None]] = defaultdict(dict)
        self._unchecked: list[int] = []
        for pins, weight in edges.items():
            if len(pins) == 2:
                self._join(*pins, weight=weight)
            elif len(pins) > 2:
                edge = _WideEdge(set(pins), weight)
                for pin in pins:
                    self._wide[pin][edge] = None

    def edges(self) -> Edges:
        """Return the edges that a cut can still avoid."""
        found: defaultdict[frozenset[int], int] = defaultdict(int)
        for vertex, pairs in self._pairs.items():
            for other, weight in pairs.items():
                if vertex < other:
                    found[frozenset((vertex, other))] += weight
        for edge in {edge: None for edges in self._wide.values() for edge in edges}:
            found[frozenset(edge.pins)] += edge.weight
        return {pins: weight for pins, weight in found.items() if not {KEEP, SWITCH} <= pins}

    def contract(self) -> None:
        self._unchecked = sorted(self._pairs.keys() | self._wide.keys())
        while self._unchecked:
            vertex = self._unchecked.pop()
            if vertex > SWITCH and (leader := self._leader(vertex)) is not None:
                self._merge(vertex, leader)

    def _leader(self, vertex: int) -> int | None:
        """Find a neighbour that the vertex can follow to either side, at no loss."""
        pairs, wide = self._pairs[vertex], self._wide[vertex]
        if not 0 < len(pairs) + len(wide) <= _MOST_EDGES_TO_CONTRACT:
            return None
        paired = sum(pairs.values())
        candidates = list(pairs) or min(wide, key=lambda edge: len(edge.pins)).pins
        if len(candidates) > _MOST_EDGES_TO_CONTRACT:
            return None
        for other in sorted(candidates):
            saved = pairs.get(other, 0)
            risked = paired - saved + sum(edge.weight for edge in wide if other not in edge.pins)
            if saved >= risked and other != vertex:
                return other
        return None

    def _merge(self, vertex: int, leader: int) -> None:
        self.merges.append((vertex, leader))
        self._unchecked.append(leader)
        for other, weight in self._pairs.pop(vertex).items():
            del self._pairs[other][vertex]
            if other != leader:
                self._join(leader, other, weight=weight)
        for edge in self._wide.pop(vertex):
            edge.pins.remove(vertex)
            edge.pins.add(leader)
            self._wide[leader][edge] = None
            if len(edge.pins) == 2:
                for pin in edge.pins:
                    del self._wide[pin][edge]
                self._join(*edge.pins, weight=edge.weight)
            elif len(edge.pins) <= _MOST_EDGES_TO_CONTRACT:
                self._unchecked += edge.pins

    def _join(self, *ends: int, weight: int) -> None:
        one, other = ends
        self._pairs[one][other] = self._pairs[other][one] = self._pairs[one].get(other, 0) + weight
        self._unchecked += ends


def maximum_flow_cut(edges: Edges) -> set[int]:
    """Return SWITCH's side of the cut, with SWITCH itself, by SciPy's maximum flow.

    Its capacities have 32 bits. Each round sends the flow that the top bits of the residual
    capacities allow, until what is left fits.
    """
    from scipy.sparse import csgraph, csr_array

    vertices = sorted({KEEP, SWITCH}.union(*edges))
    most_flow = sum(edges.values())
    arcs, size = _arcs(edges, {vertex: at for at, vertex in enumerate(vertices)}, most_flow + 1)
    tails, heads = np.array(list(arcs), np.int32).T
    residual = np.array(list(arcs.values()), object)
    while most_flow:
        shift = max(most_flow.bit_length() - _CAPACITY_BITS, 0)
        capacities = np.minimum(residual >> shift, 1 << _CAPACITY_BITS).astype(np.int32)
        network = csr_array((capacities, (tails, heads)), shape=(size, size))
        flow = csgraph.maximum_flow(network, SWITCH, KEEP).flow
        residual -= flow[tails, heads].astype(object) << shift
        most_flow = len(arcs) * ((1 << shift) - 1)  # No arc of the cut has more room than this.
    room = residual > 0
    network = csr_array((room[room], (tails[room], heads[room])), shape=(size, size))
    reached = csgraph.breadth_first_order(network, SWITCH, return_predecessors=False)
    return {vertices[at] for at in reached if at < len(vertices)}


def _arcs(
    edges: Edges, numbers: Mapping[int, int], unlimited: int
) -> tuple[dict[tuple[int, int], int], int]:
    """Return a directed network with the same cuts, each arc with its reverse, and its size."""
    arcs = {}
    size = len(numbers)
    for edge, weight in edges.items():
        pins = [numbers[vertex] for vertex in edge]
        if len(pins) == 2:
            arcs[pins[0], pins[1]] = arcs[pins[1], pins[0]] = weight
            continue
        # All flow between the pins must pass one arc, from `entrance` to `outlet`.
        entrance, outlet, size = size, size + 1, size + 2
        arcs[entrance, outlet], arcs[outlet, entrance] = weight, 0
        for pin in pins:
            arcs[pin, entrance] = arcs[outlet, pin] = unlimited
            arcs[entrance, pin] = arcs[pin, outlet] = 0
    return arcs, size
