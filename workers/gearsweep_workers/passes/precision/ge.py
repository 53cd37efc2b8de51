"""Precision in GE's operators."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ge.attributes import DataType
from gearsweep_workers.ge.descriptors import Descriptor
from gearsweep_workers.ge.records import OpRecord, all_producers, graph_record, op_record
from gearsweep_workers.ge_lowering.edits import changed, ge_ties, new_op
from gearsweep_workers.ge_lowering.lowering import Lowering, check_runnable, lowerable
from gearsweep_workers.ge_lowering.storage import is_converted
from gearsweep_workers.ge_lowering.table import FAMILIES, OPERATORS, unknown_attributes
from gearsweep_workers.ir.dtypes import HALVES, DType
from gearsweep_workers.ir.graph import GE_DOMAIN, Graph, Model, Node
from gearsweep_workers.ops.operators import family
from gearsweep_workers.ops.ports import Tie
from gearsweep_workers.passes.precision.dialect import OnnxForm
from gearsweep_workers.specialise.specialiser import Memo

# Their parameters and statistics, or their scales, are float32 whatever their data is.
_DATA_ONLY = family("BatchNorm BatchNorm3D BatchNormV3 BNInfer Resize")
_WITH_WIDE_OUTPUT = {"RmsNorm": 1, "AddRmsNorm": 1, "Cast": 0}
_WITHOUT_BFLOAT16 = family("Einsum ResizeBilinearV2 ResizeBilinearV2D TopK TopKV2")
_TYPE_ATTRIBUTES = {"T": 0, "SrcT": 0, "Tparams": 0, "dtype": -1}
"""Those that repeat the type of a port: the first input, or the last output."""


def _operators(*families: str, plus: str = "") -> frozenset[str]:
    names = [row.name for each in families for row in FAMILIES[each]] + plus.split()
    return frozenset(f"{GE_DOMAIN}.{name}" for name in names)


class GeDialect:
    exact = _operators(
        "Shapes, types and formats",
        "Joining, cutting and indexing",
        plus="Abs MaxPool MaxPoolV3 Maximum Minimum Neg Relu Select SelectV2",
    ) - {"ge.Range"}
    products = _operators("Convolutions", "Matrix products")
    keeps_output_names = False

    def __init__(self, model: Model) -> None:
        self._outputs = model.graph.outputs
        self._ports = all_producers(model.graph)
        for name, port in self._ports.items():
            if is_converted(port):
                raise Unsupported(
                    f"{name!r} is stored as {port.format} already, and block sizes depend on the "
                    "type: set the precision of a graph of an earlier stage"
                )
        if any(tensor.data is None for tensor in model.constants.values()):
            raise Unsupported("the file leaves out weights, and their range decides the precision")

    def narrow_ports(self, node: Node, model: Model, dtype: int) -> Iterable[int] | str:
        if node.op not in OPERATORS or unknown_attributes(node):
            return "its types are not declared"
        if node.op in _WITHOUT_BFLOAT16 and dtype == DType.BFLOAT16:
            return "gearsweep knows no bfloat16 form of it"
        reads = len(node.inputs)
        if node.op in _DATA_ONLY:
            return 0, reads
        if not any(model.type(name).dtype == DType.FLOAT for name in node.inputs):
            return ()  # An attribute or a default decides the type.
        wide = _WITH_WIDE_OUTPUT.get(node.op)
        return [*range(reads), *(reads + at for at in range(len(node.outputs)) if at != wide)]

    def ties(self, node: Node, model: Model) -> Iterable[Tie]:
        return (tie for tie in ge_ties(node) if len(tie.slots) > 1)

    def ge_types(self, node: Node, model: Model) -> Sequence[str]:
        return (node.op,)

    def cast(self, name: str, value: str, result: str, dtype: int) -> Node:
        attrs = {"dst_type": int(DataType.from_onnx(dtype))}
        return new_op("Cast", name.replace(":", "_"), [value], [result], attrs)

    def completed(self, model: Model, origins: Mapping[str, str]) -> Model:
        def port(name: str) -> Descriptor:
            known = self._ports.get(origins.get(name, name))
            return Descriptor.of(model.type(name), *([known.origin_format] if known else []))

        def node_completed(node: Node) -> Node:
            if not origins.keys().isdisjoint(node.outputs):
                inputs, outputs = tuple(map(port, node.inputs)), tuple(map(port, node.outputs))
                return changed(node, inputs=inputs, outputs=outputs)
            graphs = {slot: graph_completed(graph) for slot, graph in node.graphs.items()}
            return _with_types_restated(node.replace(graphs=graphs), model)

        def graph_completed(graph: Graph) -> Graph:
            record = graph_record(graph)
            sources = {n: _with_types_restated(op, model) for n, op in record.sources.items()}
            for name in (name for node in graph.nodes for name in node.inputs):
                if name in model.constants and name in origins:
                    own, label = OpRecord(outputs=(port(name),)), name.replace(":", "_")
                    sources[name] = Node("Const", (), (name,), {}, label, GE_DOMAIN, origin=own)
            sink = record.sink
            if sink and len(sink.inputs) == len(graph.outputs):
                sink = sink.replace(graph.outputs)
            record = replace(record, sources=sources, sink=sink)
            return replace(graph, nodes=list(map(node_completed, graph.nodes)), origin=record)

        return replace(model, graph=graph_completed(model.graph))

    def onnx_form(self, model: Model) -> OnnxForm:
        source = lowerable(model)
        lowering = Lowering(source, Memo.of(source))
        lowered = lowering.lower({}, self._outputs)
        check_runnable(lowered)
        return OnnxForm(lowered, lowering.resolve)


def _with_types_restated(node: Node, model: Model) -> Node:
    """Make the descriptors, and the attributes that repeat them, follow a value that narrowed."""
    values, record = (*node.inputs, *node.outputs), op_record(node)
    attrs = {
        name: type(node.attrs[name])(DataType.from_onnx(model.type(values[at]).dtype))
        for name, at in _TYPE_ATTRIBUTES.items()
        if node.attrs.get(name) == DataType.from_onnx(DType.FLOAT)
        and model.type(values[at]).dtype in HALVES
    }

    def retyped(ports: Sequence[Descriptor], names: Sequence[str]) -> tuple[Descriptor, ...]:
        pairs = zip(ports, names, strict=False)
        own = [port.retyped(model.type(name)) if name else port for port, name in pairs]
        return *own, *ports[len(own) :]

    inputs, outputs = retyped(record.inputs, node.inputs), retyped(record.outputs, node.outputs)
    return changed(node, attrs=attrs, inputs=inputs, outputs=outputs)
