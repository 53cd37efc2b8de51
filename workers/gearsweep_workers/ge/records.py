"""The side records: what a GE file holds beyond the shared graph.

They are the `origin` of a node, a graph and a model. All are optional when writing.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gearsweep_workers.ge import ir_pb2 as ir
from gearsweep_workers.ge.descriptors import Descriptor
from gearsweep_workers.ir.dtypes import Type
from gearsweep_workers.ir.graph import GE_DOMAIN, Graph, Model, Node

DATA_OPS = frozenset({"Data", "RefData", "AippData", "AnnData"})
CONSTANT_OPS = frozenset({"Const", "Constant", "FileConstant"})
PARENT_INDEX = "_parent_node_index"

_CASES = ("Case", "StatelessCase")
_BRANCHES = ("then_branch", "else_branch")
_SLOTS = {
    "If": _BRANCHES,
    "_If": _BRANCHES,
    "StatelessIf": _BRANCHES,
    "While": ("cond", "body"),
    "_While": ("cond", "body"),
    "StatelessWhile": ("cond", "body"),
    "For": ("body",),
    "PartitionedCall": ("f",),
    "StatefulPartitionedCall": ("f",),
}


@dataclass(frozen=True, slots=True, eq=False)
class OpRecord:
    inputs: tuple[Descriptor, ...] = ()
    outputs: tuple[Descriptor, ...] = ()
    controls: tuple[str, ...] = ()
    """The names of the operators, in the same graph, that must run before this one."""
    stored: ir.OpDef = field(default_factory=lambda: ir.OpDef(has_out_attr=True))
    """The operator as it was read: id, stream, offsets, workspaces and attribute kinds."""
    position: int | None = None
    read_inputs: tuple[str, ...] = ()
    read_attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, eq=False)
class GraphRecord:
    sources: Mapping[str, Node] = field(default_factory=dict)
    """The Data and constant operators, by the name of the value that each one gives."""
    sink: Node | None = None
    """The NetOutput operator. Early graphs have none."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    stored: ir.GraphDef | None = None
    position: int | None = None
    read_outputs: tuple[str, ...] = ()
    read_attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, eq=False)
class ModelRecord:
    attrs: Mapping[str, Any] = field(default_factory=dict)
    unattached: tuple[Graph, ...] = ()
    """Graphs that no operator owns, as in an ONNX-style dump, which does not record owners."""
    missing_graphs: frozenset[str] = frozenset()
    """Subgraphs that operators name and the file leaves out, as a flow model's root does."""
    stored: ir.ModelDef | None = None
    read_types: Mapping[str, Type] = field(default_factory=dict)
    read_attrs: Mapping[str, Any] = field(default_factory=dict)


_NO_OP_RECORD, _NO_GRAPH_RECORD, _NO_MODEL_RECORD = OpRecord(), GraphRecord(), ModelRecord()


def op_record(node: Node) -> OpRecord:
    return node.origin if isinstance(node.origin, OpRecord) else _NO_OP_RECORD


def graph_record(graph: Graph) -> GraphRecord:
    return graph.origin if isinstance(graph.origin, GraphRecord) else _NO_GRAPH_RECORD


def model_record(model: Model) -> ModelRecord:
    return model.origin if isinstance(model.origin, ModelRecord) else _NO_MODEL_RECORD


def with_record(node: Node, record: OpRecord) -> Node:
    copy = node.replace()
    copy.origin = record
    return copy


def data_op(name: str, value: str, port: Descriptor, attrs: Mapping[str, Any]) -> Node:
    return Node("Data", ("",), (value,), attrs, name, GE_DOMAIN, origin=OpRecord((port,), (port,)))


def owns_graphs(op: str) -> bool:
    return op in _SLOTS or op in _CASES


def slot_name(op: str, position: int) -> str:
    """Name a subgraph's key in `node.graphs`. Files give its role only by its position."""
    slots = _SLOTS.get(op, ())
    if position < len(slots):
        return slots[position]
    return f"branches{position}" if op in _CASES else f"subgraph{position}"


def all_graphs(model: Model) -> list[Graph]:
    roots = (model.graph, *model_record(model).unattached)
    return [graph for root in roots for graph in root.all_graphs()]


def all_ops(graph: Graph) -> list[Node]:
    """Return one graph's operators as GE counts them: with Data, constants and NetOutput."""
    record = graph_record(graph)
    return [*record.sources.values(), *graph.nodes, *([record.sink] if record.sink else [])]


def producers(graph: Graph) -> dict[str, Descriptor]:
    """Map each of one graph's values to the descriptor of the port that gives it."""
    return {
        name: port
        for node in all_ops(graph)
        for name, port in zip(node.outputs, op_record(node).outputs, strict=False)
    }


def all_producers(graph: Graph) -> dict[str, Descriptor]:
    """Do the same for a graph and its subgraphs."""
    return {name: port for each in graph.all_graphs() for name, port in producers(each).items()}


def parent_inputs(owner: Node, graph: Graph) -> list[int]:
    """For each input of a subgraph, return the input of its owner that it receives."""
    sources = graph_record(graph).sources
    first = len(owner.inputs) - len(graph.inputs)  # A condition or selector comes before them.
    return [
        sources[name].attrs.get(PARENT_INDEX, default) if name in sources else default
        for default, name in enumerate(graph.inputs, max(first, 0))
    ]


def parent_outputs(graph: Graph) -> list[int]:
    """For each output of a subgraph, return the output of its owner that it feeds."""
    indexes = [port.parent_index for port in output_ports(graph)]
    return [position if index is None else index for position, index in enumerate(indexes)]


def output_ports(graph: Graph) -> list[Descriptor]:
    """Return NetOutput's descriptor for each output of a graph: a blank where it has none."""
    sink = graph_record(graph).sink
    pairs = zip(sink.inputs, op_record(sink).inputs, strict=False) if sink else ()
    stored = [(name, port) for name, port in pairs if name]
    if len(stored) == len(graph.outputs):
        return [port for _, port in stored]
    by_name = dict(stored)
    return [by_name.get(name, Descriptor()) for name in graph.outputs]
