"""Shape arithmetic on shapes that are only partly known.

After NonZero a tensor may be [2,?]. Its Shape cannot be folded, but element 0 of it can, and a
Reshape to that Shape still has 2 rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gearsweep_workers.ir.dtypes import Dim, DType, Shape, Type
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import Array, Tensor, numpy_type
from gearsweep_workers.specialise.folding import run_kernel
from gearsweep_workers.specialise.kernels import ELEMENTWISE_KERNELS, MOVE_KERNELS, NATIVE_TYPES
from gearsweep_workers.specialise.typed_node import type_of

_MAX_ELEMENTS = 64


class Partial(NamedTuple):
    values: Array
    """An unknown element holds 1, which no operator minds."""
    known: Array

    @classmethod
    def of_shape(cls, shape: Shape) -> Partial:
        known = np.array([isinstance(dim, int) for dim in shape], bool)
        return cls(np.array([dim if isinstance(dim, int) else 1 for dim in shape], np.int64), known)

    @classmethod
    def of(cls, value: Tensor | Type) -> Partial | None:
        if not is_traceable(type_of(value)):
            return None
        if isinstance(value, Tensor):
            return cls(value.array(), np.ones(value.shape, bool))
        return cls(np.ones(value.dims, numpy_type(value.dtype)), np.zeros(value.dims, bool))

    def dims(self) -> list[int | None]:
        pairs = zip(self.values.ravel().tolist(), self.known.ravel().tolist(), strict=True)
        return [size if known else None for size, known in pairs]


def is_traceable(value: Type) -> bool:
    return (
        value.dtype in NATIVE_TYPES and value.is_static and math.prod(value.dims) <= _MAX_ELEMENTS
    )


def propagate(node: Node, inputs: Sequence[Partial | None], output: Type) -> Partial | None:
    """Return what is known of the output, given each input that the node has."""
    given = [value for value in inputs if value]
    values = [value.values if value else None for value in inputs]
    if node.op in ELEMENTWISE_KERNELS:
        known = np.logical_and.reduce([np.broadcast_to(each.known, output.dims) for each in given])
    elif node.op in MOVE_KERNELS:
        moved = len(given) if node.op == "Concat" else 1
        if not all(argument.known.all() for argument in given[moved:]):
            return None
        masks = [*(value.known for value in given[:moved]), *values[moved:]]
        known = run_kernel(node, masks, Type(DType.BOOL, output.shape))
    else:
        return None
    if not known.any():
        return None
    try:
        result = run_kernel(node, values, output)
    except ZeroDivisionError:
        return None
    return Partial(np.where(known, result, np.ones_like(result)), known)


def shape_from(node: Node, data: Shape | None, sizes: list[int | None]) -> Shape | None:
    """Return the output shape of a node that takes a partly known list of sizes."""
    if node.op == "Reshape":
        copies = not node.attrs.get("allowzero")
        dims: list[Dim] = [None if size == -1 else size for size in sizes]
        for axis in (axis for axis, size in enumerate(sizes) if size == 0 and copies):
            dims[axis] = data[axis] if data and axis < len(data) else None
        return tuple(dims)
    if node.op == "ConstantOfShape":
        return tuple(sizes)
    if data is None:
        return None
    rank = max(len(data), len(sizes))
    pairs = zip((1,) * (rank - len(data)) + data, [1] * (rank - len(sizes)) + sizes, strict=True)
    return tuple(_expanded(dim, size) for dim, size in pairs)


def _expanded(dim: Dim, size: int | None) -> Dim:
    return dim if size == 1 or (isinstance(dim, int) and dim != 1) else size


SIZE_INPUTS = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1}
