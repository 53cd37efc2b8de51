"""Output types where ONNX's inference says nothing, or something other than what is executed."""

import math
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from gearsweep_workers.ir.dtypes import Dim, DType, Type
from gearsweep_workers.ops.axes import described_in_full
from gearsweep_workers.ops.operators import POOLS, RETIRED_UNARY, is_dilated
from gearsweep_workers.ops.tables import table
from gearsweep_workers.specialise import ml_shapes, runtime_shapes
from gearsweep_workers.specialise.kernels import slice_along
from gearsweep_workers.specialise.typed_node import ShapeRule, TypedNode, same_as_input


def _pool(typed: TypedNode, inferred: Sequence[Type]) -> Sequence[Type]:
    """Before opset 22, inference counts a last ceil_mode window that starts past the data."""
    attrs, data, shape = typed.node.attrs, typed.shape(0), inferred[0].shape
    if shape and attrs.get("auto_pad", "").startswith("SAME") and is_dilated(typed.node):
        # Its input has open sizes, or `pools.py` would have settled what it gives.
        return [Type(each.dtype, shape[:2] + (None,) * len(shape[2:])) for each in inferred]
    if not attrs.get("ceil_mode") or data is None or shape is None:
        return inferred
    dims = list(shape)
    for axis in range(len(dims) - 2):
        size, count = data[2 + axis], dims[2 + axis]
        stride = attrs["strides"][axis] if "strides" in attrs else 1
        before = attrs["pads"][axis] if "pads" in attrs else 0
        if isinstance(size, int) and isinstance(count, int):
            dims[2 + axis] = count - ((count - 1) * stride >= size + before)
    return [Type(output.dtype, tuple(dims)) for output in inferred]


def _slice(typed: TypedNode, inferred: Sequence[Type]) -> Sequence[Type]:
    data = typed.type(0)
    if data.shape and not inferred[0].is_static and (listed := typed.argument("axes")):
        # Given bounds that are only known at run time, inference forgets the other axes too.
        cut, found = {axis % len(data.shape) for axis in listed}, inferred[0].shape
        pairs = enumerate(zip(data.shape, found or (None,) * len(data.shape), strict=True))
        return [Type(data.dtype, tuple(new if at in cut else old for at, (old, new) in pairs))]
    steps = typed.argument("steps")
    if not steps or min(steps) > 0 or not data.is_static:
        return inferred
    dims, axes = list(data.dims), typed.argument("axes") or range(len(steps))
    starts, ends = (typed.argument(name) or () for name in ("starts", "ends"))
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        dims[axis] = len(slice_along(dims[axis], *bounds))
    return [Type(data.dtype, tuple(dims))]


def _compress(typed: TypedNode, inferred: Sequence[Type]) -> Sequence[Type]:
    data, axis = typed.type(0), typed.node.attrs.get("axis")
    if not data.is_static:
        return inferred
    dims = [math.prod(data.dims)] if axis is None else list(data.dims)
    dims[axis or 0] = sum((typed.argument("condition") or ())[: dims[axis or 0]])
    return [Type(data.dtype, tuple(dims))]


def _resize(typed: TypedNode, inferred: Sequence[Type]) -> Sequence[Type]:
    """Kernels scale in float32, where 10 x 0.7 is 7; inference scales in float64 and gets 6."""
    data, scales = typed.shape(0), typed.argument("scales")
    if data is None or not scales:
        return inferred
    dims: list[Dim] = list(data)
    for axis, scale in zip(typed.node.attrs.get("axes", range(len(dims))), scales, strict=False):
        size = dims[axis]
        if scale != 1:
            dims[axis] = int(np.float32(size) * np.float32(scale)) if type(size) is int else None
    return [Type(typed.type(0).dtype, tuple(dims))]


def _dropout(typed: TypedNode, inferred: Sequence[Type]) -> Sequence[Type]:
    mask = Type(DType.BOOL if typed.opset >= 10 else typed.type(0).dtype, typed.shape(0))
    return [typed.type(0), mask][: len(inferred)]


def _unpool(typed: TypedNode, inferred: Sequence[Type]) -> Sequence[Type]:
    shape = typed.argument("output_shape")
    return [Type(typed.type(0).dtype, tuple(shape))] if shape else inferred


def _selected_boxes(typed: TypedNode, inferred: Sequence[Type]) -> Sequence[Type]:
    return [Type(DType.INT64, (None, 3))]


def _comparison(typed: TypedNode, inferred: Sequence[Type]) -> Sequence[Type]:
    left, right = typed.shape(0), typed.shape(1)
    if left is None or right is None:
        return [Type(DType.BOOL)]
    dims: list[Dim] = []
    for pair in zip_longest(reversed(left), reversed(right), fillvalue=1):
        sizes = set(pair) - {1} or {1}
        known = {size for size in sizes if isinstance(size, int)} or sizes
        if len(known) > 1 and all(isinstance(size, int) for size in known):
            raise typed.impossible("the shapes do not broadcast")
        dims.append(known.pop() if len(known) == 1 else None)
    return [Type(DType.BOOL, tuple(reversed(dims)))]


def _crop(typed: TypedNode, inferred: Sequence[Type]) -> Sequence[Type]:
    """The border is left, top, right, bottom. A `scale` is a height and a width to keep."""
    shape, attrs = typed.shape(0), typed.node.attrs
    border, kept = attrs.get("border", ()), attrs.get("scale") or (None, None)
    if shape is None or (len(shape), len(border), len(kept)) != (4, 4, 2):
        return inferred
    dims = list(shape[:2])
    for size, before, after, length in zip(
        shape[2:], border[1::-1], border[:1:-1], kept, strict=True
    ):
        if isinstance(size, int):
            if before + max(after, length or 0) > size:
                raise typed.impossible("the crop reaches outside the image")
            length = size - before - after if length is None else length
        dims.append(length)
    return [Type(typed.type(0).dtype, tuple(dims))]


def _reshape(typed: TypedNode, inferred: Sequence[Type]) -> Sequence[Type]:
    """Before opset 5, the shape is an attribute, and nothing is inferred."""
    data, sizes = typed.type(0), typed.node.attrs.get("shape")
    if sizes is None:
        return inferred
    copied = dict(enumerate(data.shape or ()))
    dims = [None if size < 0 else size or copied.get(at) for at, size in enumerate(sizes)]
    rest = math.prod(dim for dim in dims if isinstance(dim, int))
    if data.is_static and rest and dims.count(None) == 1:
        dims[dims.index(None)] = math.prod(data.dims) // rest
    return [Type(data.dtype, tuple(dims))]


RULES: dict[str, ShapeRule] = table(
    ("Compress", _compress),
    ("Crop", _crop),
    ("Dropout", _dropout),
    ("MaxUnpool", _unpool),
    ("NonMaxSuppression", _selected_boxes),
    ("Reshape", _reshape),
    ("Slice", _slice),
    ("GreaterOrEqual LessOrEqual", _comparison),
    ("Resize Upsample", _resize),
    (POOLS, _pool),
    (RETIRED_UNARY, same_as_input),
    ("GroupNormalization ImageScaler ThresholdedRelu", same_as_input),
    (described_in_full(), same_as_input),
    ml_shapes.RULES,
    runtime_shapes.RULES,
)
