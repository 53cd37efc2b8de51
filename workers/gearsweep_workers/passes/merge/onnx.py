"""One standard ONNX model that holds every gear and picks one by the shapes of its inputs."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ir.dtypes import FLOATS, DType, Shape, Type
from gearsweep_workers.ir.edits import defined_names, renamed
from gearsweep_workers.ir.graph import OUR_DOMAIN, Function, Graph, Model, Node
from gearsweep_workers.ir.tensors import Tensor, numpy_type
from gearsweep_workers.ops import operators
from gearsweep_workers.ops.builder import Builder
from gearsweep_workers.specialise.control_flow import union

_OLDEST_OPSET = 7
"""Before it, the nodes that pick a gear cannot be written so that ONNX Runtime runs them."""
_ONLY_LOST_HINTS = (operators.UNARY | operators.BROADCASTS | {"Gemm"}) - {"Cast", "PRelu"}
"""On the way to that opset, these lost `consumed_inputs` or `broadcast`, and mean the same."""
_IF_WITH_UNLIKE_BRANCHES = 11
"""Before this opset, the two branches of an If may not declare different shapes."""
_LOOKUP = "no gear has these input shapes"
"""The name of the node that fails on other shapes, which the runtime's error then quotes."""


def merge_gears(gears: Sequence[Model]) -> Model:
    is_too_old = len(gears) > 1 and gears[0].opsets.get("", 1) < _OLDEST_OPSET
    return _Merger([_in_oldest_opset(gear) if is_too_old else gear for gear in gears]).merged()


def _in_oldest_opset(gear: Model) -> Model:
    graph, own = renamed(gear.graph, {}, ""), gear.opsets.get("", 1)
    for node in graph.walk():
        old, new = (operators.schema(node.op, opset, node.domain) for opset in (own, _OLDEST_OPSET))
        if node.domain or not (old and new) or old.since_version == new.since_version:
            continue
        if node.op not in _ONLY_LOST_HINTS or "axis" in node.attrs:
            raise Unsupported(
                f"--merge needs opset {_OLDEST_OPSET} or later, where {node} of opset {own} has "
                "another form: upgrade the model with onnx.version_converter"
            )
        node.attrs = {name: value for name, value in node.attrs.items() if name in new.attributes}
    return replace(gear, graph=graph, opsets=gear.opsets | {"": _OLDEST_OPSET})


def merged_gears(model: Model) -> list[dict[str, Shape]]:
    """Read back the table that `merge_gears` wrote, a row for each gear. Other models have none."""
    nodes = model.graph.nodes
    compared = (node.input(0) for node in nodes if node.qualified_op == "Equal")
    table = model.constants.get(next(compared, ""))
    if table is None or not any(node.name == _LOOKUP for node in nodes):
        return []
    ranks = {name: len(model.type(name).shape or ()) for name in model.graph.inputs}
    return [
        {name: tuple(itertools.islice(row, rank)) for name, rank in ranks.items()}
        for row in map(iter, table.array().tolist())
    ]


class _Merger(Builder):
    def __init__(self, gears: Sequence[Model]) -> None:
        super().__init__(gears[0])
        self._gears = gears
        self._inputs = gears[0].graph.inputs
        self._outputs = gears[0].graph.outputs
        self._types: dict[str, Type] = {}
        self._constant_names: dict[Tensor, str] = {}
        self._functions: list[Function] = []

    def merged(self) -> Model:
        for name in (*self._inputs, *self._outputs):
            self._types[name] = reduce(union, (gear.type(name) for gear in self._gears))
        for name in self._inputs:
            is_static = all(gear.type(name).is_static for gear in self._gears)
            if self._types[name].shape is None or not is_static:
                raise Unsupported(
                    f"--merge needs input {name!r} static and of one rank in all gears"
                )
        if all(self._types[name].is_static for name in self._inputs):
            return self.source  # One gear: its declared shapes already refuse all others.
        # An output may be listed twice, or be an input, but cannot be defined twice.
        self._outputs = tuple(dict.fromkeys(n for n in self._outputs if n not in self._inputs))
        can_spoil = all(_spoilt_value(self._types[name]) is not None for name in self._outputs)
        self._choose(self._gear_number(), range(len(self._gears) + can_spoil), self._outputs)
        graph = replace(self.source.graph, nodes=self.nodes)
        return replace(self.as_model(graph, self._types), functions=self._functions)

    def _gear_number(self) -> str:
        """Look the shapes up. If no gear has them, that gives the number after the last.

        ONNX Runtime then fails on an index that is out of range, and other runtimes go on.
        """
        count = len(self._gears)
        table = [[d for name in self._inputs for d in gear.type(name).dims] for gear in self._gears]
        key = self.op("Concat", *(self.op("Shape", name) for name in self._inputs), axis=0)
        differs = self.op("Not", self.op("Equal", self.constant(table), key))
        differs = self.op("Cast", differs, to=DType.FLOAT)
        misses = self.op("ReduceSum", differs, axes=[1], keepdims=0)
        no_gear = self.constant([0.5], DType.FLOAT)
        best = self.op("ArgMin", self.op("Concat", misses, no_gear, axis=0), axis=0, keepdims=0)
        # Not a Reshape that cannot fit: OpenVINO may swallow that, and repeat its last outputs.
        checked, numbers = self.fresh("gear"), self.constant(np.arange(count), DType.FLOAT)
        self.add(Node("Gather", (numbers, best), (checked,), name=_LOOKUP))
        return self.op("Max", checked, self.op("Cast", best, to=DType.FLOAT))

    def _choose(self, number: str, among: range, outputs: tuple[str, ...]) -> None:
        """Halve the candidates, because protobuf cannot nest a hundred Ifs."""
        middle = len(among) // 2
        is_low = self.op("Less", number, self.constant(among[middle], DType.FLOAT))
        halves = {"then_branch": among[:middle], "else_branch": among[middle:]}
        graphs = {slot: self._branch(number, half) for slot, half in halves.items()}
        self.add(Node("If", (is_low,), outputs, graphs=graphs))

    def _branch(self, number: str, among: range) -> Graph:
        if len(among) == 1:
            is_gear = among[0] < len(self._gears)
            return self._with_like_shapes(self._gear(among[0]) if is_gear else self._none(), number)
        gears = (
            self._gears[among.start : among.stop] if among.stop <= len(self._gears) else self._gears
        )
        outputs = tuple(self.fresh(name) for name in self._outputs)
        for output, name in zip(outputs, self._outputs, strict=True):
            self._types[output] = reduce(union, (_in_a_branch(gear, name) for gear in gears))
        with self.subgraph() as nodes:
            self._choose(number, among, outputs)
        return Graph(nodes, (), outputs, f"gears_{among[0]}_to_{among[-1]}")

    def _gear(self, index: int) -> Graph:
        gear, suffix = self._gears[index], f"_gear_{index}"
        names = {name: self.fresh(name + suffix) for name in defined_names(gear.graph)}
        self._types |= {new: gear.type(name) for name, new in names.items()}
        self._types |= {names[n]: _in_a_branch(gear, n) for n in self._outputs if n in names}
        for name, tensor in gear.constants.items():
            if tensor not in self._constant_names:
                self._constant_names[tensor] = shared = self.fresh(name)
                self.add_constant(shared, tensor)
                self._types[shared] = tensor.type
            names[name] = self._constant_names[tensor]
        with self.subgraph() as nodes:
            for name in self._inputs:
                if self._types[name].is_static:
                    names[name] = name
                else:
                    self.add(self._pinned(name, gear.type(name), names[name]))
        body = renamed(gear.graph, names, suffix)
        _call_own_functions(body, suffix)
        for function in gear.functions:
            own = renamed(function.body, {}, "")
            _call_own_functions(own, suffix)
            overload = function.overload + suffix
            self._functions.append(Function(function.domain, function.name, overload, own))
        outputs = tuple(names[name] for name in self._outputs)
        return Graph(nodes + body.nodes, (), outputs, f"gear_{index}")

    def _none(self) -> Graph:
        """Give what nobody can take for results: NaN, or else no elements or an extreme integer."""
        outputs = []
        with self.subgraph() as nodes:
            for declared in map(self._types.__getitem__, self._outputs):
                dtype, shape = declared.dtype, declared.shape or ()
                dims = tuple(dim if isinstance(dim, int) else int(dtype in FLOATS) for dim in shape)
                value = np.full((1,) * len(dims), _spoilt_value(declared))
                filled = self.constant(value, DType.FLOAT if dtype in FLOATS else DType.INT32)
                filled = self.op("Tile", filled, self.constant(dims)) if dims else filled
                outputs.append(self.op("Cast", filled, to=dtype))
                self._types[outputs[-1]] = Type(dtype, dims)
        return Graph(nodes, (), tuple(outputs), "no_gear")

    def _with_like_shapes(self, branch: Graph, number: str) -> Graph:
        if self.opset >= _IF_WITH_UNLIKE_BRANCHES:
            return branch
        with self.subgraph() as last:
            outputs = tuple(self._of_hidden_size(name, number) for name in branch.outputs)
        return replace(branch, nodes=branch.nodes + last, outputs=outputs)

    def _of_hidden_size(self, name: str, number: str) -> str:
        result = self.with_hidden_shape(name, self.runtime_zero(number))
        dtype, shape, _ = self._types[name]
        self._types[result] = Type(dtype, shape and (None,) * len(shape))
        return result

    def _pinned(self, name: str, static: Type, result: str) -> Node:
        """Restate an input's shape, so that a branch is static for every reader."""
        attrs = {"allowzero": 1} if 0 in static.dims and self.opset >= 14 else {}
        return Node("Reshape", (name, self.constant(static.dims)), (result,), attrs)


def _in_a_branch(gear: Model, output: str) -> Type:
    """A dynamic gear's scalar may be only its source's word, to which an If would hold it."""
    declared = gear.type(output)
    if declared.shape != () or all(gear.type(n).is_static for n in defined_names(gear.graph)):
        return declared
    return declared._replace(shape=None)


def _spoilt_value(output: Type) -> float | None:
    """Return None for what is not a tensor of plain numbers."""
    if output.composite or output.shape is None or not output.dtype:
        return None
    dtype = numpy_type(output.dtype)
    if dtype.kind == "f" or output.dtype == DType.BFLOAT16:
        return np.nan
    if dtype.kind in "iu":  # Within int32, to which compilers narrow int64.
        limits = np.iinfo(dtype)
        return max(limits.min, -(2**31)) or min(limits.max, 2**31 - 1)
    return 0 if dtype.kind == "b" else None


def _call_own_functions(copy: Graph, suffix: str) -> None:
    for node in copy.walk():
        if node.domain == OUR_DOMAIN:
            node.attrs = {**node.attrs, "overload": node.attrs.get("overload", "") + suffix}
