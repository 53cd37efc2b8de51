"""Convolutions. Their descriptors, not `data_format`, say how the axes are ordered."""

from collections.abc import Mapping, Sequence
from typing import Any

from gearsweep_workers.contract.errors import InvalidGear
from gearsweep_workers.ge.records import op_record
from gearsweep_workers.ge_lowering.node_view import GeNodeView, channels_first
from gearsweep_workers.ge_lowering.operator_row import (
    GeOperator,
    Growth,
    Meaning,
    NamedBy,
    NewSizes,
    required,
    row,
)
from gearsweep_workers.ge_lowering.storage import axis_names
from gearsweep_workers.ge_lowering.table import windows
from gearsweep_workers.ge_lowering.table.quantisation import pending_offset
from gearsweep_workers.ir.dtypes import DType


def _filter(view: GeNodeView) -> str:
    """Return the filter as [N,C,H,W]. One with no format is as its data's framework has it."""
    value, position = view.input("filter"), view.ports["filter"][0]
    ports = op_record(view.node).inputs
    axes = axis_names(ports[position], view.rank(value)) if position < len(ports) else None
    usual = view.axes[1:] + "N" if view.axes.endswith("C") else view.axes
    return view.transpose(value, channels_first(axes or usual))


def _convolve(view: GeNodeView, weights: str, groups: int) -> str:
    image = view.to_onnx_image(view.x)
    strides, dilations = view.spatial("strides"), view.spatial("dilations")
    span = windows.spans(view.dims(weights)[2:], dilations)
    window = {"group": groups, "strides": strides, "dilations": dilations}
    window |= windows.padding(view, image, span, strides)
    if view.dtype(image) == DType.INT8:
        return view.from_onnx_image(_convolve_integers(view, image, weights, window))
    weights = view.cast(weights, view.dtype(image))
    bias = view.reshape(view.like("bias", image), view.dims(weights)[:1])
    return view.from_onnx_image(view.op("Conv", image, weights, bias, **window))


def _convolve_integers(
    view: GeNodeView, image: str, weights: str, window: Mapping[str, Any]
) -> str:
    """GE pads with `offset_x`. ONNX pads with a zero point, which it also takes off the data."""
    padding = view["offset_x"]
    zero = view.scalar(pending_offset(view) or padding, image)
    result = view.op("ConvInteger", image, weights, zero, **window)
    terms = [view.like("bias", result)]
    if padding:
        axes = list(range(1, view.rank(weights)))
        sums = view.op("ReduceSum", view.cast(weights, DType.INT32), axes=axes, keepdims=0)
        terms.append(view.affine(sums, padding))
    for term in filter(None, terms):
        result = view.op("Add", result, view.along(term, 1, result))
    return result


def _conv(view: GeNodeView) -> str:
    weights, groups = _filter(view), view["groups"]
    channels = view.shape(view.x)[view.axes.index("C")]
    if groups == 1 and isinstance(channels, int) and channels % view.dims(weights)[1] == 0:
        groups = max(channels // view.dims(weights)[1], 1)  # TensorFlow leaves it to the shapes.
    return _convolve(view, weights, groups)


def _depthwise(view: GeNodeView) -> str:
    """A filter of K outputs for each of C channels is [K,C,H,W] or already [C*K,1,H,W]."""
    weights = _filter(view)
    outputs, channels, *kernel = view.dims(weights)
    if channels > 1:
        by_channel = view.transpose(weights, [1, 0, 2, 3])
        return _convolve(view, view.reshape(by_channel, [outputs * channels, 1, *kernel]), channels)
    axis = view.axes.index("C")
    return _convolve(view, weights, view.dims(view.x, slice(axis, axis + 1))[0])


def _transposed(view: GeNodeView) -> str:
    image, weights = view.to_onnx_image(view.x or view.input("out_backprop")), _filter(view)
    strides, dilations = view.spatial("strides"), view.spatial("dilations")
    span = windows.spans(view.dims(weights)[2:], dilations)
    pads, extra = _transposed_padding(view, image, span, strides)
    result = view.op(
        "ConvTranspose",
        image,
        view.cast(weights, view.dtype(image)),
        view.reshape(view.like("bias", image), [-1]),
        group=view["groups"],
        strides=strides,
        dilations=dilations,
        pads=pads,
        output_padding=extra,
    )
    return view.from_onnx_image(result)


def _input_size(view: GeNodeView) -> list[int]:
    """Return the shape asked of the result. Parsers write zeros where their model asks none."""
    has_one = "input_size" in view.ports or view.get("input_size")
    sizes = view.ints("input_size") if has_one else []
    return sizes if any(size > 0 for size in sizes) else []


def _transposed_padding(
    view: GeNodeView, image: str, span: Sequence[int], strides: Sequence[int]
) -> tuple[list[int], list[int]]:
    """Return what is cut from the ends of each axis, and what is added to its far end."""
    count, mode = len(span), windows.padding_mode(view)
    extra = view.spatial("output_padding") if view.get("output_padding") else [0] * count
    pads = [0] * 2 * count if mode else windows.listed_pads(view)
    asked = [_input_size(view)[axis] for axis in view.spatial_axes] if _input_size(view) else []
    if not asked and mode in (None, "VALID"):
        return pads, extra
    sizes = view.dims(image, slice(2, None))
    full = [(n - 1) * stride + k for n, stride, k in zip(sizes, strides, span, strict=True)]
    asked = asked or [n * stride for n, stride in zip(sizes, strides, strict=True)]
    if mode and mode != "VALID":
        pads = windows.split_pads([a - b for a, b in zip(full, asked, strict=True)], mode)
    extra = [asked[at] - full[at] + pads[at] + pads[count + at] for at in range(count)]
    if not all(0 <= size < stride for size, stride in zip(extra, strides, strict=True)):
        raise InvalidGear(f"its input_size asks for {asked}, which {list(sizes)} cannot become")
    return pads, extra


def _resize_input_size(view: GeNodeView, growth: Growth) -> Mapping[str, Sequence[int]]:
    return {"input_size": growth.outputs[0]} if _input_size(view) else {}


def _family(
    name: str,
    ports: str,
    meaning: Meaning,
    axes: str,
    resize: NewSizes | None = None,
    **more: object,
) -> GeOperator:
    window = {
        "strides": required(list[int]),
        "pads": required(list[int]),
        "dilations": (1,) * len(axes),
    }
    attrs = window | {"data_format": axes} | more | windows.MODES
    return row(name, ports, meaning, resize, NamedBy.DESCRIPTOR, **attrs)


def _transposed_forms(name: str, axes: str) -> tuple[GeOperator, GeOperator]:
    attrs = {"groups": 1, "output_padding": (0,) * len(axes), "offset_x": 0}
    declared = _family(name, f"input_size {_PORTS}", _transposed, axes, _resize_input_size, **attrs)
    return declared.and_d_form(input_size=required(list[int]))


def _backprop_forms(name: str, axes: str) -> tuple[GeOperator, GeOperator]:
    ports = "input_size filter out_backprop -> y"
    return _family(name, ports, _transposed, axes, _resize_input_size, groups=1).and_d_form(
        input_size=required(list[int])
    )


_PORTS = "x filter bias? offset_w? -> y"

ROWS = (
    _family("Conv2D", _PORTS, _conv, "NHWC", groups=1, offset_x=0),
    _family("Conv3D", _PORTS, _conv, "NDHWC", groups=1, offset_x=0),
    _family("DepthwiseConv2D", _PORTS, _depthwise, "NHWC", offset_x=0),
    *_transposed_forms("Conv2DTranspose", "NHWC"),
    *_transposed_forms("Conv3DTranspose", "NDHWC"),
    *_backprop_forms("Conv2DBackpropInput", "NHWC"),
    *_backprop_forms("Conv3DBackpropInput", "NDHWC"),
    _family(
        "Deconvolution",
        _PORTS,
        _transposed,
        "NCHW",
        strides=(1, 1),
        pads=(0,) * 4,
        groups=1,
        offset_x=0,
    ),
)
