"""Nodes that run as they are, but that inference misreads once their inputs' shapes are known.

Each is rewritten to say the same in a way that checkers and runtimes agree on.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ir.dtypes import FLOATS, DType
from gearsweep_workers.ir.edits import recast
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops.operators import POOLS
from gearsweep_workers.ops.tables import table
from gearsweep_workers.specialise.kernels import NO_END
from gearsweep_workers.specialise.pools import explicit_pool, with_pads

if TYPE_CHECKING:
    from gearsweep_workers.specialise.specialiser import Handler, Specialiser


def _handler(restated: Callable[[Specialiser, Node], Node | None]) -> Handler:
    def handle(specialiser: Specialiser, node: Node) -> bool:
        if other := restated(specialiser, node):
            specialiser.add(other)
        return other is not None

    return handle


def _range(specialiser: Specialiser, node: Node) -> Node | None:
    """Runtimes take a list of one for a bound."""
    bounds = {name: specialiser.constants.get(name) for name in node.inputs}
    lists = {name: bound for name, bound in bounds.items() if bound and bound.shape == (1,)}
    scalars = {name: specialiser.constant(bound.reshaped(())) for name, bound in lists.items()}
    return node.replace(tuple(scalars.get(name, name) for name in node.inputs)) if lists else None


def _pad(specialiser: Specialiser, node: Node) -> Node | None:
    """They take axes in int32."""
    axes = specialiser.constants.get(node.input(3))
    if not axes or axes.dtype != DType.INT32:
        return None
    return node.replace((*node.inputs[:3], specialiser.constant(axes.array())))


def _dynamic_slice(specialiser: Specialiser, node: Node) -> Node | None:
    """They still run the forerunner of Slice, which ONNX has dropped."""
    bounds = [specialiser.constants.get(name) for name in node.inputs[1:] if name]
    if not all(bounds):
        return None
    values = [tensor.tolist() for tensor in bounds if tensor]
    arguments = dict(zip(("starts", "ends", "axes"), values, strict=False))
    return specialiser.with_arguments(recast(node, "Slice", node.inputs[:1]), **arguments)


def _stft(specialiser: Specialiser, node: Node) -> Node | None:
    """They take a real signal without its last axis of 1, which is how PyTorch exports it."""
    if len(specialiser.types[node.inputs[0]].shape or ()) != 2:
        return None
    return node.replace((specialiser.op("Unsqueeze", node.inputs[0], axes=[2]), *node.inputs[1:]))


def _negative_axes(specialiser: Specialiser, node: Node) -> Node | None:
    """They count axes from the end in every opset, where inference does so only from 11 on."""
    if specialiser.opset >= 11 or (shape := specialiser.types[node.inputs[0]].shape) is None:
        return None
    name = "axes" if "axes" in node.attrs else "axis"
    axes = node.attrs.get("axes") or (node.attrs.get("axis", 0),)
    rank = len(shape) + len(axes) * (node.op == "Unsqueeze")
    counted = tuple(axis + rank * (axis < 0) for axis in axes)
    if node.op == "Squeeze":  # Its old inference also takes the axes to be in order.
        counted = tuple(sorted(counted))
    if counted == axes or min(counted) < 0:
        return None
    return node.replace(attrs={**node.attrs, name: counted if name == "axes" else counted[0]})


def _split(specialiser: Specialiser, node: Node) -> Node | None:
    """They split evenly without the `num_outputs` that opset 18 asks for."""
    if specialiser.opset < 18 or node.input(1) or "num_outputs" in node.attrs:
        return _negative_axes(specialiser, node)
    return node.replace(attrs={**node.attrs, "num_outputs": len(node.outputs)})


def _slice(specialiser: Specialiser, node: Node) -> Node | None:
    """They take the largest integer for the far end, even backwards."""
    ends, steps = (specialiser.constants.get(node.input(index)) for index in (2, 4))
    if not (ends and steps and ends.size == steps.size and min(steps.tolist(), default=0) < 0):
        return _negative_axes(specialiser, node)
    pairs = zip(ends.tolist(), steps.tolist(), strict=True)
    plain = [-end if step < 0 and end in NO_END else end for end, step in pairs]
    if plain == ends.tolist():
        return None
    bound = specialiser.constant(plain, ends.dtype)
    return node.replace((*node.inputs[:2], bound, *node.inputs[3:]))


def _conv_transpose(specialiser: Specialiser, node: Node) -> Node | None:
    """They crop `SAME` to input x stride, whatever the `output_padding`."""
    attrs, weight = node.attrs, specialiser.types[node.input(1)]
    mode, extras = attrs.get("auto_pad", ""), attrs.get("output_padding", ())
    kernel = weight.dims[2:] if weight.is_static else attrs.get("kernel_shape")
    if not (mode.startswith("SAME") and any(extras) and kernel) or "output_shape" in attrs:
        return None
    gaps, strides = (attrs.get(name, (1,) * len(extras)) for name in ("dilations", "strides"))
    axes = zip(kernel, gaps, strides, extras, strict=False)
    totals = [max((width - 1) * gap + 1 + extra - stride, 0) for width, gap, stride, extra in axes]
    before = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
    return with_pads(node, (*before, *map(operator.sub, totals, before)))


def _resize(specialiser: Specialiser, node: Node) -> Node | None:
    return _resize_keeping_aspect(specialiser, node) or _resize_by_scales(specialiser, node)


def _resize_keeping_aspect(specialiser: Specialiser, node: Node) -> Node | None:
    """ONNX Runtime then leaves alone each axis that is counted from the end."""
    axes, policy = node.attrs.get("axes", ()), node.attrs.get("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch" or not node.input(3) or min(axes, default=0) >= 0:
        return None
    finding = f"ONNX Runtime does not resize the negative axes of {node}, against the specification"
    mend = "count them from the front to have them resized"
    if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Unsupported(f"{finding}: {mend}")
    specialiser.notes[node.outputs[0]] = f"{finding}, and nor does this gear: {mend}"
    kept = [at for at, axis in enumerate(axes) if axis >= 0]
    if not kept:
        return recast(node, "Identity", node.inputs[:1])
    sizes = specialiser.op("Gather", node.inputs[3], indices=kept)
    attrs = {**node.attrs, "axes": tuple(axes[at] for at in kept)}
    return node.replace((node.inputs[0], "", "", sizes), attrs=attrs)


def _resize_by_scales(specialiser: Specialiser, node: Node) -> Node | None:
    """They scale in float32, where 10 x 0.7 is 7 and not 6.99. Sizes say the same to all."""
    data, given = specialiser.types[node.inputs[0]], specialiser.constants.get(node.input(2))
    axes = node.attrs.get("axes", range(len(data.shape or ())))
    if not (given and given.size == len(axes) and data.is_static and all(data.dims)):
        return None
    old, scales = np.array(data.dims, np.float32).take(axes, mode="wrap"), given.array().ravel()
    new = np.floor(old * scales)
    is_same_ratio = new / old == scales
    is_misread = new != np.floor(old.astype(np.float64) * scales)
    is_crop = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if not (is_misread & is_same_ratio).any() or (is_crop and not is_same_ratio.all()):
        return None
    attrs = {key: value for key, value in node.attrs.items() if key != "keep_aspect_ratio_policy"}
    source, region = node.inputs[:2]
    if not is_same_ratio.all():  # Sizes would change the other axes' scales, so those go first.
        if data.dtype not in FLOATS and attrs.get("mode", "nearest") != "nearest":
            return None
        others = specialiser.constant(np.where(is_same_ratio, 1, scales), DType.FLOAT)
        source = specialiser.op("Resize", source, region, others, **attrs)
    no_scales = specialiser.constant([], DType.FLOAT) if specialiser.opset < 13 else ""
    return node.replace((source, region, no_scales, specialiser.constant(new)), attrs=attrs)


HANDLERS: dict[str, Handler] = table(
    ("ConvTranspose", _handler(_conv_transpose)),
    ("DynamicSlice", _handler(_dynamic_slice)),
    ("Pad", _handler(_pad)),
    ("Range", _handler(_range)),
    ("Resize", _handler(_resize)),
    ("Slice", _handler(_slice)),
    ("Split", _handler(_split)),
    ("STFT", _handler(_stft)),
    ("Concat Flatten Squeeze Unsqueeze", _handler(_negative_axes)),
    (POOLS, _handler(explicit_pool)),
)
