"""Gears as the branches of a Case that a table of their values chooses among."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ge import enums
from gearsweep_workers.ge.attributes import descriptor_of
from gearsweep_workers.ge.descriptors import Descriptor
from gearsweep_workers.ge.records import (
    PARENT_INDEX,
    GraphRecord,
    OpRecord,
    data_op,
    graph_record,
    op_record,
    output_ports,
    producers,
)
from gearsweep_workers.ge_lowering.edits import changed, new_op, value_names
from gearsweep_workers.ge_lowering.storage import axis_names
from gearsweep_workers.ir.dtypes import DType, Type
from gearsweep_workers.ir.edits import defined_names
from gearsweep_workers.ir.graph import GE_DOMAIN, Graph, Model, Node
from gearsweep_workers.ir.tensors import Tensor

INSERTED = {"mbatch-inserted-node": True}
OPEN_DIMS = "_mbatch_origin_input_dims"
"""A Data's shape, with -1 where a gear sets it. In a branch, it keeps GE's shape inference from
giving the Data the shape of the Case's input, which is the largest gear's."""
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_MAX_INT32 = 2**31 - 1


class CaseBranch(NamedTuple):
    """One gear's graph, the values that select it, and what it is called in the Case."""

    model: Model
    graph: Graph
    values: Sequence[int]
    name: str
    suffix: str


class CaseBuilder:
    """Collects the types and constants of a merged model, which starts as its first gear."""

    def __init__(self, first: Model) -> None:
        self.names = value_names(first)
        self.types = dict(first.types)
        self.constants = dict(first.constants)

    def value(self, hint: str, value_type: Type) -> str:
        name = self.names.fresh(hint)
        self.types[name] = value_type
        return name

    def selector(self, stem: str, key: str, branches: Sequence[CaseBranch]) -> Node:
        """Return the MapIndex that turns a gear's values into its number."""
        numbers = [number for branch in branches for number in branch.values]
        if max(numbers) > _MAX_INT32:
            raise Unsupported(f"GE's table of gears is int32, and cannot hold {max(numbers)}")
        tensor = Tensor.of(numbers, DType.INT32)
        table = self.value(f"{stem}_const", tensor.type)
        self.constants[table] = tensor
        index = self.value(f"{stem}_mapindex:0", Type(DType.INT32, ()))
        return new_op("MapIndex", f"{stem}_mapindex", (key, table), (index,), INSERTED)

    def case(
        self,
        name: str,
        index: str,
        branches: Sequence[CaseBranch],
        inputs: Mapping[str, Mapping[str, Any]],
        positions: Sequence[int],
        join: Callable[[Sequence[Type]], Type],
        attrs: Mapping[str, Any],
    ) -> Node:
        """Return a Case that takes the inputs and shared constants, and gives some outputs.

        `inputs` has the attributes of each one's Data in the branches.
        `positions` says which outputs, and `join` gives each one type from those in the gears.
        """
        passed = {**inputs, **{name: {} for name in _shared_constants(branches)}}
        graphs = {
            f"branches{number}": self._branch(branch, passed, positions)
            for number, branch in enumerate(branches)
        }
        columns = zip(*(graph.outputs for graph in graphs.values()), strict=True)
        outputs = [
            self.value(f"{name}:{port}", join([self.types[value] for value in column]))
            for port, column in enumerate(columns)
        ]
        ports = [replace(port, parent_index=None) for port in output_ports(graphs["branches0"])]
        stamps = {f"_pred_value_{at}": tuple(branch.values) for at, branch in enumerate(branches)}
        attrs = {"_batch_num": len(branches), **stamps, **INSERTED, **attrs}
        record = OpRecord(outputs=tuple(ports))
        return new_op("Case", name, (index, *passed), outputs, attrs, graphs, record)

    def _branch(
        self, branch: CaseBranch, passed: Mapping[str, Mapping[str, Any]], positions: Sequence[int]
    ) -> Graph:
        gear, graph, suffix = branch.model, branch.graph, branch.suffix
        read = [name for node in graph.walk() for name in node.inputs]
        read += [name for nested in graph.all_graphs() for name in nested.outputs]
        held = [name for name in read if name in gear.constants]
        values = {
            name: self.value(name + suffix, gear.type(name))
            for name in dict.fromkeys([*defined_names(graph), *held])
        }
        self.constants |= {values[n]: gear.constants[n] for n in set(held).difference(passed)}
        copy = _copied(graph, values, suffix)
        sources, ports = dict(graph_record(copy).sources), producers(graph)
        for index, name in enumerate(passed):
            own = sources.get(values[name])
            port = ports.get(name) or _port_of(gear, name)
            attrs = {"index": index, PARENT_INDEX: index + 1, **passed[name]}
            data = data_op(own.name if own else values[name], values[name], port, attrs)
            sources[values[name]] = changed(data, controls=op_record(own).controls if own else ())
        outputs = tuple(copy.outputs[position] for position in positions)
        ends = [
            replace(
                ports.get(graph.outputs[at]) or _port_of(gear, graph.outputs[at]), parent_index=n
            )
            for n, at in enumerate(positions)
        ]
        old = graph_record(copy).sink
        record = OpRecord(tuple(ends), controls=op_record(old).controls if old else ())
        name = old.name if old else f"Node_Output{suffix}"
        sink = Node("NetOutput", outputs, (), {}, name, GE_DOMAIN, origin=record)
        inputs = tuple(values[name] for name in passed)
        origin = GraphRecord(sources, sink, graph_record(graph).attrs)
        return Graph(copy.nodes, inputs, outputs, branch.name, origin)


def listed(numbers: Sequence[object]) -> str:
    return ",".join(str(-1 if number is None else number) for number in numbers)


def gear_stamps(source: Node, gears: Sequence[Model], at: int = 0) -> dict[str, tuple[str, ...]]:
    """Return the attribute in which a Data or a GetNext lists one output's shape in each gear."""
    port, types = op_record(source).outputs[at], (gear.type(source.outputs[at]) for gear in gears)
    head = f"{axis_names(port) or port.format}:{enums.dtype_text(port.dtype)}:{source.name}"
    entries = (f"{head}:{each.nbytes}:{len(each.dims)}:{listed(each.dims)}" for each in types)
    return {"_all_origin_gears_inputs": tuple(entries)}


def _port_of(gear: Model, name: str) -> Descriptor:
    """Describe a value whose operator is new, and has no descriptors yet."""
    if name in gear.constants:
        return descriptor_of(gear.constants[name])
    return Descriptor.of(gear.type(name))


def _shared_constants(branches: Sequence[CaseBranch]) -> list[str]:
    """Return the constants that every gear has at its top level. A FileConstant is not moved."""
    held = []
    for gear, graph, *_ in branches:
        nested = {name for node in graph.nodes for name in node.reads()[len(node.inputs) :]}
        files = {v for v, node in graph_record(graph).sources.items() if node.op == "FileConstant"}
        read = [*(name for node in graph.nodes for name in node.inputs), *graph.outputs]
        names = (name for name in read if name not in nested and name not in files)
        held.append({name: gear.constants[name] for name in names if name in gear.constants})
    return [name for name, t in held[0].items() if all(other.get(name) is t for other in held)]


def _copied(graph: Graph, values: Mapping[str, str], suffix: str) -> Graph:
    """Rename every value and operator, but for variables: their names are what they are."""
    record = graph_record(graph)
    kept = {node.name for node in graph.nodes if node.op in _VARIABLES}

    def name_of(name: str) -> str:
        return name if name in kept else name + suffix

    def mapped(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(values.get(name, name) for name in names)

    def copy(node: Node) -> Node:
        graphs = {slot: _copied(body, values, suffix) for slot, body in node.graphs.items()}
        moved = node.replace(mapped(node.inputs), mapped(node.outputs), graphs=graphs)
        controls = tuple(map(name_of, op_record(node).controls))
        return changed(moved, name_of(node.name or node.op), controls=controls, position=None)

    sources = {values[name]: copy(node) for name, node in record.sources.items() if name in values}
    origin = GraphRecord(sources, record.sink and copy(record.sink), record.attrs)
    nodes = list(map(copy, graph.nodes))
    return Graph(nodes, mapped(graph.inputs), mapped(graph.outputs), graph.name + suffix, origin)
