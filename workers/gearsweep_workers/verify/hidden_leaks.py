"""Padding that gets in and seldom shows, because a label, a threshold or a maximum follows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gearsweep_workers.ir.dtypes import FLOATS
from gearsweep_workers.ir.graph import Graph, Model, Node
from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.ops.axes import ModelFacts, worked_axes
from gearsweep_workers.ops.operators import (
    EXTREMES,
    RESHAPES,
    UNARY,
    NotConstant,
    family,
    is_random,
)
from gearsweep_workers.runtimes.compare import magnitudes, widened
from gearsweep_workers.verify.leaks import Side, cropped
from gearsweep_workers.verify.signs import THRESHOLDS, varying

_PICKS_ALONG_AXES = EXTREMES | {"Hardmax", "TopK"}
_HIDES = THRESHOLDS | _PICKS_ALONG_AXES | {"Equal"}
_MAY_SATURATE = UNARY | {"Clip", "Softmax"}
_HANDS_ON = RESHAPES | family("Cast Expand Max")
_MASKED = -1e3
"""A score below this has had a mask added to it, and is not meant ever to win."""


class Hidden(NamedTuple):
    """A tensor that a node may hide, by its names in a gear and in that of a smaller input."""

    node: Node
    name: str
    small_name: str


def hidden_tensors(small: Model, gear: Model) -> Iterator[Hidden]:
    twins = {node.outputs: node for node in small.graph.nodes}
    from_inputs, readers = varying(gear), gear.consumers()
    noisy: set[str] = set()
    for node in gear.graph.nodes:
        if any(map(is_random, Graph([node], (), ()).walk())) or noisy.intersection(node.reads()):
            noisy.update(filter(None, node.outputs))
            continue
        twin = twins.get(node.outputs)
        if twin and twin.op == node.op and _hides(node, gear, readers):
            for name, small_name in zip(node.inputs, twin.inputs, strict=False):
                own, other = gear.type(name), small.type(small_name)
                is_alike = own.is_static and other.is_static and len(own.dims) == len(other.dims)
                if is_alike and own.dtype in FLOATS and name in from_inputs:
                    yield Hidden(node, name, small_name)


def _hides(node: Node, gear: Model, readers: Mapping[str, list[Node]]) -> bool:
    op = node.qualified_op
    if op == "Cast":
        return node.attrs["to"] not in FLOATS
    if op in ("Max", "Min"):  # Against a constant, it is an activation like any other.
        return gear.constants.keys().isdisjoint(node.inputs)
    if op == "ReduceMax" and _steadies_an_exp(node.outputs[0], readers):
        return False
    return op in _HIDES or (op in _MAY_SATURATE and node.outputs[0] in gear.graph.outputs)


def _steadies_an_exp(name: str, readers: Mapping[str, list[Node]]) -> bool:
    """In a softmax that is written out, the maximum in `exp(x - max(x))` cancels."""
    for node in readers.get(name, ()):
        result = node.outputs[0]
        if node.op == "Sub" and any(each.op == "Exp" for each in readers.get(result, ())):
            return True
        if node.op in _HANDS_ON and _steadies_an_exp(result, readers):
            return True
    return False


def padding_may_win(
    node: Node, gear: Model, real: Array, padded: Array, side: Side, tolerance: float
) -> bool:
    """Say whether the padding beats any one real step, as it would an input made of such steps."""
    if node.qualified_op not in _PICKS_ALONG_AXES or not (real.size and real.ndim):
        return False
    axes = tuple(axis % real.ndim for axis in _picked_axes(node, gear, real.shape, side))
    sign = -1 if node.op.endswith("Min") or not node.attrs.get("largest", 1) else 1
    real, padded = (sign * widened(each) for each in (real, padded))
    shape = [padded.shape[axis] if axis in axes else size for axis, size in enumerate(real.shape)]
    rivals = cropped(padded, shape, side)
    cropped(rivals, real.shape, side)[...] = -np.inf
    best = rivals.max(axes)
    margin = tolerance * magnitudes(real).max()
    return bool(((best > real.min(axes) + margin) & (best > _MASKED)).any())


def _picked_axes(node: Node, gear: Model, shape: tuple[int, ...], side: Side) -> Sequence[int]:
    """Return the axes along which one real result is picked from among padding too."""
    if node.op == "MaxPool":
        return [axis for axis in range(2, len(shape)) if _overhangs(node, axis, shape, side)]
    if node.op == "GlobalMaxPool":
        return range(2, len(shape))
    try:
        return worked_axes(ModelFacts(gear), node)
    except NotConstant:
        return range(len(shape))


def _overhangs(pool: Node, axis: int, shape: tuple[int, ...], side: Side) -> bool:
    """Say whether a window of a pool can lie partly beyond the real data."""
    attrs, at = pool.attrs, axis - 2
    pads = attrs.get("pads") or (0,) * 2 * (len(shape) - 2)
    is_padded = attrs.get("auto_pad", "").startswith("SAME") and attrs["kernel_shape"][at] > 1
    if side == "front":
        return bool(is_padded or pads[at])
    stride, gap = (attrs.get(name, (1,) * len(shape))[at] for name in ("strides", "dilations"))
    window = (attrs["kernel_shape"][at] - 1) * gap + 1
    begin, end = pads[at :: len(shape) - 2]
    unused = (shape[axis] + begin + end - window) % stride
    return bool(is_padded or end > unused or (unused and attrs.get("ceil_mode")))
