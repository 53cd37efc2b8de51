"""Rules for resampling and pooling."""

from collections.abc import Sequence

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops.axes import resize_axes
from gearsweep_workers.ops.operators import is_dilated
from gearsweep_workers.passes.opset.translator import Inexpressible, Outcome, Translator

_COORDINATES = "coordinate_transformation_mode"


def first_resize(to: Translator, node: Node) -> Outcome:
    """Upsample, or the Resize of opset 10, which rounds down to enlarge and up to shrink."""
    data, mode = node.inputs[0], node.attrs.get("mode", "nearest")

    def resized(value: str, scales: str, **attrs: str) -> str:
        return to.say(
            "Resize", value, "", scales, mode=mode, **attrs, **{_COORDINATES: "asymmetric"}
        )

    if node.op == "Upsample" or mode != "nearest":
        given = node.input(1) or to.constant(node.attrs["scales"], DType.FLOAT)
        return resized(data, given, nearest_mode="floor")
    scales = to.argument(node, "scales") or []
    for rounding, bounded in (("ceil", min), ("floor", max)):
        part = [bounded(scale, 1) for scale in scales]
        if set(part) != {1}:
            data = resized(data, to.constant(part, DType.FLOAT), nearest_mode=rounding)
    return data


def resize_with_all_inputs(to: Translator, node: Node) -> Node:
    roi, scales = (node.input(at) or to.constant([], DType.FLOAT) for at in (1, 2))
    return node.replace((node.inputs[0], roi, scales, node.input(3)))


def resize_with_optional_inputs(to: Translator, node: Node) -> Node:
    attrs = dict(node.attrs)
    if attrs.get(_COORDINATES) == "tf_half_pixel_for_nn":
        if (attrs.get("mode", "nearest"), attrs.get("nearest_mode")) != ("nearest", "floor"):
            raise Inexpressible("`tf_half_pixel_for_nn` went in opset 13")
        # To round x down is to round x - 0.5 to the nearest, with halves going up.
        attrs |= {_COORDINATES: "half_pixel", "nearest_mode": "round_prefer_ceil"}
    given = ("" if to.types[name].shape == (0,) else name for name in node.inputs[1:])
    return node.replace((node.inputs[0], *given), attrs=attrs)


def _lengths(to: Translator, node: Node) -> list[tuple[int, float]]:
    """Return each resized axis's length before and after, which is not yet rounded."""
    before = [to.size(node.inputs[0], axis) for axis in resize_axes(to, node)]
    sizes, scales = to.argument(node, "sizes"), to.argument(node, "scales") or []
    if sizes:
        policy = node.attrs.get("keep_aspect_ratio_policy", "stretch")
        if policy == "stretch":
            return list(zip(before, sizes, strict=True))
        ratios = (new / old for old, new in zip(before, sizes, strict=True))
        scales = [min(ratios) if policy == "not_larger" else max(ratios)] * len(before)
    return [(old, old * scale) for old, scale in zip(before, scales, strict=True)]


def resize_without_symmetry(to: Translator, node: Node) -> Node:
    if node.attrs.get(_COORDINATES) != "half_pixel_symmetric":
        return node
    if any(new % 1 for _, new in _lengths(to, node)):
        raise Inexpressible("`half_pixel_symmetric` came in opset 19, and its sizes are not whole")
    return node.replace(attrs={**node.attrs, _COORDINATES: "half_pixel"})


def resize_of_all_axes(to: Translator, node: Node) -> Node:
    attrs, (data, roi, scales, sizes) = dict(node.attrs), map(node.input, range(4))
    mode = attrs.get("mode", "nearest")
    if attrs.pop("antialias", 0) and mode != "nearest":  # noqa: SIM102 - two questions
        if mode != "linear" or any(new < old for old, new in _lengths(to, node)):
            raise Inexpressible("`antialias` came in opset 18")
    scales, sizes = ("" if to.types[name].shape == (0,) else name for name in (scales, sizes))
    if attrs.pop("keep_aspect_ratio_policy", "stretch") != "stretch" and sizes:
        lengths = [new for _, new in _lengths(to, node)]
        if any(length % 1 for length in lengths):
            raise Inexpressible("it keeps an aspect ratio by rounding, which came in opset 18")
        sizes = to.constant(lengths)
    if attrs.pop("axes", None):
        axes, rank = resize_axes(to, node), len(to.shape(data))
        scales = scales and _spread(to, scales, axes, to.like(scales, [1] * rank))
        sizes = sizes and _spread(to, sizes, axes, to.say("Shape", data))
        if attrs.get(_COORDINATES) == "tf_crop_and_resize":
            ends = [*axes, *(rank + axis for axis in axes)]
            roi = _spread(to, roi, ends, to.like(roi, [0] * rank + [1] * rank))
        else:
            roi = ""
    return node.replace((data, roi, scales, sizes), attrs=attrs)


def _spread(to: Translator, values: str, places: Sequence[int], others: str) -> str:
    """Return the list `others`, with `values` at some places."""
    count = to.size(others, 0)
    picks = [count + places.index(at) if at in places else at for at in range(count)]
    return to.say("Gather", to.say("Concat", others, values, axis=0), to.constant(picks))


def unshifted_roi_align(_: Translator, node: Node) -> Node:
    """Shifting the boxes would not do, as the old operator also enlarges those under a pixel."""
    attrs = dict(node.attrs)
    if attrs.pop(_COORDINATES, "half_pixel") == "half_pixel":
        raise Inexpressible("`half_pixel` came in opset 16")
    return node.replace(attrs=attrs)


def spatial_grid_sample(_: Translator, node: Node) -> Node:
    mode = node.attrs.get("mode", "bilinear")
    return node.replace(attrs={**node.attrs, "mode": mode.removeprefix("bi")})


def planar_grid_sample(to: Translator, node: Node) -> Node:
    if len(to.shape(node.inputs[0])) != 4:
        raise Inexpressible("GridSample takes only images before opset 20")
    mode = node.attrs.get("mode", "linear")
    return node.replace(attrs={**node.attrs, "mode": mode if mode == "nearest" else f"bi{mode}"})


def undilated_pool(_: Translator, node: Node) -> Node:
    if is_dilated(node):
        return node
    return node.replace(attrs={k: value for k, value in node.attrs.items() if k != "dilations"})
