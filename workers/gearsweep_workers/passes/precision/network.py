"""The parts of a graph that take one type together, and which of them end up narrow."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.graph import Graph, Model, Node
from gearsweep_workers.ir.max_flow import KEEP, SWITCH
from gearsweep_workers.ir.min_cut import minimum_cut
from gearsweep_workers.ops.ports import Slot, slots
from gearsweep_workers.passes.precision.dialect import Dialect

_OPEN_SIZE_BYTES = 1 << 16


@dataclass(eq=False)
class Unit:
    """A node's float32 ports, or those of a control-flow node that carry one value."""

    node: Node
    slots: Sequence[Slot]
    is_exact: bool
    """It only passes numbers on, so its type is a matter of where Casts are cheapest."""
    reads: list[str] = field(default_factory=list)
    writes: list[str] = field(default_factory=list)

    @property
    def key(self) -> str:
        """What it is known by in every gear."""
        return (self.writes or self.node.outputs)[0]


Kept = dict[Unit, str]
"""The units that stay float32, each with the reason."""


class Link(NamedTuple):
    """Which values, of any type, are made from which."""

    node: Node
    reads: Sequence[str]
    writes: Sequence[str]
    unit: Unit | None


def values_of(units: Iterable[Unit]) -> set[str]:
    return {slot.value for unit in units for slot in unit.slots}


class Network:
    def __init__(self, model: Model, dialect: Dialect, dtype: int) -> None:
        self.model, self.dialect, self.dtype = model, dialect, dtype
        self.units: list[Unit] = []
        """Producers first."""
        self.barred: dict[Node, str] = {}
        """The nodes that cannot be narrow, each with the reason."""
        self.writer: dict[str, Unit] = {}
        self.readers: defaultdict[str, list[Unit]] = defaultdict(list)
        self.links: list[Link] = []
        """Producers first."""
        self._slots: defaultdict[str, list[Slot]] = defaultdict(list)
        self._floats = {name for name, known in model.types.items() if known.dtype == DType.FLOAT}
        self._add_graph(model.graph)

    def _add_graph(self, graph: Graph) -> None:
        self._add_slots(graph)
        for node in graph.nodes:
            floats = self._add_slots(node)
            if node.graphs:
                self._add_control_flow(node)
                continue
            unit = None
            if floats and any(node.outputs):
                ports = self.dialect.narrow_ports(node, self.model, self.dtype)
                if isinstance(ports, str):
                    self.barred[node] = ports
                elif own := [floats[at] for at in ports if at in floats]:
                    unit = self._add_unit(node, own, node.qualified_op in self.dialect.exact)
            self.links.append(Link(node, node.inputs, node.outputs, unit))

    def _add_control_flow(self, node: Node) -> None:
        ties = [tie.slots for tie in self.dialect.ties(node, self.model)]
        # A value that only enters the subgraphs is made before them, and any other after.
        entries = [tie for tie in ties if all(s.is_written != (s.holder is node) for s in tie)]
        for tie in entries:
            self._add_tie(node, tie)
        for graph in node.graphs.values():
            self._add_graph(graph)
        for tie in ties:
            if tie not in entries:
                self._add_tie(node, tie)

    def _add_tie(self, node: Node, tie: Sequence[Slot]) -> None:
        reads, writes = ([s.value for s in tie if s.is_written == side] for side in (False, True))
        is_float = all(slot.value in self._floats for slot in tie)
        unit = self._add_unit(node, tie, is_exact=True) if is_float else None
        self.links.append(Link(node, reads, writes, unit))

    def _add_slots(self, holder: Node | Graph) -> dict[int, Slot]:
        floats = {at: slot for at, slot in enumerate(slots(holder)) if slot.value in self._floats}
        for slot in floats.values():
            self._slots[slot.value].append(slot)
        return floats

    def _add_unit(self, node: Node, ports: Sequence[Slot], is_exact: bool) -> Unit:
        self.units.append(unit := Unit(node, ports, is_exact))
        for slot in ports:
            if slot.is_written:
                unit.writes.append(slot.value)
                self.writer[slot.value] = unit
            else:
                unit.reads.append(slot.value)
                self.readers[slot.value].append(unit)
        return unit

    def path(self, value: str, reader: Unit | None) -> list[Unit]:
        """Return all that must be float32 for a value's numbers to reach one reader, or all."""

        def writers(names: Iterable[str]) -> list[Unit]:
            return [self.writer[name] for name in names if name in self.writer]

        def readers(names: Iterable[str]) -> list[Unit]:
            return [unit for name in names for unit in self.readers.get(name, ())]

        before = _past_exact(writers([value]), lambda unit: writers(unit.reads))
        after = _past_exact([reader] if reader else readers([value]), lambda u: readers(u.writes))
        return list(before | after)

    def around(self, value: str) -> tuple[list[str], list[Unit]]:
        """Return the values that hold one's numbers, and all that must be float32 to save them."""
        values, seen, units = [value], {value}, dict[Unit, None]()
        for name in values:
            for unit in filter(None, (self.writer.get(name), *self.readers.get(name, ()))):
                if unit.is_exact and unit not in units:
                    sources = unit.reads if name in unit.writes else ()
                    computed = (n for n in sources if n not in self.model.constants)
                    values += (new := [n for n in (*computed, *unit.writes) if n not in seen])
                    seen.update(new)
                units[unit] = None
        return values, list(units)

    def narrowed(self, kept: Iterable[Unit], ports: Mapping[Slot, int]) -> set[Unit]:
        """Return all that computes and is not kept, and the rest where that saves bytes."""
        vertices = {
            unit: vertex if unit.is_exact else SWITCH
            for vertex, unit in enumerate(self.units, SWITCH + 1)
        } | dict.fromkeys(kept, KEEP)
        sides = {slot: vertex for unit, vertex in vertices.items() for slot in unit.slots}
        sides |= {slot: SWITCH for slot, dtype in ports.items() if dtype == self.dtype}
        # Of equal cuts, take the one that rounds least. No sum of these outweighs one byte.
        edges = defaultdict(int, {frozenset((v, KEEP)): 1 for v in vertices.values() if v > SWITCH})
        for name, ends in self._slots.items():
            pins = {sides.get(slot, KEEP) for slot in ends}
            if name in self.model.constants:
                pins.add(SWITCH)  # It needs no Cast, and a float32 copy takes room.
            if len(pins) > 1 and not {KEEP, SWITCH} <= pins:
                size = self.model.type(name).nbytes or _OPEN_SIZE_BYTES
                edges[frozenset(pins)] += size * len(vertices)
        narrow = minimum_cut(edges) | {SWITCH}
        return {unit for unit, vertex in vertices.items() if vertex in narrow}


def _past_exact(first: list[Unit], step: Callable[[Unit], list[Unit]]) -> dict[Unit, None]:
    """Walk on from some units, as far as those that compute."""
    found: dict[Unit, None] = {}
    for unit in (pending := list(first)):
        if unit.is_exact and unit not in found:
            pending += step(unit)
        found[unit] = None
    return found
