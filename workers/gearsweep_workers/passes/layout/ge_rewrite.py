"""Rewrites a GE graph to follow the plans that were chosen for it.

Operators stay as they are. Their descriptors get origin and storage formats, constants are
packed, and a TransData stands wherever the two ends of an edge differ.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ge.descriptors import ABSENT, Descriptor
from gearsweep_workers.ge.enums import Format
from gearsweep_workers.ge.records import (
    PARENT_INDEX,
    OpRecord,
    all_ops,
    data_op,
    graph_record,
    op_record,
    output_ports,
    parent_inputs,
    parent_outputs,
)
from gearsweep_workers.ge_lowering.edits import changed
from gearsweep_workers.ge_lowering.storage import axis_names, is_converted
from gearsweep_workers.ir.graph import GE_DOMAIN, Graph, Model, Names, Node
from gearsweep_workers.ops.ports import Slot, input_slots, output_slots, slots
from gearsweep_workers.packing.execute import packed
from gearsweep_workers.packing.names import ND, PLAIN, named_layout
from gearsweep_workers.packing.recipes import Layout, arranged, as_is, storage_shape
from gearsweep_workers.passes.layout.choices import LayoutChoices
from gearsweep_workers.passes.layout.conversions import REASON
from gearsweep_workers.passes.layout.origins import Origins
from gearsweep_workers.passes.layout.reasons import conversion_reason
from gearsweep_workers.passes.layout.target import Target

_GE_PLAIN = tuple(name for name in PLAIN if len(name) > 3)


class _Formats(NamedTuple):
    origin: str
    storage: Format


def _formats(layout: Layout, rank: int, likely_origin: str = ND) -> _Formats | None:
    """Return a pair of GE's formats that spells a layout, if there is one."""
    tiling = layout.tiling
    for origin in (likely_origin, *_GE_PLAIN, ND):
        if tiling is None:
            for name in _GE_PLAIN:
                if named_layout(origin, name, rank) == layout:
                    return _Formats(origin, Format(name))
        elif named_layout(origin, tiling.name, rank, tiling.c0, tiling.groups) == layout:
            sub_format = tiling.groups if tiling.groups > 1 else 0
            return _Formats(origin, Format(tiling.name, sub_format, tiling.c0))
    return None


def can_store(model: Model, target: Target, name: str, layout: Layout) -> bool:
    """Say whether a descriptor can express a value's layout."""
    dtype, shape, _ = model.type(name)
    if layout == as_is(len(shape or ())):
        return True
    has_own_blocks = not layout.tiling or layout.tiling.c0 == target.c0(dtype)
    return has_own_blocks and _formats(layout, len(shape or ())) is not None


def check_not_laid_out(model: Model) -> None:
    for graph in model.graph.all_graphs():
        for node in all_ops(graph):
            for port in filter(is_converted, op_record(node).outputs):
                raise Unsupported(
                    f"{node} is stored as {port.format} already, and a graph gets its layout only "
                    "once: start from an earlier stage, or drop --layout and --io-layout"
                )


def rewrite_ge(choices: LayoutChoices, origins: Origins) -> Model:
    return _Rewriter(choices, origins).model()


class _Rewriter:
    """A value keeps its name in the layout that it is written in; `types` stay origin types."""

    def __init__(self, choices: LayoutChoices, origins: Origins) -> None:
        self._choices = choices
        self._origins = origins
        self._network = network = choices.network
        self._source = source = network.model
        self._types = dict(source.types)
        self._constants = dict(source.constants)
        self._fresh = Names(source.types).fresh
        self._layouts = {op.place(port): layout for op, port, layout in network.planned()}
        self._names: dict[tuple[str, Layout], str] = {}
        self._sources: dict[str, Node] = {}
        """The Data and constant operators of all graphs, by the value that each gives."""
        for graph in source.graph.all_graphs():
            self._sources.update(graph_record(graph).sources)

    def model(self) -> Model:
        graph = self._graph(self._source.graph)
        return replace(self._source, graph=graph, types=self._types, constants=self._constants)

    def _layout(self, place: Slot) -> Layout:
        return self._layouts.get(place) or as_is(len(self._network.shape(place.value)))

    def _graph(self, graph: Graph, owner: Node | None = None) -> Graph:
        record = graph_record(graph)
        nodes: list[Node] = []
        for place in input_slots(graph):
            self._describe_data(place, parent_inputs(owner, graph)[place.at] if owner else None)
            nodes += self._conversions(place)
        for node in graph.nodes:
            nodes.append(self._node(node))
            for place in output_slots(node):
                nodes += self._conversions(place)
        ends = output_slots(graph)
        ports = tuple(map(self._described, output_ports(graph), ends))
        outputs = tuple(map(self._read, ends, ports))
        sink = record.sink
        if sink is None and any(map(is_converted, ports)):
            sink = Node("NetOutput", (), (), name="Node_Output", domain=GE_DOMAIN)
        if owner:
            indexes = parent_outputs(graph)
            ports = tuple(replace(p, parent_index=i) for p, i in zip(ports, indexes, strict=True))
        if sink:
            # In early graphs, NetOutput has outputs like its inputs.
            own = tuple(map(self._described, op_record(sink).outputs, ends))
            sink = changed(sink.replace(outputs), inputs=ports, outputs=own)
        named = (*record.sources, *graph.inputs, *outputs, *(n for op in nodes for n in op.inputs))
        sources = {
            name: self._sources[name]
            for name in named
            if name in record.sources or name in graph.inputs or self._is_packed(name)
        }
        record = replace(record, sources=sources, sink=sink)
        return replace(graph, nodes=nodes, outputs=outputs, origin=record)

    def _is_packed(self, name: str) -> bool:
        return name in self._constants and name not in self._source.constants

    def _describe_data(self, place: Slot, parent_index: int | None) -> None:
        name = place.value
        if name not in self._sources:
            self._sources[name] = self._new_data(place, parent_index)
        record = op_record(self._sources[name])
        inputs, outputs = (
            tuple(self._described(port, place) for port in ports)
            for ports in (record.inputs, record.outputs)
        )
        self._sources[name] = changed(self._sources[name], inputs=inputs, outputs=outputs)

    def _new_data(self, place: Slot, parent_index: int | None) -> Node:
        name, port = place.value, Descriptor.of(self._source.type(place.value))
        attrs = {"index": place.at} | ({} if parent_index is None else {PARENT_INDEX: parent_index})
        return data_op(name, name, port, attrs)

    def _node(self, node: Node) -> Node:
        record, reads = op_record(node), len(node.inputs)
        stated = self._network.dialect.stated_formats(node, self._source)
        stored = (*_filled(record.inputs, reads), *_filled(record.outputs, len(node.outputs)))
        ends = slots(node)
        ports = [
            self._described(port, place, stated.get(at)) if place.value else port
            for at, (port, place) in enumerate(zip(stored, ends, strict=True))
        ]
        inputs = tuple(map(self._read, ends[:reads], ports))
        graphs = {slot: self._graph(graph, node) for slot, graph in node.graphs.items()}
        node = node.replace(inputs, graphs=graphs)
        return changed(node, inputs=tuple(ports[:reads]), outputs=tuple(ports[reads:]))

    def _described(self, port: Descriptor, place: Slot, stated: str | None = None) -> Descriptor:
        layout, inferred = self._layout(place), self._inferred_origin(place)
        is_as_it_was = layout == as_is(len(layout.order))
        origin = stated or (axis_names(port) if is_as_it_was else None) or inferred
        return self._in_layout(port, place.value, layout, origin)

    def _inferred_origin(self, place: Slot) -> str:
        name, node = place.value, place.holder
        is_operand = isinstance(node, Node) and node.op in self._network.dialect.rules
        if name in self._source.constants and is_operand and node.outputs:
            shape, result = self._network.shape(name), node.outputs[0]
            name = result if len(shape) == len(self._network.shape(result)) else name
        return self._origin(name)

    def _origin(self, name: str) -> str:
        origin = self._origins.format(name)
        return origin if origin in _GE_PLAIN else ND

    def _in_layout(self, port: Descriptor, name: str, layout: Layout, origin: str) -> Descriptor:
        value_type = self._source.type(name)
        if port.is_absent:
            port = Descriptor.of(value_type)
        if layout == as_is(len(layout.order)):
            return _with_origin(port, origin)
        formats = _formats(layout, len(value_type.dims), origin)
        assert formats
        port = port.retyped(value_type)
        dims = port.origin_shape or ()
        shape = storage_shape(dims, layout) if layout.tiling else arranged(dims, layout.order, 1)
        origin_format, ranges = Format(formats.origin), port.origin_shape_range
        keeps_ranges = len(ranges) == len(dims) and not layout.tiling
        ranges = arranged(ranges, layout.order, (1, 1)) if keeps_ranges else ()
        return replace(
            port,
            format=formats.storage,
            shape=shape,
            origin_format=origin_format,
            shape_range=ranges,
        )

    def _read(self, place: Slot, port: Descriptor) -> str:
        """Return the name that a value has in the layout of a port that reads it."""
        name, layout = place.value, self._layout(place)
        if name not in self._source.constants:
            return self._names.get((name, layout), name)
        if layout != as_is(len(layout.order)):
            return self._names.get((name, layout)) or self._pack(name, layout, port)
        if name in self._sources:
            record = op_record(self._sources[name])
            outputs = tuple(_with_origin(own, port.origin_format.name) for own in record.outputs)
            self._sources[name] = changed(self._sources[name], outputs=outputs)
        return name

    def _pack(self, name: str, layout: Layout, port: Descriptor) -> str:
        value_type, suffix = self._source.type(name), f"_{port.format.name}"
        result = self._names[name, layout] = self._fresh(name + suffix)
        self._types[result] = value_type
        tensor = self._source.constants[name].reshaped(value_type.dims)
        self._constants[result] = packed(tensor, layout)
        own = self._in_layout(ABSENT, name, layout, port.origin_format.name)
        op_name = (self._sources[name].name if name in self._sources else name) + suffix
        record = OpRecord(outputs=(own,))
        self._sources[result] = Node("Const", (), (result,), {}, op_name, GE_DOMAIN, origin=record)
        return result

    def _conversions(self, place: Slot) -> list[Node]:
        """Return a value's TransData. As in GE, each goes to or from its origin format."""
        value = place.value
        ports = self._network.layouts(value) if value else {}
        if len(ports) < 2:
            return []
        home, *others = ports
        plain = as_is(len(self._network.shape(value)))
        self._names[value, home] = value
        nodes = []
        for target in dict.fromkeys((plain, *others)):
            if target != home:
                reason = conversion_reason(
                    self._choices, ports[home], ports.get(target, ports[others[0]])
                )
                source = home if target == plain else plain
                nodes.append(self._trans_data(value, source, target, reason))
        return nodes

    def _trans_data(self, value: str, source: Layout, target: Layout, reason: str) -> Node:
        is_packing = source == as_is(len(source.order))
        stored = self._in_layout(
            ABSENT, value, target if is_packing else source, self._origin(value)
        )
        plain = Descriptor.of(self._source.type(value), stored.origin_format)
        before, after = (plain, stored) if is_packing else (stored, plain)
        result = self._names[value, target] = self._fresh(f"{value}_{after.format.name}")
        self._types[result] = self._source.type(value)
        attrs = {
            "src_format": before.format.name,
            "dst_format": after.format.name,
            "groups": stored.format.sub or 1,
            REASON: reason,
        }
        name, record = f"trans_{result.replace(':', '_')}", OpRecord((before,), (after,))
        inputs = (self._names[value, source],)
        return Node("TransData", inputs, (result,), attrs, name, GE_DOMAIN, origin=record)


def _filled(ports: Sequence[Descriptor], count: int) -> list[Descriptor]:
    return [*ports[:count], *[ABSENT] * (count - len(ports))]


def _with_origin(port: Descriptor, origin: str) -> Descriptor:
    """Give a port that has no origin format one. As in GE, a blank storage format takes it too."""
    if origin not in PLAIN or port.origin_format.name in PLAIN:
        return port
    storage = Format(origin) if port.format.name == ND else port.format
    return port if storage.name != origin else replace(port, origin_format=storage, format=storage)
