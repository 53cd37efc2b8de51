"""Rules for quantisation and casts. They go by the opset asked for, not by one change."""

from dataclasses import dataclass

import numpy as np

from gearsweep_workers.ir.dtypes import INTEGERS, DType, Type, byte_count, dtype_name
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import Array, Tensor, numpy_type
from gearsweep_workers.ops import operators
from gearsweep_workers.passes.opset import schemas
from gearsweep_workers.passes.opset.translator import Inexpressible, Outcome, Translator

_PER_AXIS, _BLOCKED, _OWN_OUTPUT_TYPE = 13, 21, 23
_FLOAT8 = range(DType.FLOAT8E4M3FN, DType.FLOAT8E5M2FNUZ + 1)
_WITHOUT_INFINITY = (DType.FLOAT8E4M3FNUZ, DType.FLOAT8E5M2FNUZ)


def cast(to: Translator, node: Node) -> Node:
    """`saturate` and `round_mode` bear only on floats of 8 bits."""
    dtype = node.attrs["to"]
    if dtype in _WITHOUT_INFINITY and node.attrs.get("saturate", 1):
        raise Inexpressible(f"a cast of infinity to {dtype_name(dtype)} changed in opset 24")
    if dtype == DType.FLOAT8E8M0:
        return node
    kept = ("to", "saturate") if dtype in _FLOAT8 else ("to",)
    return node.replace(attrs={name: node.attrs[name] for name in kept if name in node.attrs})


def quantize(to: Translator, node: Node) -> Outcome:
    data, scale, zero = map(node.input, range(3))
    attrs = dict(node.attrs)
    dtype = to.dtype(zero) if zero else attrs.get("output_dtype") or DType.UINT8
    if dtype not in INTEGERS:
        return node
    attrs.pop("saturate", None)
    if to.opset < _BLOCKED and attrs.pop("output_dtype", None) and not zero:
        zero = to.constant(np.zeros(to.dims(scale)), dtype)
    node = _per_tensor(to, node.replace((data, scale, zero), attrs=attrs))
    if attrs.get("precision") or _is_expressible(to, node, dtype):
        return node
    _remark(to, node)
    return quantized_in_floats(to, node, dtype)


def quantized_in_floats(to: Translator, node: Node, dtype: int) -> str:
    if dtype not in INTEGERS:
        raise Inexpressible("it rounds to a narrow float")
    scale, zero = _as_floats(to, node)
    steps = to.say("Round", to.say("Div", to.cast(node.inputs[0], DType.FLOAT), scale))
    steps = to.say("Add", steps, zero) if zero else steps
    count = 2 ** byte_count(dtype, 8)
    least = -count // 2 * _is_signed(dtype)
    bounds = to.like(steps, least), to.like(steps, least + count - 1)
    return to.cast(to.say("Clip", steps, *bounds), dtype)


def dequantize(to: Translator, node: Node) -> Outcome:
    data, scale, zero = map(node.input, range(3))
    attrs = dict(node.attrs)
    if to.opset < _OWN_OUTPUT_TYPE and (dtype := attrs.pop("output_dtype", None)):
        scale = to.cast(scale, dtype)
    if not _has_type(to, to.dtype(data)):
        data, zero = _unpacked(to, data), zero and _unpacked(to, zero)
    node = _per_tensor(to, node.replace((data, scale, zero), attrs=attrs))
    if _is_expressible(to, node, to.dtype(data)):
        return node
    _remark(to, node)
    return dequantized_in_floats(to, node)


def dequantized_in_floats(to: Translator, node: Node) -> str:
    data, scale, _ = node.inputs
    factor, zero = _as_floats(to, node)
    steps = to.cast(data, DType.FLOAT)
    steps = to.say("Sub", steps, zero) if zero else steps
    return to.cast(to.say("Mul", steps, factor), node.attrs.get("output_dtype") or to.dtype(scale))


def _remark(to: Translator, node: Node) -> None:
    to.remarks[f"a {node.op} that opset {to.opset} lacks is written as arithmetic"] = None


def _is_signed(dtype: int) -> bool:
    return dtype_name(dtype).startswith("int")


def _unpacked(to: Translator, value: str) -> str:
    """Store a weight of under 8 bits in bytes."""
    tensor = to.constants.get(value)
    if not tensor or tensor.dtype not in INTEGERS or byte_count(tensor.dtype, 8) >= 8:
        return value
    dtype = DType.INT8 if _is_signed(tensor.dtype) else DType.UINT8
    return to.constant(to.memo.folder.intern(Tensor(dtype, tensor.shape, _Bytes(tensor, dtype))))


@dataclass(frozen=True)
class _Bytes:
    """Computes a weight's values when they are written. Equal ones are stored once."""

    packed: Tensor
    dtype: int

    def __call__(self) -> Array:
        return self.packed.array().astype(numpy_type(self.dtype))


def _per_tensor(to: Translator, node: Node) -> Node:
    """A list of one scale needs no axis."""
    data, scale, zero = node.inputs
    if to.opset >= _PER_AXIS or to.shape(scale) not in ((), (1,)) or node.attrs.get("block_size"):
        return node
    scale, zero = (to.reshape(x, []) if x and to.shape(x) else x for x in (scale, zero))
    return node.replace((data, scale, zero), attrs={**node.attrs, "axis": 1})


def _has_type(to: Translator, dtype: int) -> bool:
    schema = operators.schema("DequantizeLinear", to.opset)
    return schema is not None and schemas.takes(schema.inputs[0], Type(dtype))


def _is_expressible(to: Translator, node: Node, dtype: int) -> bool:
    if node.attrs.get("block_size") and to.opset < _BLOCKED:
        return False
    return _has_type(to, dtype) and (to.opset >= _PER_AXIS or not to.shape(node.inputs[1]))


def _as_floats(to: Translator, node: Node) -> list[str]:
    """Return the scale and the zero point, in shapes that broadcast to the data's."""
    data, axis, block = node.inputs[0], node.attrs.get("axis", 1), node.attrs.get("block_size")

    def spread(value: str) -> str:
        value = to.cast(value, DType.FLOAT)
        if block:
            blocks = np.arange(to.size(data, axis)) // block
            return to.say("Gather", value, to.constant(blocks), axis=axis)
        if to.shape(value) in ((), (1,)):
            return to.reshape(value, [])
        return to.reshape(value, [-1] + [1] * len(to.shape(data)[axis:][1:]))

    return [value and spread(value) for value in node.inputs[1:]]
