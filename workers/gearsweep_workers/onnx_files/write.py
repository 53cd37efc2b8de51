"""From the shared graph to ONNX files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper

from gearsweep_workers.dtypes import UNKNOWN, DType
from gearsweep_workers.errors import Unsupported
from gearsweep_workers.graph import OUR_DOMAIN, Function, Graph, Model, Names, Node
from gearsweep_workers.onnx_files.protos import attribute_protos, type_proto
from gearsweep_workers.source import GearWriter
from gearsweep_workers.tensors import Data, Tensor
from gearsweep_workers.wire import LIFT_FROM_BYTES, MAX_MESSAGE_BYTES, field_head

WEIGHTS_FILE = "weights.bin"
_ALIGNMENT = 64
_LONGEST_INLINE_LIST = 4096
_IR_WITH_UNLISTED_CONSTANTS = 4
_IR_WITH_OVERLOADS = 10


class OnnxWriter(GearWriter):
    def __init__(self, folder: Path, *, embed_weights: bool = False) -> None:
        self._folder = folder
        self._embed_weights = embed_weights
        self._offsets: dict[Data, int] = {}

    def write(self, model: Model, stem: str) -> Path:
        encoder = _Encoder(model)
        proto = encoder.model_proto()
        weights = {}
        for name, tensor, home in encoder.used_constants(proto.graph):
            if _stays_inline(tensor):
                home.initializer.append(tensor.proto(name))
            else:
                weights[name] = tensor
        path = self._folder / f"{stem}.onnx"
        if self._embed_weights:
            _write_embedded(path, proto, weights)
        else:
            self._share(weights, proto.graph)
            path.write_bytes(proto.SerializeToString())
        return path

    def _share(self, weights: dict[str, Tensor], graph: GraphProto) -> None:
        if any(tensor.data not in self._offsets for tensor in weights.values()):
            with (self._folder / WEIGHTS_FILE).open("ab") as file:
                for tensor in weights.values():
                    self._store(tensor, file)
        for name, tensor in weights.items():
            proto = graph.initializer.add(
                name=name,
                data_type=tensor.dtype,
                dims=tensor.shape,
                data_location=TensorProto.EXTERNAL,
            )
            proto.external_data.add(key="location", value=WEIGHTS_FILE)
            proto.external_data.add(key="offset", value=str(self._offsets[tensor.data]))
            proto.external_data.add(key="length", value=str(tensor.nbytes))

    def _store(self, tensor: Tensor, file: BinaryIO) -> None:
        if tensor.data not in self._offsets:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            tensor.write_to(file)
            self._offsets[tensor.data] = offset


def _stays_inline(tensor: Tensor) -> bool:
    """Shape inference reads lists such as Split's sizes, and does not open external data."""
    if tensor.dtype == DType.INT64 and len(tensor.shape) == 1:
        return tensor.size <= _LONGEST_INLINE_LIST
    return tensor.nbytes < LIFT_FROM_BYTES or tensor.dtype == DType.STRING


def _write_embedded(path: Path, proto: ModelProto, weights: dict[str, Tensor]) -> None:
    """Write the framing by hand, so that weights go from file to file, and are never held whole."""
    heads = []
    for name, tensor in weights.items():
        head = TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape).SerializeToString()
        head += field_head(TensorProto.RAW_DATA_FIELD_NUMBER, tensor.nbytes)
        length = len(head) + tensor.nbytes
        heads.append(field_head(GraphProto.INITIALIZER_FIELD_NUMBER, length) + head)
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    length = len(graph) + sum(map(len, heads)) + sum(t.nbytes for t in weights.values())
    start = proto.SerializeToString() + field_head(ModelProto.GRAPH_FIELD_NUMBER, length)
    if len(start) + length > MAX_MESSAGE_BYTES:
        raise Unsupported(
            f"the gear would take {length / 2**30:.1f} GiB, and an ONNX file holds 2 GiB at most: "
            "use --weights shared"
        )
    with path.open("wb") as file:
        file.write(start + graph)
        for head, tensor in zip(heads, weights.values(), strict=True):
            file.write(head)
            tensor.write_to(file)


class _Encoder:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._read_by: list[tuple[GraphProto, set[str]]] = []
        self._names: Names | None = None

    def model_proto(self) -> ModelProto:
        model = self._model
        opsets = model.opsets | ({OUR_DOMAIN: 1} if model.functions else {})
        imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
        proto = ModelProto()
        if isinstance(model.origin, ModelProto):
            proto.CopyFrom(model.origin)
        else:
            proto.producer_name = "gearsweep"
            proto.ir_version = helper.find_min_ir_version_for(imports, ignore_unknown=True)
        least = _IR_WITH_OVERLOADS if model.functions else _IR_WITH_UNLISTED_CONSTANTS
        proto.ir_version = max(proto.ir_version, least)
        proto.opset_import.extend(imports)
        self._graph(model.graph, proto.graph)
        for function in model.functions:
            self._function(function, proto)
        return proto

    def used_constants(self, root: GraphProto) -> Iterator[tuple[str, Tensor, GraphProto]]:
        """Yield each constant that is read, with the one graph that reads it, or else the root."""
        homes: dict[str, GraphProto] = {}
        for graph, names in self._read_by:
            for name in self._model.constants.keys() & names:
                homes[name] = root if name in homes else graph
        for name, tensor in self._model.constants.items():
            if name in homes:
                yield name, tensor, homes[name]

    def _function(self, function: Function, model: ModelProto) -> None:
        proto = model.functions.add(
            name=function.name,
            domain=function.domain,
            overload=function.overload,
            input=function.body.inputs,
            output=function.body.outputs,
            opset_import=model.opset_import,
        )
        self._nodes(function.body.nodes, proto.node)

    def _graph(self, graph: Graph, proto: GraphProto) -> None:
        types = self._model.types
        proto.name = graph.name
        self._nodes(graph.nodes, proto.node)
        self._read_by.append((proto, {*graph.outputs}.union(*[n.inputs for n in graph.nodes])))
        for name in graph.inputs:
            proto.input.add(name=name, type=type_proto(types.get(name, UNKNOWN)))
        produced = {name: None for node in graph.nodes for name in node.outputs if name}
        for name in graph.outputs:
            declared = type_proto(types.get(name, UNKNOWN))
            if name in produced:
                del produced[name]
            elif graph is not self._model.graph:
                name = self._copied(name, proto)
            proto.output.add(name=name, type=declared)
        add_value = proto.value_info.add
        for name in produced:
            if (value_type := types.get(name, UNKNOWN)) != UNKNOWN:
                add_value(name=name, type=type_proto(value_type))

    def _copied(self, name: str, proto: GraphProto) -> str:
        """ONNX wants each output of a subgraph to come from a node of its own."""
        self._names = self._names or Names([*self._model.types, *self._model.constants])
        copy = self._names.fresh(f"{name}_result")
        proto.node.add(op_type="Identity", input=[name], output=[copy])
        return copy

    def _nodes(
        self, nodes: Iterable[Node], protos: RepeatedCompositeFieldContainer[NodeProto]
    ) -> None:
        for node in nodes:
            proto = protos.add(op_type=node.op, input=node.inputs, output=node.outputs)
            attrs = node.attrs
            if node.name:
                proto.name = node.name
            if node.domain:
                proto.domain = node.domain
                if node.domain == OUR_DOMAIN and "overload" in attrs:
                    attrs = dict(attrs)
                    proto.overload = attrs.pop("overload")
            if node.doc:
                proto.doc_string = node.doc
            if attrs:
                proto.attribute.extend(attribute_protos(attrs))
            if node.graphs:
                for slot, body in node.graphs.items():
                    self._graph(body, proto.attribute.add(name=slot, type=AttributeProto.GRAPH).g)
