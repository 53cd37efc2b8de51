"""Pools."""

import math
from typing import Any

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ge_lowering.node_view import GeNodeView
from gearsweep_workers.ge_lowering.operator_row import (
    GeOperator,
    Meaning,
    NamedBy,
    required,
    row,
)
from gearsweep_workers.ge_lowering.table import windows


def _slide(view: GeNodeView, op: str, **more: Any) -> str:
    image = view.to_onnx_image(view.x)
    if view.get("global_pooling"):
        return view.from_onnx_image(view.op(f"Global{op}", image))
    kernel, strides = view.spatial("ksize"), view.spatial("strides")
    span = windows.spans(kernel, more.get("dilations", [1] * len(kernel)))
    more |= windows.padding(view, image, span, strides)
    ceil_mode = int(bool(view.get("ceil_mode")) and not windows.padding_mode(view))
    result = view.op(op, image, kernel_shape=kernel, strides=strides, ceil_mode=ceil_mode, **more)
    return view.from_onnx_image(result)


def _max(view: GeNodeView) -> str:
    dilations = {"dilations": view.spatial("dilation")} if view.get("dilation") else {}
    return _slide(view, "MaxPool", **dilations)


def _max_with_mask(view: GeNodeView) -> tuple[str, str]:
    """PyTorch's pool. Its settings are listed as for NHWC, whatever the data's format."""
    kernel, strides, pads, dilations = (
        view.ints(name)[1:3] for name in ("ksize", "strides", "pads", "dilation")
    )
    result = view.op(
        "MaxPool",
        view.x,
        kernel_shape=kernel,
        strides=strides,
        pads=pads * 2,
        dilations=dilations,
        ceil_mode=int(view["ceil_mode"]),
    )
    return result, view.device_mask()


def _average(view: GeNodeView) -> str:
    divisor = view.get("divisor_override")
    if not divisor:
        counts_pads = view.get("count_include_pad", not view.get("exclusive", True))
        return _slide(view, "AveragePool", count_include_pad=int(counts_pads))
    if view["ceil_mode"] or view.get("global_pooling"):
        raise Unsupported("it has a divisor_override and windows that ksize does not give")
    mean = _slide(view, "AveragePool", count_include_pad=1)
    return view.affine(mean, math.prod(view.spatial("ksize")) / divisor)


def _caffe(view: GeNodeView) -> str:
    """Caffe counts padding in a mean, and rounds up where `ceil_mode` is 0."""
    image, op = view.to_onnx_image(view.x), ("MaxPool", "AveragePool")[view["mode"]]
    if view["global_pooling"]:
        return view.from_onnx_image(view.op(f"Global{op}", image))
    if set(view["dilation"]) != {1}:
        raise Unsupported("its window is dilated")
    result = view.op(
        op,
        image,
        kernel_shape=view.spatial("window"),
        strides=view.spatial("stride"),
        pads=windows.listed_pads(view, "pad"),
        ceil_mode=int(not view["ceil_mode"]),
        **({"count_include_pad": 1} if view["mode"] else {}),
    )
    return view.from_onnx_image(result)


def _adaptive_average(view: GeNodeView) -> str:
    image = view.to_onnx_image(view.x)
    if view.spatial("output_size") == [1, 1]:
        return view.from_onnx_image(view.op("GlobalAveragePool", image))
    pairs = list(zip(view.dims(image, slice(2, None)), view.spatial("output_size"), strict=True))
    if any(size % count for size, count in pairs):
        raise Unsupported("its output_size does not divide its input, so its windows are uneven")
    kernel = [size // count for size, count in pairs]
    return view.from_onnx_image(view.op("AveragePool", image, kernel_shape=kernel, strides=kernel))


def _pool(name: str, meaning: Meaning, **attrs: Any) -> GeOperator:
    attrs = {"ksize": required(list[int]), "strides": required(list[int])} | attrs
    attrs |= {name: mode for name, mode in windows.MODES.items() if name not in attrs}
    return row(name, "x -> y", meaning, NamedBy.ATTRIBUTE, **attrs)


_TENSORFLOW = {"padding": required(str), "data_format": "NHWC"}
_CALCULATED = {
    "padding_mode": "CALCULATED",
    "pads": (0, 0, 0, 0),
    "data_format": "NCHW",
    "global_pooling": False,
    "ceil_mode": False,
}

ROWS = (
    _pool("MaxPool", _max, **_TENSORFLOW),
    *row("MaxPoolV2", "x ksize strides -> y", _max, NamedBy.ATTRIBUTE, **_TENSORFLOW).and_d_form(
        "MaxPoolExt2", ksize=required(list[int]), strides=required(list[int])
    ),
    _pool("MaxPoolV3", _max, **_CALCULATED),
    _pool(
        "MaxPool3D",
        _max,
        padding=required(str),
        pads=(0,) * 6,
        dilation=(1,) * 5,
        ceil_mode=0,
        data_format="NDHWC",
    ),
    row(
        "MaxPoolWithArgmaxV1",
        "x -> y argmax",
        _max_with_mask,
        ksize=required(list[int]),
        strides=required(list[int]),
        pads=required(list[int]),
        dtype=3,
        dilation=(1, 1, 1, 1),
        ceil_mode=False,
    ),
    _pool("AvgPool", _average, **_TENSORFLOW),
    _pool("AvgPoolV2", _average, **_CALCULATED, exclusive=True, divisor_override=0),
    _pool(
        "AvgPool3D",
        _average,
        pads=required(list[int]),
        ceil_mode=False,
        count_include_pad=True,
        divisor_override=0,
        data_format="NDHWC",
    ),
    row(
        "Pooling",
        "x -> y",
        _caffe,
        NamedBy.DESCRIPTOR,
        mode=0,
        global_pooling=False,
        window=(1, 1),
        stride=(1, 1),
        pad=(0, 0, 0, 0),
        dilation=(1, 1, 1, 1),
        ceil_mode=0,
        data_format="NCHW",
    ),
    row("GlobalAveragePool", "x -> y", lambda view: view.op("GlobalAveragePool", view.x)),
    row(
        "AdaptiveAvgPool2d",
        "x -> y",
        _adaptive_average,
        NamedBy.DESCRIPTOR,
        output_size=required(list[int]),
    ),
)
