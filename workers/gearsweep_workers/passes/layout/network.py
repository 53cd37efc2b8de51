"""A model as the layout stage sees it: operators at every depth, and the values that join them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gearsweep_workers.ir.dtypes import UNKNOWN, Shape
from gearsweep_workers.ir.graph import Graph, Model, Node
from gearsweep_workers.ops.ports import Slot, Tie, slots
from gearsweep_workers.packing.recipes import Dims, Layout, as_is, inverse
from gearsweep_workers.passes.layout.rules import UNCHANGED, LayoutPlan, LayoutRule
from gearsweep_workers.passes.layout.target import Roles

ASSUMED_TRIPS = 1024  # More than an open dim counts for, so a stacked result is converted outside.


class Operator:
    """A node, a tie, or a lone place such as a model's input."""

    __slots__ = ("is_fixed", "node", "plan", "tie", "values")

    def __init__(self, node: Node | None, values: tuple[str, ...], tie: Tie | None = None) -> None:
        self.node = node
        self.values = values
        self.tie = tie
        self.plan: LayoutPlan = UNCHANGED
        self.is_fixed = False

    def place(self, port: int) -> Slot:
        if self.tie:
            return self.tie.slots[port]
        assert self.node
        reads = len(self.node.inputs)
        if port < reads:
            return Slot(self.node, "inputs", port)
        return Slot(self.node, "outputs", port - reads)

    def __repr__(self) -> str:
        if self.node:
            return repr(self.node)
        return f"the model's {self.place(0).side[:-1]} {self.values[0]!r}"


OperatorPort = tuple[Operator, int]


@dataclass(frozen=True)
class Dialect:
    """What the stage must know of ONNX's operators, or of GE's."""

    domain: str
    roles: Mapping[str, Roles]
    rules: Mapping[str, Callable[..., LayoutRule | None]]
    """Each operator's rule, made from its NodeFacts."""
    anchors: Collection[str]
    """The operators whose stated formats say what their tensors' axes mean."""
    reshapes: Collection[str]
    transposes: Collection[str]
    loops: Collection[str]
    permutation: Callable[[Node, Model], Dims | None]
    ties: Callable[[Node, Model], list[Tie]]
    stated_formats: Callable[[Node, Model], dict[int, str]]
    """The origin formats that a node requires of its ports."""
    groups: Callable[[Node, Model], int]


class View(NamedTuple):
    """A Transpose's result: the same data as `value`, whose axis `perm[i]` it calls i."""

    value: str
    perm: Dims
    node: Node


class Network:
    """With `dissolve`, Transposes are no operators: their readers want another layout instead."""

    def __init__(self, model: Model, dialect: Dialect, *, dissolve: bool = True) -> None:
        self.model = model
        self.dialect = dialect
        self.operators: list[Operator] = []
        self.boundary: list[Operator] = []
        self.ports: defaultdict[str, list[OperatorPort]] = defaultdict(list)
        """The ports of each value, constants aside."""
        self.views: dict[str, View] = {}
        self.repeats: dict[str, int] = {}
        """How often each value inside a loop is taken to be computed."""
        self._transposes = dialect.transposes if dissolve else ()
        self._add_graph(model.graph, 1)
        for place in slots(model.graph):
            self.boundary.append(self._add_tie(None, Tie([place])))

    def shape(self, name: str) -> Shape:
        return self.model.types.get(name, UNKNOWN).shape or ()

    def value(self, name: str) -> str:
        """Return the value whose data a name stands for."""
        return self.views[name].value if name in self.views else name

    def stored(self, name: str, layout: Layout | None = None) -> tuple[str, Layout]:
        """Restate a name's layout, by default its own axis order, in terms of its value."""
        view = self.views.get(name)
        if view is None:
            return name, layout or as_is(len(self.shape(name)))
        return view.value, layout.renumbered(view.perm) if layout else Layout(view.perm)

    def seen_by(self, name: str, layout: Layout) -> Layout:
        """Undo `stored`."""
        view = self.views.get(name)
        return layout.renumbered(inverse(view.perm)) if view else layout

    def layout_at(self, operator: Operator, port: int) -> Layout:
        return self.stored(operator.values[port], operator.plan.layouts.get(port))[1]

    def layouts(self, value: str) -> dict[Layout, OperatorPort]:
        """Return the layouts that a value is needed in, its writer's first, each with a port."""
        found: dict[Layout, OperatorPort] = {}
        for port in self.ports[value]:
            found.setdefault(self.layout_at(*port), port)
        if len(found) == 1:
            return found
        writer = next(port for port in self.ports[value] if port[0].place(port[1]).is_written)
        home = self.layout_at(*writer)
        return {home: writer} | {layout: port for layout, port in found.items() if layout != home}

    def planned(self) -> Iterator[tuple[Operator, int, Layout]]:
        for operator in self.operators:
            if operator.plan is not UNCHANGED:
                for port, layout in operator.plan.layouts.items():
                    yield operator, port, layout

    def _add_graph(self, graph: Graph, repeats: int) -> None:
        for node in graph.nodes:
            if node.graphs:
                self._add_owner(node, repeats)
            elif node.op not in self._transposes or not self._add_view(node):
                self._add(Operator(node, node.inputs + node.outputs))
        if repeats > 1:
            defined = (name for node in graph.nodes for name in node.outputs)
            self.repeats.update(dict.fromkeys((*graph.inputs, *defined), repeats))

    def _add_view(self, node: Node) -> bool:
        is_known = node.domain == self.dialect.domain
        perm = self.dialect.permutation(node, self.model) if is_known else None
        if perm is None:
            return False
        value, layout = self.stored(node.inputs[0], Layout(perm))
        self.views[node.outputs[0]] = View(value, layout.order, node)
        return True

    def _add_owner(self, node: Node, repeats: int) -> None:
        is_loop = node.domain == self.dialect.domain and node.op in self.dialect.loops
        for graph in node.graphs.values():
            self._add_graph(graph, repeats * (ASSUMED_TRIPS if is_loop else 1))
        ties = self.dialect.ties(node, self.model) if node.domain == self.dialect.domain else []
        tied = {place for tie in ties for place in tie.slots}
        holders: list[Node | Graph] = [node, *node.graphs.values()]
        for holder in holders:
            ties += [Tie([place]) for place in slots(holder) if place not in tied]
        for tie in ties:
            self._add_tie(node, tie)

    def _add_tie(self, node: Node | None, tie: Tie) -> Operator:
        operator = Operator(node, tuple(place.value for place in tie.slots), tie)
        operator.is_fixed = len(tie.slots) == 1
        self._add(operator)
        return operator

    def _add(self, operator: Operator) -> None:
        self.operators.append(operator)
        ports, views, constants = self.ports, self.views, self.model.constants
        for port, name in enumerate(operator.values):
            if name not in constants and name:
                ports[views[name].value if name in views else name].append((operator, port))
