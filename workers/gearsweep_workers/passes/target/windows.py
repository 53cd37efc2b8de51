"""Convolutions and pools in forms that more targets take."""

import math
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from gearsweep_workers.ir.dtypes import FLOATS
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.ops.axes import worked_axes
from gearsweep_workers.passes.opset.translator import Inexpressible, Outcome
from gearsweep_workers.passes.target.masks import has_mask
from gearsweep_workers.passes.target.rewriter import Rewriter

_WIDEST_POOL = 7
"""A long window overflows RKNN's registers."""


class _Window(NamedTuple):
    """How a window slides along one axis."""

    size: int
    kernel: int
    stride: int
    gap: int
    before: int
    after: int
    results: int

    def places(self) -> Array:
        """Return what each result reads, as [results, kernel]. The data starts at 0."""
        starts = np.arange(self.results) * self.stride - self.before
        return starts[:, None] + np.arange(self.kernel) * self.gap

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the data."""
        return max(int(self.places()[-1, -1]) + 1 - self.size, 0)


def _windows(to: Rewriter, node: Node) -> list[_Window]:
    if any(node.outputs[1:]):
        raise Inexpressible("it gives indices")
    sizes, counts = (to.dims(name)[2:] for name in (node.inputs[0], node.outputs[0]))
    attrs, rank = node.attrs, len(sizes)
    kernel = attrs.get("kernel_shape") or to.dims(node.inputs[1])[2:]
    strides, gaps = (attrs.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads, mode = attrs.get("pads", [0] * 2 * rank), attrs.get("auto_pad", "")
    axes = zip(sizes, kernel, strides, gaps, pads[:rank], pads[rank:], counts, strict=True)
    windows = [_Window(*axis) for axis in axes]
    for at, window in enumerate(windows if mode.startswith("SAME") else ()):
        before = (window.overhang + (mode == "SAME_LOWER")) // 2
        windows[at] = window._replace(before=before, after=window.overhang - before)
    return windows


def _attributes(windows: list[_Window]) -> dict[str, Any]:
    _, kernel, strides, gaps, before, after, _ = zip(*windows, strict=True)
    dilations = {"dilations": gaps} if max(gaps) > 1 else {}
    return {"kernel_shape": kernel, "strides": strides, "pads": before + after, **dilations}


def planar_convolution(to: Rewriter, node: Node) -> Outcome:
    """Each depth of the result is an image of the batch, with the depths it reads as channels."""
    (depth, *plane), (data, weight) = _windows(to, node), node.inputs[:2]
    (batch, channels, _, *image), (filters, width, _, *kernel) = to.dims(data), to.dims(weight)
    data = to.reshaped(data, [batch, channels, depth.size, math.prod(image)])
    if depth.before or depth.overhang:
        data = to.say("Pad", data, pads=[0, 0, depth.before, 0, 0, 0, depth.overhang, 0])
    data = to.say("Gather", data, to.constant(depth.places().ravel() + depth.before), axis=2)
    data = to.swapped(data, [batch, channels, depth.results, depth.kernel * math.prod(image)])
    data = to.reshaped(data, [batch * depth.results, channels * depth.kernel, *image])
    weight = to.reshaped(weight, [filters, width * depth.kernel, *kernel])
    group = node.attrs.get("group", 1)
    planes = to.say("Conv", data, weight, *node.inputs[2:], group=group, **_attributes(plane))
    result = to.swapped(planes, [batch, depth.results, filters, math.prod(to.dims(planes)[2:])])
    return to.reshaped(result, to.dims(node.outputs[0]))


def planar_pools(to: Rewriter, node: Node) -> Outcome:
    """Pool each plane, and then along the depth."""
    depth, *plane = _windows(to, node)
    batch, channels, _, *image = to.dims(data := node.inputs[0])
    kept = {k: v for k, v in node.attrs.items() if k in ("ceil_mode", "count_include_pad", "p")}
    data = to.reshaped(data, [batch, channels * depth.size, *image])
    data = to.say(node.op, data, **kept, **_attributes(plane))
    area = math.prod(window.results for window in plane)
    data = to.reshaped(data, [batch, channels, depth.size, area])
    data = to.say(node.op, data, **kept, **_attributes([depth, _Window(area, 1, 1, 1, 0, 0, area)]))
    return to.reshaped(data, to.dims(node.outputs[0]))


def average_as_convolution(to: Rewriter, node: Node) -> Outcome:
    """A window that is partly outside is then scaled up by the share that does not count."""
    data, windows = node.inputs[0], _windows(to, node)
    channels, kernel = to.size(data, 1), [window.kernel for window in windows]
    filters = to.like(data, np.full([channels, 1, *kernel], 1 / math.prod(kernel)))
    attrs = _attributes([window._replace(after=window.overhang) for window in windows])
    means = to.say("Conv", data, filters, group=channels, **attrs)
    shares, counts_pads = np.ones((1, 1)), node.attrs.get("count_include_pad", 0)
    for window in windows:
        places, end = window.places(), window.size + window.after * counts_pads
        is_counted = (places >= -window.before * counts_pads) & (places < end)
        shares = np.multiply.outer(shares, is_counted.mean(1))
    if not shares.all() or to.dims(means) != to.dims(node.outputs[0]):
        raise Inexpressible("its windows do not fit its data")
    return means if shares.min() == 1 else to.say("Mul", means, to.like(data, 1 / shares))


def maximum_of_gathers(to: Rewriter, node: Node) -> Outcome:
    """In place of the padding, a window reads one of its own elements twice."""
    data = node.inputs[0]
    for axis, window in enumerate(_windows(to, node), 2):
        places = window.places()
        is_inside = (places >= 0) & (places < window.size)
        if not is_inside.any(1).all():
            raise Inexpressible("a window holds only padding")
        places = np.where(is_inside, places, np.where(is_inside, places, 0).max(1, keepdims=True))
        taps = [to.say("Gather", data, to.constant(each), axis=axis) for each in places.T]
        data = reduce(partial(to.say, "Max"), taps)
    return data


def extreme_as_pool(to: Rewriter, node: Node) -> Outcome:
    """ReduceMax or ReduceMin, one axis at a time. A pool gives the lowest float for -infinity."""
    data, dims = node.inputs[0], to.dims(node.inputs[0])
    if to.dtype(data) not in FLOATS or has_mask(to, data):
        return node
    to.remarks[f"a {node.op} is a MaxPool, which holds for finite numbers"] = None
    data = to.say("Neg", data) if node.op == "ReduceMin" else data
    for axis in sorted(axis % len(dims) for axis in worked_axes(to, node)):
        while (size := dims[axis]) > 1:
            view = to.reshaped(data, [1, math.prod(dims[:axis]), size, math.prod(dims[axis + 1 :])])
            window, pads = [min(size, _WIDEST_POOL), 1], [0, 0, -size % min(size, _WIDEST_POOL), 0]
            data = to.say("MaxPool", view, kernel_shape=window, strides=window, pads=pads)
            dims[axis] = to.size(data, 2)
    data = to.say("Neg", data) if node.op == "ReduceMin" else data
    return to.reshaped(data, to.dims(node.outputs[0]))
