"""Pools whose padding ONNX Runtime and the specification read differently, made explicit."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ir.dtypes import DType, Shape
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops.operators import is_dilated
from gearsweep_workers.specialise.kernels import NO_END

if TYPE_CHECKING:
    from gearsweep_workers.specialise.specialiser import Specialiser


def explicit_pool(specialiser: Specialiser, node: Node) -> Node | None:
    mode = node.attrs.get("auto_pad", "NOTSET")
    if mode.startswith("SAME"):
        return _same_pool(specialiser, node)
    if not node.attrs.get("ceil_mode"):
        return None
    if mode == "VALID":
        return with_pads(node, (0, 0) * len(node.attrs["kernel_shape"]))
    return _ceil_mode_pool(specialiser, node)


def with_pads(node: Node, pads: tuple[int, ...]) -> Node:
    attrs = {name: value for name, value in node.attrs.items() if name != "auto_pad"}
    return node.replace(attrs={**attrs, "pads": tuple(max(pad, 0) for pad in pads)})


def _same_pool(specialiser: Specialiser, node: Node) -> Node | None:
    attrs, (dtype, shape, _) = node.attrs, specialiser.types[node.inputs[0]]
    sides = list(_same_pads(node, shape[2:])) if shape else []
    if not sides or len(sides) != len(attrs["kernel_shape"]):
        return None
    before, after = zip(*sides, strict=True)
    # ONNX Runtime refuses negative pads in its fast MaxPool, so there the specification decides.
    is_fast = node.op == "MaxPool" and dtype == DType.FLOAT and len(node.outputs) == 1
    if is_fast and not is_dilated(node) and min(before + after) < 0:
        return None
    departs = is_dilated(node) or min(before) < 0
    if not (departs or attrs.get("ceil_mode")):
        return None
    if min(before + after) < 0 and any(node.outputs[1:]):
        raise Unsupported(f"{node} gives indices, and its stride is longer than its window")
    if departs:
        specialiser.notes[node.outputs[0]] = (
            f"{node} has the pads {list(before + after)}, as ONNX Runtime reads its "
            f"{attrs['auto_pad']}; the specification reads it otherwise"
        )
    return with_pads(_cropped(specialiser, node, before + after), before + after)


def _same_pads(node: Node, sizes: Shape) -> Iterator[tuple[int, int]]:
    """Yield the pads that ONNX Runtime gives each axis, as far as they are known.

    It pads as if the window had no dilation, so 8 elements under a window of 3 with a dilation of
    2 give 6 and not 8. Where a stride is longer than the window, the pads are negative.
    """
    attrs, ones = node.attrs, (1,) * len(sizes)
    strides, dilations = attrs.get("strides", ones), attrs.get("dilations", ones)
    kernel = attrs["kernel_shape"]
    for size, width, stride, gap in zip(sizes, kernel, strides, dilations, strict=False):
        if stride < 1 or (stride > 1 and not isinstance(size, int)):
            return
        length = size if isinstance(size, int) else 1
        total = width - 1 - (length - 1) % stride
        before = int((total + (attrs["auto_pad"] == "SAME_LOWER")) / 2)
        after = total - before
        if after < 0 and attrs.get("ceil_mode") and node.op != "AveragePool":
            # A last window that overhangs still reads what the negative pad would cut off.
            after = min(after + ((width - 1) * gap + 1 - length - total) % stride, 0)
        yield before, after


def _ceil_mode_pool(specialiser: Specialiser, node: Node) -> Node | None:
    """Say with pads what `ceil_mode` means, in the cases where its readers differ.

    Those are a last window that starts past the data, a window that is larger than the data, and a
    mean that counts its padding over a last window that overhangs.
    """
    attrs, data = node.attrs, specialiser.types[node.inputs[0]]
    kernel = list(attrs.get("kernel_shape", ()))
    rank, ones = len(kernel), (1,) * len(kernel)
    pads, strides = attrs.get("pads", (0, 0) * rank), list(attrs.get("strides", ones))
    gaps = attrs.get("dilations", ones)
    if not data.is_static or {len(data.dims) - 2, len(pads) / 2, len(gaps), len(strides)} != {rank}:
        return None
    before, after = pads[:rank], pads[rank:]
    exact = []  # The end pads at which the last window ends: negative if it leaves data unread.
    is_awkward = False
    for axis, gap in enumerate(gaps):
        end = before[axis] + data.dims[2 + axis]
        room = end + after[axis] - (kernel[axis] - 1) * gap - 1
        if min(gap, strides[axis], room + strides[axis], kernel[axis] - after[axis]) < 1:
            return None
        last = room + -room % strides[axis]
        fitting = (end + after[axis] - 1) // gap + 1
        if max(before[axis], after[axis]) < fitting < kernel[axis]:
            kernel[axis], strides[axis], is_awkward = fitting, gap, True
        elif last >= end:
            last, is_awkward = last - strides[axis], True
        exact.append(last + (kernel[axis] - 1) * gap + 1 - end)
    padded = tuple(map(max, after, exact))
    has_uneven_mean = attrs.get("count_include_pad") and padded != after
    if not (is_awkward or has_uneven_mean):
        return None

    attrs = {**attrs, "kernel_shape": tuple(kernel), "strides": tuple(strides)}
    if all(map(operator.lt, padded, kernel)):
        if has_uneven_mean:  # The pads count and the overhang does not, so they become data.
            zeros = [0, 0, *before, 0, 0, *after]
            source = (
                specialiser.op("Pad", *node.inputs, pads=zeros) if any(pads) else node.inputs[0]
            )
            node, attrs = node.replace((source,)), {**attrs, "count_include_pad": 0}
            before, padded = (0,) * rank, tuple(map(operator.sub, padded, after))
        return node.replace(attrs={**attrs, "ceil_mode": 0, "pads": (*before, *padded)})
    # One axis needs `ceil_mode`, so the others are trimmed until it makes no difference to them.
    trimmed = (*before, *map(min, after, exact))
    if not is_awkward or (min(trimmed) < 0 and any(node.outputs[1:])):
        return None
    return with_pads(_cropped(specialiser, node.replace(attrs=attrs), trimmed), trimmed)


def _cropped(specialiser: Specialiser, node: Node, pads: tuple[int, ...]) -> Node:
    """Slice off a pool's data what negative pads stand for."""
    if min(pads) >= 0:
        return node
    rank = len(pads) // 2
    starts = [max(-pad, 0) for pad in pads[:rank]]
    ends = [min(pad, 0) or NO_END[1] for pad in pads[rank:]]
    axes = list(range(2, 2 + rank))
    data = specialiser.op("Slice", node.inputs[0], starts=starts, ends=ends, axes=axes)
    return node.replace((data,))
