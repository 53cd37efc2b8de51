"""From a GE graph and its inputs' shapes to ONNX, by way of the operator table."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy.typing as npt

from gearsweep_workers.contract.errors import BadInput, InvalidGear, Unsupported
from gearsweep_workers.ge.attributes import GeTensor
from gearsweep_workers.ge.descriptors import Descriptor
from gearsweep_workers.ge.records import all_producers, op_record, producers
from gearsweep_workers.ge_lowering import storage
from gearsweep_workers.ge_lowering.node_view import GeNodeView
from gearsweep_workers.ge_lowering.seeded_weights import SeededWeights, constant_names
from gearsweep_workers.ge_lowering.table import (
    OPERATORS,
    check_declaration,
    data_format,
    input_ports,
    recovered,
)
from gearsweep_workers.ge_lowering.table.control_flow import run_subgraph
from gearsweep_workers.ir.dtypes import FLOATS, DType, InputShapes, Shape, Type
from gearsweep_workers.ir.edits import defined_names, live_nodes
from gearsweep_workers.ir.graph import EMPTY, GE_DOMAIN, Graph, Model, Node
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.ops.signatures import Contradiction
from gearsweep_workers.specialise.specialiser import Memo, Specialiser

OPSET = 20
_OPSET_WITH_BFLOAT16 = 22


def lowerable(model: Model, seeded_weights: SeededWeights | None = None) -> Model:
    """Return a GE model as a lowering's source: with its constants in their origin formats."""
    ports = all_producers(model.graph)
    names, constants = constant_names(model), {}
    for value, tensor in model.constants.items():
        port = ports.get(value, Descriptor())
        if port.is_blank and isinstance(tensor, GeTensor):
            port = tensor.descriptor
        try:
            tensor = storage.unpacked(tensor, model.type(value), port)
        except Unsupported as error:
            raise Unsupported(f"constant {names[value]!r} cannot be read: {error}") from None
        if tensor.data is None and seeded_weights:
            tensor = seeded_weights.find(names[value], tensor.type) or tensor
        constants[value] = tensor
    has_bfloat16 = any(known.dtype == DType.BFLOAT16 for known in model.types.values())
    opset = _OPSET_WITH_BFLOAT16 if has_bfloat16 else OPSET
    return Model(model.graph, model.types, constants, {"": opset})


class Lowering(Specialiser):
    """A specialiser that takes GE operators too. A GE value stands for its origin form.

    An operator that has no meaning here stays in the result as it is, in GE's domain.
    """

    def __init__(
        self,
        source: Model,
        memo: Memo,
        *,
        types_dead_branches: bool = False,
        runs_conversions: bool = False,
    ) -> None:
        super().__init__(source, memo)
        self.found: dict[str, Type] = {}
        """The type of each GE value that an input or an operator gives."""
        self.views: dict[str, GeNodeView] = {}
        """The operators that were lowered, by their first outputs."""
        self.carried: dict[str, str] = {}
        """A remark on one operator of each type that has no meaning here."""
        self._types_dead_branches = types_dead_branches
        self._runs_conversions = runs_conversions
        self._view: GeNodeView | None = None
        self._producers: dict[str, GeNodeView | None] = {}

    def lower(
        self,
        shapes: InputShapes,
        outputs: Sequence[str] | None = None,
        given: Mapping[str, Tensor] = EMPTY,
    ) -> Model:
        """Return ONNX whose ports are stored as the graph's are.

        `outputs` names the first outputs and drops any others. `given` fixes inputs' values.
        """
        graph, ports = self.source.graph, producers(self.source.graph)
        inputs = tuple(name for name in graph.inputs if name not in given)
        for name, tensor in given.items():
            self.add_constant(name, tensor)
        self.found |= {
            name: Type(self.source.type(name).dtype, shapes.get(name, self.source.type(name).shape))
            for name in inputs
        }
        for name in inputs:
            dtype, shape, _ = self.found[name]
            port = ports.get(name, Descriptor())
            self.declare(name, Type(dtype, storage.stored_shape(port, shape)))
            if storage.is_converted(port):
                self.bind(name, storage.unpack(self, name, shape, port))
        for node in graph.nodes:
            self.add(node)
        results = dict(zip(outputs or graph.outputs, graph.outputs, strict=False))
        stored = {
            name: storage.pack(self, self.resolve(value), ports.get(value, Descriptor()))
            for name, value in results.items()
            if name not in inputs and name not in self.constants
        }
        for name, value in stored.items():
            self.keep(Node("Identity", (value,), (name,)), [self.types[value]])
        lowered = self.graph_like(
            Graph([], inputs, (), graph.name or "graph"), self.nodes, [*results]
        )
        return Model(lowered, self.types, self.constants, self.source.opsets)

    def graph_like(self, source: Graph, nodes: list[Node], outputs: Sequence[str]) -> Graph:
        """Only outputs are compared or exported, so all that they do not need can go."""
        live = live_nodes(nodes, outputs, lambda node: False)
        return Graph(live, source.inputs, tuple(outputs), source.name)

    def fresh(self, hint: str) -> str:
        return super().fresh(f"{self._view.node.name}/{hint}" if self._view else hint)

    def constant(self, values: npt.ArrayLike | Tensor, dtype: int | None = DType.INT64) -> str:
        """Equal constants are one tensor, so that like operators share one inference."""
        if not isinstance(values, Tensor):
            values = self.memo.folder.intern(Tensor.of(values, dtype))
        return super().constant(values)

    def add(self, node: Node) -> None:
        if node.domain == GE_DOMAIN:
            self._add_operator(recovered(node))
            return
        node.origin = node.origin or self._view
        try:
            super().add(node)
        except BadInput as error:
            reason = str(error).rpartition("is not valid ONNX: ")[2]
            raise Unsupported(f"ONNX's {node.op} does not take its inputs ({reason})") from None

    def _add_operator(self, node: Node) -> None:
        outer, values = self._view, [self.resolve(name) for name in node.inputs]
        try:
            results = self._meaning(node, values)
        except InvalidGear as error:
            raise InvalidGear(f"{node}: {error}") from None
        except Unsupported as error:
            results = self._carried_through(node, values, str(error))
        finally:
            self._view = outer
        for name, value in zip(node.outputs, results, strict=False):
            self.bind(name, value)
            self.found[name] = self.types[self.resolve(value)]

    def _meaning(self, node: Node, values: Sequence[str]) -> Sequence[str]:
        if node.op not in OPERATORS:
            raise Unsupported("it is not in gearsweep's table of GE operators")
        declared = OPERATORS[node.op]
        if not all(value in self.types for value in values):
            raise Unsupported("it reads a value that comes later, in a loop of Switch and Merge")
        try:
            check_declaration(node)
            ports = input_ports(node)
            data = ports.get("x") or ports.get("out_backprop")
            rank = len(self.types[values[data[0]]].shape or ()) if data else 0
            # Weakly, since we keep our views, and the collector is off during a conversion.
            self._view = view = GeNodeView(
                weakref.proxy(self),
                node,
                ports,
                values,
                data_format(node, rank),
                self._runs_conversions,
                self._producers.get(node.input(data[0] if data else 0)),
            )
            made = declared.meaning(view)
        except Contradiction as error:
            raise Unsupported(str(error)) from None
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise Unsupported(f"its attributes do not fit its inputs ({error})") from None
        results = [*map(self.resolve, [made] if isinstance(made, str) else made)]
        self._check_results(node, values, results)
        self._type_dead_branches(view)
        self.views.update(dict.fromkeys(node.outputs[:1], view))
        only_passes_on = node.op in ("Identity", "TransData")
        self._producers |= dict.fromkeys(node.outputs, view.producer if only_passes_on else view)
        return [self._widened(view, results[0]), *results[1:]] if node.outputs else []

    def _check_results(self, node: Node, values: Sequence[str], results: Sequence[str]) -> None:
        if len(results) < len(node.outputs):
            raise Unsupported(f"it has {len(node.outputs)} outputs, not {len(results)}")
        empty = [v for v in values if v in self.constants and self.constants[v].data is None]
        if empty and not all(self.types[value].is_static for value in results):
            raise Unsupported(f"its shapes depend on {empty[0]!r}, whose data is not in the file")

    def _widened(self, view: GeNodeView, result: str) -> str:
        """Follow descriptors that say, for instance, float16 in and float32 out."""
        record = op_record(view.node)
        if not (record.inputs and record.outputs) or record.outputs[0].is_blank:
            return result
        given, wanted = record.inputs[0].type.dtype, record.outputs[0].type.dtype
        follows = given == view.dtype(view.values[0]) == view.dtype(result)
        is_product = view.node.op.startswith(("Conv", "MatMul", "BatchMatMul", "FullyConnection"))
        return view.cast(result, wanted) if is_product and follows and wanted in FLOATS else result

    def _type_dead_branches(self, view: GeNodeView) -> None:
        """A branch that a constant rules out is still in the gear, and has descriptors too."""
        for graph in view.node.graphs.values() if self._types_dead_branches else ():
            if self.found.keys().isdisjoint(defined_names(graph)):
                with self.subgraph(), suppress(InvalidGear, Unsupported):
                    run_subgraph(view, graph)

    def _carried_through(self, node: Node, values: Sequence[str], reason: str) -> Sequence[str]:
        """Keep an operator that has no meaning here, if the shapes that it has stored hold."""
        self._view = None
        outputs = [self.source.type(name) for name in node.outputs]
        is_static = all(output.is_static for output in outputs)
        ports = dict(enumerate(op_record(node).inputs))
        for position, (name, value) in enumerate(zip(node.inputs, values, strict=True)):
            port = ports.get(position, Descriptor())
            stored = self.source.type(name) if port.is_blank else port.type
            now = self.types.get(value, stored)
            is_fixed = value in self.constants or now.shape == stored.shape
            if name and not (is_fixed or (is_static and _fits(now.shape, stored.shape))):
                raise Unsupported(
                    f"{node} cannot take new shapes, since {reason}: its input {name!r} is "
                    f"{now} here, and its stored shapes are for {stored}"
                )
        if any(output.shape is None for output in outputs):
            raise Unsupported(f"{node} has no stored shapes and gets none, since {reason}")
        results = tuple(self.fresh(name) for name in node.outputs)
        self.keep(Node(node.op, (*values,), results, {}, node.name, GE_DOMAIN, doc=reason), outputs)
        self.carried.setdefault(node.op, f"{node} keeps its stored shapes, since {reason}")
        return results


def _fits(shape: Shape | None, stored: Shape | None) -> bool:
    if shape is None or stored is None or len(shape) != len(stored):
        return False
    return all(want in (None, size) for size, want in zip(shape, stored, strict=True))


def check_runnable(lowered: Model) -> None:
    """Raise Unsupported for a lowering that is not all standard ONNX with data."""
    if not lowered.graph.outputs:
        raise Unsupported("the graph has no outputs")
    for node in lowered.graph.walk():
        if node.domain:
            raise Unsupported(f"{node} has no ONNX form, since {node.doc}")
        for name in node.inputs:
            if name in lowered.constants and lowered.constants[name].data is None:
                raise Unsupported(f"the file does not hold the data of the constant {name!r}")
