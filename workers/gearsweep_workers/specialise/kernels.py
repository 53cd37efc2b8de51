"""NumPy versions of the operators that shape arithmetic is made of.

They are here for speed: every other operator is folded by ONNX Runtime, at a millisecond a node.
A kernel gets the inputs, the attributes, and `out`, the inferred type of its output.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from gearsweep_workers.ir.dtypes import DType, Type
from gearsweep_workers.ir.tensors import Array, Tensor
from gearsweep_workers.ops.operators import RESHAPES
from gearsweep_workers.ops.tables import table

NATIVE_TYPES = frozenset({DType.BOOL, DType.INT32, DType.INT64, DType.FLOAT, DType.DOUBLE})
NO_END = (2**31 - 1, 2**63 - 1)
"""ONNX Runtime slices to the far end for these, even backwards, where inference finds nothing."""
_Indices = Sequence[int] | Array


def _div(a: Array, b: Array, **_: Any) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(a / b)
    return np.asarray((a - np.fmod(a, _nonzero(b))) // b)  # Rounds towards zero.


def _mod(a: Array, b: Array, fmod: int = 0, **_: Any) -> Array:
    return np.asarray((np.fmod if fmod else np.mod)(a, b if a.dtype.kind == "f" else _nonzero(b)))


def _nonzero(divisor: Array) -> Array:
    if not divisor.all():
        raise ZeroDivisionError("an integer is divided by zero")
    return divisor


def slice_along(size: int, start: int, end: int, step: int) -> range:
    """Return the positions that Slice takes from one axis."""
    if step < 0 and end in NO_END:
        end = -end
    start, end = (int(bound) + size * (bound < 0) for bound in (start, end))
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


def _slice(
    data: Array,
    starts: _Indices,
    ends: _Indices,
    axes: _Indices | None = None,
    steps: _Indices | None = None,
    **_: Any,
) -> Array:
    for index, axis in enumerate(range(len(starts)) if axes is None else axes):
        step = 1 if steps is None else int(steps[index])
        taken = slice_along(data.shape[axis], int(starts[index]), int(ends[index]), step)
        data = data.take(np.array(taken, np.intp), axis)
    return data


def _constant_of_shape(shape: Array, out: Type, value: Tensor | None = None) -> Array:
    return np.full(out.dims, value.tolist()[0] if value else 0)


def _reduce_prod(
    data: Array, axes: _Indices | None = None, *, out: Type, noop_with_empty_axes: int = 0, **_: Any
) -> Array:
    axes = () if axes is None else axes
    if noop_with_empty_axes and not len(axes):
        return data
    return np.reshape(data.prod(tuple(axes) or None), out.dims)


def _range(start: Array, limit: Array, delta: Array, out: Type, **_: Any) -> Array:
    return np.asarray(start + np.arange(out.dims[0], dtype=start.dtype) * delta)


def _plain(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *inputs, **_: function(*inputs)


MOVE_KERNELS: dict[str, Callable[..., Array]] = table(
    ("Concat", lambda *inputs, axis, **_: np.concatenate(inputs, axis)),
    ("Expand", lambda data, shape, out: np.broadcast_to(data, out.dims)),
    ("Gather", lambda data, indices, out, axis=0: data.take(indices, axis)),
    ("Slice", _slice),
    ("Tile", lambda data, repeats, out: np.tile(data, repeats)),
    ("Transpose", lambda data, out, perm=None: data.transpose(perm)),
    (RESHAPES, lambda data, *_, out, **__: data.reshape(out.dims)),
)
ELEMENTWISE_KERNELS: dict[str, Callable[..., Array]] = {
    "Add": _plain(np.add),
    "And": _plain(np.logical_and),
    "Cast": lambda data, **_: data,  # Every result is converted to its inferred type.
    "Ceil": _plain(np.ceil),
    "Div": _div,
    "Equal": _plain(np.equal),
    "Floor": _plain(np.floor),
    "Greater": _plain(np.greater),
    "GreaterOrEqual": _plain(np.greater_equal),
    "Less": _plain(np.less),
    "LessOrEqual": _plain(np.less_equal),
    "Max": lambda *inputs, out: reduce(np.maximum, inputs),
    "Min": lambda *inputs, out: reduce(np.minimum, inputs),
    "Mod": _mod,
    "Mul": _plain(np.multiply),
    "Neg": _plain(np.negative),
    "Not": _plain(np.logical_not),
    "Reciprocal": _plain(np.reciprocal),
    "Sqrt": _plain(np.sqrt),
    "Sub": _plain(np.subtract),
    "Where": _plain(np.where),
}
KERNELS: dict[str, Callable[..., Array]] = table(
    MOVE_KERNELS,
    ELEMENTWISE_KERNELS,
    ("ConstantOfShape", _constant_of_shape),
    ("Range", _range),
    ("ReduceProd", _reduce_prod),
)
