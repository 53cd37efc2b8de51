"""Into int8 and out of it. The convolutions and products between give int32."""

import numpy as np

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ge.attributes import DataType
from gearsweep_workers.ge.records import op_record
from gearsweep_workers.ge_lowering.node_view import GeNodeView
from gearsweep_workers.ge_lowering.operator_row import required, row
from gearsweep_workers.ge_lowering.storage import axis_names
from gearsweep_workers.ir.dtypes import DType

_ROUNDINGS = ("Round", "Floor", "Ceil", "Trunc")
_SIGNED_RESULT = 1 << 46
"""A flag for the chip, in a packed scale. Other high bits hold a shift and the weights' offset."""


def pending_offset(view: GeNodeView) -> int:
    """Return the offset of int8 data that a product must still take off.

    An exporter leaves AscendQuant's offset to GE, which takes it off by way of the bias and
    records that in `offset_x`.
    """
    _check_integer_form(view)
    source = view.producer
    while source and source.node.op != "AscendQuant":
        source = source.producer if source.x and source.dtype(source.x) == DType.INT8 else None
    offset, recorded = source["offset"] if source else 0, view.get("offset_x", 0)
    if offset in (0, recorded):
        return 0
    is_left_to_ge = source is view.producer and view.node.op in ("Conv2D", "FullyConnection")
    if not is_left_to_ge or recorded or offset != int(offset):
        raise Unsupported(f"it does not say whether its bias takes off its data's offset {offset}")
    return int(offset)


def _check_integer_form(view: GeNodeView) -> None:
    if view.input("offset_w"):
        raise Unsupported("its weights have offsets")
    results = (port.type.dtype for port in op_record(view.node).outputs if not port.is_blank)
    biases = (view.dtype(each) for each in map(view.input, ("bias", "b")) if each)
    if {*results, *biases} - {DType.INT32}:
        raise Unsupported("it takes int8, but its bias or its result is not int32")


def _scaled(view: GeNodeView, value: str) -> str:
    value = view.affine(value, view["scale"])
    return view.affine(value, view["scale"]) if view["sqrt_mode"] else value


def _quantise(view: GeNodeView) -> str:
    mode = view["round_mode"]
    if view.dtype_attribute("dst_type") != DType.INT8 or mode not in _ROUNDINGS:
        raise Unsupported(f"only int8 results have a meaning here, by {', '.join(_ROUNDINGS)}")
    value = view.affine(_scaled(view, view.cast(view.x, DType.FLOAT)), 1, view["offset"])
    if mode == "Trunc":
        value = view.op("Mul", view.op("Sign", value), view.op("Floor", view.op("Abs", value)))
    elif mode != "Round":
        value = view.op(mode, value)
    zero = view.builder.constant(0, DType.INT8)
    return view.op("QuantizeLinear", value, view.scalar(1, value), zero)


def _anti_quantise(view: GeNodeView) -> str:
    value = view.affine(view.cast(view.x, DType.FLOAT), 1, view["offset"])
    return view.cast(_scaled(view, value), view.dtype_attribute("dtype"))


def _dequantise(view: GeNodeView) -> str:
    scale = _unpacked_scale(view)
    if view.rank(scale) == 1 and view.count(scale) > 1:
        scale = view.along(scale, _channel_axis(view, view.count(scale)), view.x)
    value = view.op("Mul", view.cast(view.x, DType.FLOAT), scale)
    value = view.op("Relu", value) if view["relu_flag"] else value
    value = view.op("Mul", value, scale) if view["sqrt_mode"] else value
    return view.cast(value, view.dtype_attribute("dtype"))


def _unpacked_scale(view: GeNodeView) -> str:
    """A uint64 holds the bits of a float32 in its low half."""
    scale = view.input("deq_scale")
    if view.dtype(scale) != DType.UINT64:
        return view.cast(scale, DType.FLOAT)
    packed = view.ints("deq_scale")
    if any((each & ~_SIGNED_RESULT) >> 32 for each in packed):
        raise Unsupported("its deq_scale holds a shift or an offset beside the scale")
    numbers = np.array(packed, np.uint64).astype(np.uint32).view(np.float32)
    return view.builder.constant(numbers.reshape(view.dims(scale)), DType.FLOAT)


def _channel_axis(view: GeNodeView, channels: int) -> int:
    """Ask the product that made the data: its descriptor may say NCHW of matrices too."""
    if product := view.producer:
        if "filter" in product.ports:
            return product.axes.index("C")
        if product.node.op == "FullyConnection":
            return int(product["axis"] % product.rank(product.x))
        if "MatMul" in product.node.op:
            return -1
    shape, names = view.shape(view.x), axis_names(op_record(view.node).inputs[0], view.rank(view.x))
    candidates = {len(shape) - 1, *([names.index("C")] if names else [])}
    fitting = [axis for axis in candidates if shape[axis] == channels]
    if len(fitting) != 1:
        raise Unsupported(f"it does not say which axis its {channels} scales are for")
    return fitting[0]


_LINEAR = {"scale": required(float), "offset": required(float), "sqrt_mode": False}
_INT8, _FLOAT = (int(DataType.from_onnx(each)) for each in (DType.INT8, DType.FLOAT))

ROWS = (
    row("AscendQuant", "x -> y", _quantise, **_LINEAR, round_mode="Round", dst_type=_INT8),
    row("AscendAntiQuant", "x -> y", _anti_quantise, **_LINEAR, dtype=_FLOAT),
    row(
        "AscendDequant",
        "x deq_scale -> y",
        _dequantise,
        sqrt_mode=False,
        relu_flag=False,
        dtype=_FLOAT,
    ),
)
