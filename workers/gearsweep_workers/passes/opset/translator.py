"""Carries each node across the changes between its opset and another.

A rule deals with each change of meaning. What is left is told by the schemas: arguments that move
between attributes and inputs, attributes at their defaults, and types that need a wider one. A
node that still does not fit is replaced by ONNX's function body for it, or else refused.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
from onnx import defs

from gearsweep_workers.contract.errors import BadInput, InvalidGear, Unsupported
from gearsweep_workers.contract.options import OPSETS
from gearsweep_workers.ir.dtypes import DType, Shape, Type
from gearsweep_workers.ir.edits import defined_names, renamed
from gearsweep_workers.ir.graph import Graph, Model, Node
from gearsweep_workers.ops import operators
from gearsweep_workers.passes.opset import schemas
from gearsweep_workers.specialise.specialiser import Memo, Specialiser

Outcome = Node | str | tuple[str, ...]
"""The node as the other side of a change has it, or the values that stand for its outputs."""
Rule = Callable[["Translator", Node], Outcome]
Rules = Mapping[int, Mapping[str, Rule]]
"""By the opset that made a change, and by operator."""

_OLDEST_SOURCE = 7
"""Before it, operators broadcast in another way, and ONNX Runtime does not run them."""
_OPSET_OF_RULES = 20
_FORERUNNERS = ("LayerNormalization", "ThresholdedRelu")
"""ONNX Runtime had these before ONNX did, with the same meaning."""
_SMALL_INTEGERS = (DType.BOOL, DType.INT8, DType.UINT8, DType.INT16, DType.UINT16)
_HOLDERS: dict[int, tuple[int, ...]] = {
    **dict.fromkeys(_SMALL_INTEGERS, (DType.INT32, DType.FLOAT)),
    **dict.fromkeys((DType.INT32, DType.UINT32), (DType.INT64, DType.DOUBLE)),
    **dict.fromkeys((DType.FLOAT16, DType.BFLOAT16), (DType.FLOAT, DType.DOUBLE)),
    DType.FLOAT: (DType.DOUBLE,),
}
"""The wider types that hold every value of a type."""


class Inexpressible(Exception):
    """Why a node cannot be written in the opset that was asked for."""


class Translator(Specialiser):
    """Specialises a gear anew, so that static shapes fold away most of what a rewrite adds."""

    def __init__(self, gear: Model, memo: Memo, own_opset: int, up: Rules, down: Rules) -> None:
        """`gear` already names the new opset, and its nodes are still those of `own_opset`."""
        super().__init__(gear, memo)
        self.remarks: dict[str, None] = {}
        self._up, self._down = up, down
        self._own_opset = own_opset
        self._read_as = own_opset
        """The opset that the node in hand is written in."""
        self._own_node = Node("", (), ())
        """The gear's node that is being translated, itself or by way of others."""
        self._prefix = ""

    def translated(self) -> Model:
        try:
            model = self.specialise({})
        except InvalidGear as error:  # The gear could run, so the opset is to blame.
            raise Unsupported(f"in opset {self.opset}, {error}") from None
        for node in model.graph.walk():
            if not node.domain and (schema := operators.schema(node.op, self.opset)):
                with self._blamed(node):
                    self._check_types(node, schema.inputs, node.inputs)
                    self._check_types(node, schema.outputs, node.outputs)
        return model

    # What rules write with.

    def say(self, op: str, *inputs: str, **arguments: Any) -> str:
        """Add an operator as opset 20 has it, whatever it takes to write that in this one."""
        output = self.fresh(op.lower())
        attrs = {k: tuple(v) if isinstance(v, list) else v for k, v in arguments.items()}
        with self._reading(_OPSET_OF_RULES):
            self.add(Node(op, inputs, (output,), attrs))
        return self.resolve(output)

    def like(self, value: str, numbers: npt.ArrayLike) -> str:
        """Return a constant of a value's element type."""
        return self.constant(numbers, self.dtype(value))

    def cast(self, value: str, dtype: int) -> str:
        return self.say("Cast", value, to=int(dtype))

    def reshaped(self, value: str, dims: Sequence[int]) -> str:
        if self.dims(value) == list(dims):
            return value
        if 0 in dims:
            return self.like(value, np.zeros(dims))
        return self.say("Reshape", value, shape=list(dims))

    def swapped(self, value: str, view: Sequence[int]) -> str:
        """View a value in four dims, and swap the middle two. A Reshape is to follow."""
        if 1 in view[1:3]:
            return value
        return self.say("Transpose", self.reshaped(value, view), perm=[0, 2, 1, 3])

    def dtype(self, value: str) -> int:
        if not (dtype := self.types[value].dtype):
            raise Inexpressible(f"the type of {value!r} is not known")
        return dtype

    def shape(self, value: str) -> Shape:
        if (shape := self.types[value].shape) is None:
            raise Inexpressible(f"the rank of {value!r} is not known")
        return shape

    def size(self, value: str, axis: int) -> int:
        if not isinstance(size := self.shape(value)[axis], int):
            raise Inexpressible(f"axis {axis} of {value!r} has no fixed size")
        return size

    def dims(self, value: str) -> list[int]:
        return [self.size(value, axis) for axis in range(len(self.shape(value)))]

    def argument(self, node: Node, name: str) -> list[Any] | None:
        """Return an attribute or a constant input, which is None if it is absent or empty."""
        at = operators.input_positions(node.op, self._read_as).get(name)
        if at is not None and self.types[node.input(at)].shape == (0,):
            return None
        try:
            return operators.argument(node, name, self._read_as, self.constants) or None
        except operators.NotConstant:
            raise Inexpressible(f"its input {name!r} is known only at run time") from None

    def is_read(self, name: str) -> bool:
        return bool(name) and name in self._read_names

    def expanded(self, node: Node) -> tuple[str, ...]:
        """Write ONNX's function body in a node's place."""
        types = [self.types[name] for name in node.inputs]
        body = schemas.function_body(node, self._read_as, types)
        if body is None:
            raise Inexpressible(f"ONNX does not define this {node.op} by other operators")
        names = {name: self.fresh(name) for name in (*defined_names(body.graph), *body.constants)}
        for name, tensor in body.constants.items():
            self.add_constant(names[name], self.memo.folder.intern(tensor))
        graph = renamed(body.graph, names, "")
        self.bind_all(graph.inputs, filter(None, node.inputs))
        with self._reading(body.opsets[""]):
            results = iter(self.inline(graph))
        return tuple(name and next(results) for name in node.outputs)

    # The specialiser's own steps.

    def add(self, node: Node) -> None:
        with self._blamed(node):
            self._translate(node)

    def op_with_outputs(
        self, op: str, count: int, *inputs: str, **arguments: Any
    ) -> tuple[str, ...]:
        with self._reading(self.opset):
            return super().op_with_outputs(op, count, *inputs, **arguments)

    def fresh(self, hint: str) -> str:
        """Name a value after its node, and so unlike any that the source has and the gear lost."""
        return super().fresh(self._prefix + hint.removeprefix(self._prefix))

    def keep(self, node: Node, types: Sequence[Type]) -> None:
        pairs = zip(node.outputs, types, strict=True)
        super().keep(node, [self._best_type(name, found) for name, found in pairs])

    def _best_type(self, name: str, found: Type) -> Type:
        """Older opsets infer less than the gear already knows."""
        return found if found.is_static else self.source.types.get(name, found)

    @cached_property
    def _read_names(self) -> set[str]:
        graph = self.source.graph
        return {*graph.outputs}.union(*(node.reads() for node in graph.nodes))

    @contextmanager
    def _reading(self, opset: int) -> Iterator[None]:
        outer, self._read_as = self._read_as, opset
        try:
            yield
        finally:
            self._read_as = outer

    @contextmanager
    def _blamed(self, node: Node) -> Iterator[None]:
        """Name a refusal after the gear's own node, and not one that stands in for it."""
        name = next(filter(None, node.outputs), "")
        if name not in self.source.types or self._read_as != self._own_opset:
            yield
            return
        self._own_node, self._prefix = node, f"{name}/"
        try:
            yield
        except (Inexpressible, BadInput) as error:
            raise Unsupported(
                f"{node} cannot be written in opset {self.opset}: {error}. Ask for an opset nearer "
                f"to the model's own, {self._own_opset}, or cut the node off with --out_nodes"
            ) from None

    def _translate(self, node: Node) -> None:
        node, start = node.replace(tuple(map(self.resolve, node.inputs))), len(self.nodes)
        outcome = node if node.domain else self._across_changes(node)
        if isinstance(outcome, Node) and not node.domain:
            outcome = self._fitted(outcome)
        if isinstance(outcome, Node):
            self._write(outcome)
        else:
            self._adopt(node, (outcome,) if isinstance(outcome, str) else outcome, start)

    def _write(self, node: Node) -> None:
        """Add a node of the new opset. Its subgraphs are still to be translated."""
        with self._reading(self._read_as if node.graphs else self.opset):
            super().add(node)

    def _across_changes(self, node: Node) -> Outcome:
        low, high = sorted((self._read_as, self.opset))
        changes = [version for version in schemas.versions(node.op) if low < version <= high]
        if not all(_OLDEST_SOURCE < version <= OPSETS[-1] for version in changes):
            raise Inexpressible(f"gearsweep knows opsets {_OLDEST_SOURCE} to {OPSETS[-1]} only")
        rules, crossed = self._up, range(low + 1, high + 1)
        if self.opset < self._read_as:
            rules, crossed = self._down, crossed[::-1]
        outcome: Outcome = node
        for version in crossed:
            if isinstance(outcome, Node) and (rule := rules.get(version, {}).get(node.op)):
                outcome = rule(self, outcome)
        return outcome

    def _fitted(self, node: Node) -> Outcome:
        own, new = operators.schema(node.op, self._read_as), operators.schema(node.op, self.opset)
        if own is None:
            return self._unlisted(node, new)
        try:
            if new is None:
                raise Inexpressible(f"{node.op} came in opset {schemas.versions(node.op)[0]}")
            if new.deprecated:
                raise Inexpressible(f"{node.op} is retired there")
            moved = self._moved(node, own, new)
            fitted = self._widened(moved, new)
            if fitted is moved and self._loses_kernel(moved):
                raise Inexpressible(f"ONNX Runtime has no such {node.op} there to verify it with")
            return fitted
        except Inexpressible:
            if node.graphs or not (own.has_function or own.has_context_dependent_function):  # type: ignore[attr-defined]
                raise
            return self.expanded(node)

    def _loses_kernel(self, node: Node) -> bool:
        """Say whether ONNX Runtime can run the gear's own node, and not this one in its place."""
        own, types = self._own_node, [self.types[name] for name in node.inputs]
        if node.graphs or not schemas.runtime_knows(self.opset):
            return False
        if schemas.runtime_loads(node, self.opset, types):
            return False
        return schemas.runtime_loads(own, self._own_opset, list(map(self.source.type, own.inputs)))

    def _unlisted(self, node: Node, new: defs.OpSchema | None) -> Node:
        """Leave alone a vendor's operator in ONNX's domain, unless its name is no longer free."""
        if new and node.op not in _FORERUNNERS:
            raise Inexpressible(f"it is not standard, and would be taken for ONNX's {node.op}")
        return node

    def _moved(self, node: Node, own: defs.OpSchema, new: defs.OpSchema) -> Node:
        """Put each argument where the new schema wants it, and drop defaults that it lacks."""
        inputs, attrs, arguments = list(node.inputs), {}, {}
        for at, formal in enumerate(own.inputs[: len(inputs)]):
            if formal.name in new.attributes:
                if values := self.argument(node, formal.name):
                    attrs[formal.name] = tuple(values)
                inputs[at] = ""
        for name, value in node.attrs.items():
            if name in new.attributes:
                attrs[name] = value
            elif name in operators.input_positions(node.op, self.opset):
                arguments[name] = value
            elif value != schemas.defaults(node.op, self._read_as).get(name):
                raise Inexpressible(f"{node.op} has no attribute {name!r} there")
        ports = _trimmed(inputs), node.outputs if node.graphs else _trimmed(node.outputs)
        if len(ports[0]) > new.max_input or len(ports[1]) > new.max_output:
            raise Inexpressible(f"{node.op} has fewer inputs or outputs there")
        kept = node.attrs if attrs == node.attrs else attrs  # Inference is memoised on the object.
        return self.with_arguments(node.replace(*ports, attrs=kept), **arguments)

    def _widened(self, node: Node, schema: defs.OpSchema) -> Outcome:
        """Compute in a wider type where the schema lacks the inputs' own, or wants them alike."""
        given: dict[str, list[int]] = defaultdict(list)
        formals = {}
        for formal, name in schemas.ports(schema.inputs, node.inputs):
            if self.types[name].dtype and formal.is_homogeneous:
                given[formal.type_str].append(self.types[name].dtype)
                formals[formal.type_str] = formal
        wider = {
            symbol: _holder(node, formals[symbol], dtypes)
            for symbol, dtypes in given.items()
            if len(set(dtypes)) > 1 or not schemas.takes(formals[symbol], Type(dtypes[0]))
        }
        if not wider:
            return node
        if node.op in operators.REDUCTIONS and 0 in (self.types[node.inputs[0]].shape or ()):
            raise Inexpressible("it reduces nothing, which gives another value in a wider type")
        inputs = (
            self.cast(name, wider[formal.type_str]) if formal.type_str in wider else name
            for formal, name in schemas.ports(schema.inputs, node.inputs)
        )
        outputs = tuple(name and self.fresh("wide") for name in node.outputs)
        self._write(node.replace(tuple(name and next(inputs) for name in node.inputs), outputs))
        results = (
            self.cast(name, given[formal.type_str][0]) if formal.type_str in wider else name
            for formal, name in schemas.ports(schema.outputs, outputs)
        )
        return tuple(name and self.resolve(next(results)) for name in outputs)

    def _check_types(
        self, node: Node, formals: Sequence[schemas.Formal], names: Sequence[str]
    ) -> None:
        for formal, name in schemas.ports(formals, names):
            if not schemas.takes(formal, self.types[name]):
                raise _lacks(node, formal, self.types[name])

    def _adopt(self, node: Node, results: Sequence[str], start: int) -> None:
        """Give a node's names to the nodes from `start` on, which were written in its place."""
        written = Graph(self.nodes[start:], (), ())
        made = {name for each in written.nodes for name in each.outputs}
        names: dict[str, str] = {}
        for name, value in zip(node.outputs, results, strict=False):
            if name and value in made and value not in names:
                names[value] = name
                self.declare(name, self._best_type(name, self.types[value]))
            elif name and value:
                self.bind(name, names.get(value, value))
        self.nodes[start:] = nodes = renamed(written, names, "").nodes
        if names and node.name not in (each.name for each in nodes):
            last = next(each for each in reversed(nodes) if {*each.outputs} & {*node.outputs})
            last.name, last.doc, last.origin = node.name, node.doc, node.origin


def _trimmed(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(names[: max((at + 1 for at, name in enumerate(names) if name), default=0)])


def _holder(node: Node, formal: schemas.Formal, dtypes: Sequence[int]) -> int:
    holders = [(dtype, *_HOLDERS.get(dtype, ())) for dtype in dtypes]
    for dtype in holders[0] if node.op != "Cast" else ():
        if all(dtype in each for each in holders) and schemas.takes(formal, Type(dtype)):
            return dtype
    raise _lacks(node, formal, Type(dtypes[-1]))


def _lacks(node: Node, formal: schemas.Formal, value: Type) -> Inexpressible:
    return Inexpressible(f"{node.op}'s {formal.name!r} cannot be {schemas.spelled(value)} there")
