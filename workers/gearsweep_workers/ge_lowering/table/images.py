"""Operators that change the size of an image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ge.attributes import DataType
from gearsweep_workers.ge_lowering.node_view import GeNodeView
from gearsweep_workers.ge_lowering.operator_row import (
    GeOperator,
    Growth,
    Meaning,
    NamedBy,
    if_given,
    required,
    row,
)
from gearsweep_workers.ir.dtypes import DType


def _to_size(view: GeNodeView, image: str, name: str, **attrs: Any) -> str:
    image = view.to_onnx_image(image)
    kept = view.op("Shape", image, end=2)
    sizes = view.op("Concat", kept, view.sizes(name), axis=0)
    return view.from_onnx_image(view.op("Resize", image, "", "", sizes, **attrs))


def _coordinates(view: GeNodeView) -> str:
    if view["align_corners"]:
        return "align_corners"
    return "half_pixel" if view["half_pixel_centers"] else "asymmetric"


def _bilinear(view: GeNodeView) -> str:
    if view.dtype_attribute("dtype", DType.FLOAT) not in (DType.FLOAT, DType.FLOAT16):
        raise Unsupported("its dtype asks for a result that is neither float32 nor float16")
    # `dtype` defaults to float32 as in TensorFlow, yet GE's own graphs keep float16 data so.
    image = view.x if view.dtype(view.x) == DType.FLOAT16 else view.cast(view.x, DType.FLOAT)
    mode = _coordinates(view)
    return _to_size(view, image, "size", mode="linear", coordinate_transformation_mode=mode)


def _nearest(view: GeNodeView) -> str:
    if any(scales := view.get("scales", ())):  # Zeros leave it to the sizes.
        sizes = view.dims(view.to_onnx_image(view.x), slice(2, None))
        if [size * scale for size, scale in zip(sizes, scales, strict=True)] != view.ints("size"):
            raise Unsupported(f"its scales {list(scales)} are not the ratios of its sizes")
    mode = _coordinates(view)
    rounding = "floor" if mode == "asymmetric" else "round_prefer_ceil"
    return _to_size(
        view, view.x, "size", nearest_mode=rounding, coordinate_transformation_mode=mode
    )


def _onnx_resize(view: GeNodeView) -> str:
    roi, scales, sizes = (
        value if (value := view.input(name)) and view.count(value) else ""
        for name in ("roi", "scales", "sizes")
    )
    attrs = {name: view[name] for name in _ONNX_RESIZE}
    if sizes and view.count(sizes) == 2 < view.rank(view.x):
        return _to_size(view, view.x, "sizes", **attrs)
    factors = ("", view.sizes("sizes")) if sizes else (view.cast(scales, DType.FLOAT),)
    return view.op("Resize", view.x, roi, *factors, **attrs)


def _resize_sizes(view: GeNodeView, growth: Growth) -> Mapping[str, Sequence[int]]:
    return {"sizes": growth.outputs[0]} if len(view.ints("sizes")) == view.rank(view.x) else {}


def _upsample(view: GeNodeView) -> str:
    scales = view.builder.constant([1, 1, view["stride_h"], view["stride_w"]], DType.FLOAT)
    repeated = view.op(
        "Resize",
        view.x,
        "",
        scales,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    return view.affine(repeated, view["scale"])


def _blocks(op: str) -> Meaning:
    def meaning(view: GeNodeView) -> str:
        mode = {"mode": view["mode"]} if op == "DepthToSpace" else {}
        image = view.to_onnx_image(view.x)
        return view.from_onnx_image(view.op(op, image, blocksize=view["block_size"], **mode))

    return meaning


def _shuffle_channels(view: GeNodeView) -> str:
    channels, *space = view.dims(view.x, slice(1, None))
    groups = view.op("Reshape", view.x, shape=[0, view["group"], -1, *space])
    swapped = view.transpose(groups, [0, 2, 1, *range(3, 3 + len(space))])
    return view.op("Reshape", swapped, shape=[0, channels, *space])


def _sampled(name: str, meaning: Meaning, **attrs: object) -> GeOperator:
    corners = {"align_corners": False, "half_pixel_centers": False}
    return row(name, "x size -> y", meaning, NamedBy.DESCRIPTOR, **corners, **attrs)


_ONNX_RESIZE = {
    "coordinate_transformation_mode": "half_pixel",
    "cubic_coeff_a": -0.75,
    "exclude_outside": 0,
    "extrapolation_value": 0.0,
    "mode": "nearest",
    "nearest_mode": "round_prefer_floor",
}

ROWS = (
    _sampled("ResizeBilinearV2", _bilinear, dtype=DataType.from_onnx(DType.FLOAT)),
    _sampled("ResizeBilinearV2", _bilinear).d_form(size=required(list[int])),
    _sampled("ResizeNearestNeighborV2", _nearest, scales=if_given(list[float])),
    _sampled("ResizeNearestNeighborV2", _nearest).d_form(size=required(list[int])),
    row(
        "Resize",
        "x roi? scales? sizes? -> y",
        _onnx_resize,
        _resize_sizes,
        NamedBy.DESCRIPTOR,
        **_ONNX_RESIZE,
    ),
    row("Upsample", "x -> y", _upsample, scale=1.0, stride_h=2, stride_w=2),
    row(
        "DepthToSpace",
        "x -> y",
        _blocks("DepthToSpace"),
        NamedBy.ATTRIBUTE,
        block_size=required(int),
        mode="DCR",
        data_format="NHWC",
    ),
    row(
        "SpaceToDepth",
        "x -> y",
        _blocks("SpaceToDepth"),
        NamedBy.ATTRIBUTE,
        block_size=required(int),
        data_format="NHWC",
    ),
    row("ShuffleChannel", "x -> y", _shuffle_channels, group=1),
)
