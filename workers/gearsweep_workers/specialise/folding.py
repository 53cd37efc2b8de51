"""Computing the nodes whose inputs are all known."""

import math
from collections.abc import Hashable, Sequence
from functools import cache, partial

import numpy as np

from gearsweep_workers.ir.dtypes import FLOATS, HALVES, UNKNOWN, DType, Type, byte_count
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import Array, Tensor, numpy_type
from gearsweep_workers.ops import operators
from gearsweep_workers.specialise.inference import Inference, lone_node_model, node_key
from gearsweep_workers.specialise.kernels import KERNELS, NATIVE_TYPES
from gearsweep_workers.specialise.typed_node import Fact, TypedNode, fact_of

MAX_STORED_ELEMENTS = 1 << 14
"""A larger result stays a node: a fill of a million ones is better described than stored."""
_MAX_READ_ELEMENTS = 1 << 20
_MAX_COMPUTED_ELEMENTS = 1 << 24
_MAX_WIDENED_ELEMENTS = 8
# Not quantisation or random operators, nor kernels such as Conv, where runtimes differ in detail.
_REARRANGEMENTS = operators.MOVES | operators.family(
    """Cast Concat ConstantOfShape EyeLike NonZero OneHot Range Scatter ScatterElements ScatterND
    TopK Unique Where"""
)
_ARITHMETIC = (operators.UNARY | operators.BROADCASTS | operators.REDUCTIONS) | operators.family(
    "ArgMax ArgMin CumProd CumSum Einsum MatMul NonMaxSuppression"
)
_NUMPY_BROADCASTING_OPSET = 7


class Deferred(Tensor):
    """A result that stays a node. It is computed only if some shape turns out to depend on it."""

    __slots__ = ()


class _NotComputable(Exception):
    pass


class Folder:
    """Folds nodes, once for all like nodes in all gears. Equal results are one Tensor."""

    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._memo: dict[Hashable, Sequence[Tensor] | None] = {}
        self._interned: dict[Hashable, Tensor] = {}

    def integers(self, values: tuple[int, ...] | int) -> Tensor:
        if values not in self._interned:
            self._interned[values] = self.intern(Tensor.of(values, DType.INT64))
        return self._interned[values]

    def intern(self, tensor: Tensor) -> Tensor:
        return self._interned.setdefault((tensor.type, tensor.data), tensor)

    def fold(self, node: Node, inputs: tuple[Tensor | None, ...]) -> Sequence[Tensor] | None:
        """Return the node's outputs, or None if it must be left to run."""
        key = node_key(node, inputs)
        try:
            return self._memo[key]
        except KeyError:
            results = self._memo[key] = self._fold(node, inputs)
            return results

    def _fold(self, node: Node, inputs: Sequence[Tensor | None]) -> Sequence[Tensor] | None:
        given = [tensor for tensor in inputs if tensor]
        if node.domain or "" in node.outputs or not _may_fold(node, given):
            return None
        facts = tuple(map(_fact, inputs))
        types = self._inference.output_types(node, facts)
        if not types or not all(output.dtype for output in types):
            return None
        static = all(output.is_static for output in types)
        if node.op in operators.RESHAPES and static and not isinstance(given[0], Deferred):
            return [given[0].reshaped(types[0].dims)]
        read = sum(tensor.size for tensor in given)
        made = sum(math.prod(output.dims) for output in types) if static else 0
        if max(read, made) > _MAX_COMPUTED_ELEMENTS or any(t.data is None for t in given):
            return None
        compute = cache(partial(self._compute, node, inputs, types))
        costly = read > _MAX_READ_ELEMENTS or any(isinstance(t, Deferred) for t in given)
        if static and (made > MAX_STORED_ELEMENTS or (costly and types[0].dtype in FLOATS)):
            return [
                Deferred(output.dtype, output.dims, partial(lambda at: compute()[at], index))
                for index, output in enumerate(types)
            ]
        try:
            return [self._result(*pair) for pair in zip(compute(), types, strict=True)]
        except _NotComputable:
            return None
        except (IndexError, ZeroDivisionError) as error:
            typed = TypedNode(node, facts, self._inference.opsets[""])
            raise typed.impossible(str(error)) from None

    def _result(self, array: Array, inferred: Type) -> Tensor:
        if array.size > MAX_STORED_ELEMENTS:
            return Deferred(inferred.dtype, array.shape, lambda: array)
        return self.intern(Tensor.of(array, inferred.dtype))

    def _compute(
        self, node: Node, inputs: Sequence[Tensor | None], types: Sequence[Type]
    ) -> list[Array]:
        dtypes = {types[0].dtype, *(tensor.dtype for tensor in inputs if tensor)}
        modern = self._inference.opsets[""] >= _NUMPY_BROADCASTING_OPSET
        if node.op in KERNELS and dtypes <= NATIVE_TYPES and modern and types[0].is_static:
            arrays = [tensor.array() if tensor else None for tensor in inputs]
            return [run_kernel(node, arrays, types[0])]

        from gearsweep_workers.runtimes.ort import CannotRun, Session

        model = lone_node_model(node, [t or UNKNOWN for t in inputs], self._inference.opsets)
        try:
            results = list(Session(model).run({}).values())
        except CannotRun:
            raise _NotComputable from None
        if any(a.dtype != numpy_type(t.dtype) for a, t in zip(results, types, strict=True)):
            raise _NotComputable  # It hands back 8-bit floats as their bytes.
        return results


def run_kernel(node: Node, arrays: Sequence[Array | None], output: Type) -> Array:
    with np.errstate(all="ignore"):
        result = KERNELS[node.op](*arrays, out=output, **node.attrs)
        return np.asarray(result).astype(numpy_type(output.dtype), copy=False)


def _fact(tensor: Tensor | None) -> Fact:
    if tensor is None:
        return UNKNOWN
    return tensor.type if isinstance(tensor, Deferred) else fact_of(tensor)


def _may_fold(node: Node, inputs: Sequence[Tensor]) -> bool:
    if node.op in _REARRANGEMENTS:
        return not _widens(node, inputs)
    # Runtimes carry more digits through a chain of half-precision operators than we would store.
    rounds = any(t.dtype in HALVES and t.size > 1 for t in inputs)
    return node.op in _ARITHMETIC and not rounds


def _widens(node: Node, inputs: Sequence[Tensor]) -> bool:
    """A Cast of a narrow weight to floats is a dequantisation by another name."""
    if node.op != "Cast" or inputs[0].size <= _MAX_WIDENED_ELEMENTS:
        return False
    narrow = inputs[0].dtype != DType.BOOL and byte_count(inputs[0].dtype, 1) <= 2
    return narrow and byte_count(node.attrs["to"], inputs[0].size) > inputs[0].nbytes
