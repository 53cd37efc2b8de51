"""Rewrites an ONNX model to follow the plans that were chosen for it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from gearsweep_workers.ir.dtypes import Shape, Type
from gearsweep_workers.ir.edits import recast
from gearsweep_workers.ir.graph import OUR_DOMAIN, Graph, Model, Node
from gearsweep_workers.ops.builder import Builder
from gearsweep_workers.ops.ports import Slot
from gearsweep_workers.packing.execute import packed
from gearsweep_workers.packing.names import format_name
from gearsweep_workers.packing.recipes import (
    NEW_AXIS,
    Layout,
    arranged,
    as_is,
    is_solid,
    memory_order,
    storage_shape,
)
from gearsweep_workers.passes.layout.choices import LayoutChoices
from gearsweep_workers.passes.layout.functions import Functions, wrapper_name
from gearsweep_workers.passes.layout.network import Network, Operator
from gearsweep_workers.passes.layout.origins import Origins
from gearsweep_workers.passes.layout.reasons import conversion_reason
from gearsweep_workers.passes.layout.rules import Aligned, Placement, Regrouped, Wished


def rewrite_onnx(choices: LayoutChoices, origins: Origins) -> Model:
    network = choices.network
    planned = {network.value(operator.values[port]) for operator, port, _ in network.planned()}
    changed = planned | _wastefully_transposed(network)
    return _Rewriter(choices, origins, changed).model() if changed else network.model


def _wastefully_transposed(network: Network) -> set[str]:
    """Return the values with a Transpose to fold, join, share, hoist or make a Reshape."""
    found = set()
    seen = set()
    for name, (value, perm, node) in network.views.items():
        shape = network.shape(value)
        order = memory_order(shape, Layout(perm))
        if (
            value in network.model.constants
            or value != node.inputs[0]
            or (value, order) in seen
            or order == memory_order(shape, as_is(len(shape)))
            or network.repeats.get(name) != network.repeats.get(value)
        ):
            found.add(value)
        seen.add((value, order))
    return found


class _Rewriter:
    """Each changed value gets one name for each of its layouts, made where it is defined."""

    def __init__(self, choices: LayoutChoices, origins: Origins, changed: set[str]) -> None:
        self._choices = choices
        self._origins = origins
        self._network = network = choices.network
        self._source = network.model
        self._builder = Builder(network.model)
        self._functions = Functions(self._builder.opset)
        self._types = dict(network.model.types)
        views = {name: view for name, view in network.views.items() if view.value in changed}
        self._changed = changed | views.keys()
        planned = [op for op in network.operators if op.plan.layouts]
        self._planned = {op.node: op for op in planned if not op.tie}
        self._layouts = {
            op.place(port): layout for op in planned for port, layout in op.plan.layouts.items()
        }
        self._names: dict[tuple[str, Layout], str] = {}
        self._old_names = {network.stored(name): name for name in reversed(views)}
        self._old_names.update({network.stored(name): name for name in changed})
        self._port_names = {*self._source.graph.inputs, *self._source.graph.outputs}

    def model(self) -> Model:
        source, builder = self._source, self._builder
        ports = [operator.place(0) for operator in self._network.boundary]
        for place in ports:
            if place.value in self._changed:
                stored = self._network.stored(place.value, self._layouts.get(place))
                self._declare(place.value, *stored)
        graph = self._graph(source.graph)
        for name, result in dict(zip(source.graph.outputs, graph.outputs, strict=True)).items():
            if name != result:
                graph.nodes.append(Node("Identity", (result,), (name,)))
        graph.outputs = source.graph.outputs
        self._types.update({name: tensor.type for name, tensor in builder.constants.items()})
        return replace(
            source,
            graph=graph,
            types=self._types,
            constants=source.constants | builder.constants,
            functions=[*source.functions, *self._functions.made.values()],
        )

    def _shape(self, value: str, layout: Layout) -> Shape:
        shape = self._network.shape(value)
        if layout.tiling and is_solid(shape):
            return storage_shape(shape, layout)
        return arranged(shape, layout.order, 1)

    def _declare(self, name: str, value: str, layout: Layout) -> None:
        self._types[name] = Type(self._source.type(value).dtype, self._shape(value, layout))
        if name not in self._source.types:
            self._choices.stored_as[name] = value, layout
        is_first = self._names.setdefault((value, layout), name) == name
        if is_first and value in self._source.constants:
            self._builder.add_constant(name, packed(self._source.constants[value], layout))

    def _name(self, value: str, layout: Layout) -> str:
        name = self._names.get((value, layout))
        if name is None:
            name = self._old_names.get((value, layout))
            if name is None or name in self._port_names:
                label = self._format(value, layout).lower()
                name = self._builder.fresh(f"{value}_{label}")
            self._declare(name, value, layout)
        return name

    def _format(self, value: str, layout: Layout) -> str:
        return format_name(self._origins.format(value), layout)

    def _renamed(self, holder: Node | Graph, side: Literal["inputs", "outputs"]) -> tuple[str, ...]:
        names = list(getattr(holder, side))
        for at, name in enumerate(names):
            if name in self._changed:
                layout = self._layouts.get(Slot(holder, side, at))
                names[at] = self._name(*self._network.stored(name, layout))
        return tuple(names)

    def _graph(self, graph: Graph) -> Graph:
        changed, views = self._changed, self._network.views
        with self._builder.subgraph() as nodes:
            inputs = self._renamed(graph, "inputs")
            self._convert(graph.inputs)
            for node in graph.nodes:
                is_same = changed.isdisjoint(node.inputs) and changed.isdisjoint(node.outputs)
                if is_same and not node.graphs:
                    nodes.append(node)
                elif views.keys().isdisjoint(node.outputs):
                    nodes.append(self._node(node))
                    self._convert(node.outputs)
        return replace(graph, nodes=nodes, inputs=inputs, outputs=self._renamed(graph, "outputs"))

    def _node(self, old: Node) -> Node:
        graphs = {slot: self._graph(graph) for slot, graph in old.graphs.items()}
        inputs, outputs = self._renamed(old, "inputs"), self._renamed(old, "outputs")
        node = old.replace(inputs, outputs, graphs=graphs or None)
        operator = self._planned.get(old)
        return self._restated(node, operator) if operator else node

    def _restated(self, node: Node, operator: Operator) -> Node:
        layouts, frame, rule = operator.plan
        result = self._types[node.outputs[0]].shape or ()
        if isinstance(rule, Wished):
            shape = self._network.shape
            ports = {at: (shape(operator.values[at]), layout) for at, layout in layouts.items()}
            attrs = {
                **node.attrs,
                **rule.formats,
                "overload": self._functions.wrapping(node, ports),
            }
            outputs = tuple(filter(None, node.outputs))
            return recast(
                node.replace(outputs=outputs), wrapper_name(node.op), node.inputs, attrs, OUR_DOMAIN
            )
        if isinstance(rule, Regrouped):
            reshape = recast(node, "Reshape", node.inputs[:1])
            return self._builder.with_arguments(reshape, shape=list(result))
        if not (isinstance(rule, Aligned) and rule.restate):
            return node
        arguments = rule.restate(Placement(frame, result))
        kept = {name: value for name, value in node.attrs.items() if name not in arguments}
        given = {name: value for name, value in arguments.items() if value is not None}
        return self._builder.with_arguments(node.replace(attrs=kept), **given)

    def _convert(self, values: Sequence[str]) -> None:
        """Add the nodes that bring values, just defined, into the other layouts of their ports."""
        for value in filter(self._changed.__contains__, values):
            shape, ports = self._network.shape(value), self._network.layouts(value)
            home, *others = ports
            if not others:
                continue
            made = {memory_order(shape, home): home}
            for layout in sorted(others, key=lambda layout: not layout.is_permutation):
                order = memory_order(shape, layout)
                if order not in made:
                    reason = conversion_reason(self._choices, ports[home], ports[layout])
                    made[order] = self._move(value, home, layout, reason)
                if made[order] != layout:
                    self._reshape(value, made[order], layout)

    def _move(self, value: str, source: Layout, target: Layout, reason: str) -> Layout:
        """Add a conversion, and return its layout: the target, or one that a Reshape makes it."""
        attrs: dict[str, Any]
        if source.is_permutation and not target.tiling:
            target = Layout(tuple(axis for axis in target.order if axis != NEW_AXIS))
            op, domain = "Transpose", ""
            attrs = {"perm": tuple(map(source.order.index, target.order))}
        else:
            op, domain = "TransData", OUR_DOMAIN
            attrs = {
                "src_format": self._format(value, source),
                "dst_format": self._format(value, target),
                "groups": max(end.tiling.groups if end.tiling else 1 for end in (source, target)),
                "overload": self._functions.converting(self._network.shape(value), source, target),
            }
        result = self._name(value, target)
        name = self._network.views[result].node.name if result in self._network.views else ""
        inputs = (self._name(value, source),)
        self._builder.add(Node(op, inputs, (result,), attrs, name, domain, doc=reason))
        return target

    def _reshape(self, value: str, source: Layout, target: Layout) -> None:
        ends = (self._name(value, source),), (self._name(value, target),)
        shape = self._shape(value, target)
        if is_solid(shape):
            node = self._builder.with_arguments(Node("Reshape", *ends), shape=list(shape))
        else:
            axes = [at for at, axis in enumerate(target.order) if axis == NEW_AXIS]
            node = self._builder.with_arguments(Node("Unsqueeze", *ends), axes=axes)
        self._builder.add(node)
