"""Rules for operators that move or pick elements."""

import numpy as np

from gearsweep_workers.ir.dtypes import INT64_MAX, UNKNOWN, DType
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops.axes import pad_amounts
from gearsweep_workers.passes.opset.schemas import spelled
from gearsweep_workers.passes.opset.translator import Inexpressible, Outcome, Translator


def _size(to: Translator, value: str, axis: int) -> str:
    """Return an axis's size as a value, which is a constant unless the axis is open."""
    return to.say("Gather", to.say("Shape", value), to.constant(axis))


def reshape_without_zeros(to: Translator, node: Node) -> Outcome:
    """Without `allowzero`, a 0 copies the input's size. A -1 can stand for a true 0."""
    data, shape = node.inputs[0], node.input(1) or to.constant(node.attrs["shape"])
    given, sizes = to.types[data], to.constants.get(shape)
    may_be_zero = 0 in sizes.tolist() if sizes else not given.is_static or 0 in given.dims
    if node.attrs.get("allowzero") and may_be_zero:
        if sizes:
            return to.like(data, np.zeros(sizes.tolist()))
        shape = to.say("Where", to.say("Equal", shape, to.constant(0)), to.constant(-1), shape)
    return node.replace((data, shape), attrs={})


def whole_shape(to: Translator, node: Node) -> Outcome:
    start, end = node.attrs.get("start", 0), node.attrs.get("end", INT64_MAX)
    if (start, end) == (0, INT64_MAX):
        return node.replace(attrs={})
    return to.say("Slice", to.say("Shape", node.inputs[0]), starts=[start], ends=[end])


def split_by_sizes(to: Translator, node: Node) -> Node:
    """With `num_outputs`, the last part may be shorter."""
    attrs = dict(node.attrs)
    if count := attrs.pop("num_outputs", None):
        size = to.size(node.inputs[0], attrs.get("axis", 0))
        part = -(-size // count)
        attrs["split"] = (*[part] * (count - 1), size - part * (count - 1))
    return node.replace(attrs=attrs)


def first_index(to: Translator, node: Node) -> Outcome:
    """The last of equal extremes is the first of the data reversed."""
    data, attrs = node.inputs[0], dict(node.attrs)
    if not attrs.pop("select_last_index", 0):
        return node
    axis = attrs.get("axis", 0)
    backwards = to.say("Slice", data, starts=[-1], ends=[-INT64_MAX], axes=[axis], steps=[-1])
    last = to.say("Sub", _size(to, data, axis), to.constant(1))
    return to.say("Sub", last, to.say(node.op, backwards, **attrs))


def unbatched_gather(to: Translator, node: Node) -> Outcome:
    """Put each index's own place in the batch before it."""
    data, indices = node.inputs
    if not (count := node.attrs.get("batch_dims")):
        return node
    outer = to.dims(indices)[:-1]
    places = np.moveaxis(np.indices(outer[:count]), 0, -1)
    places = places.reshape(*outer[:count], *[1] * (len(outer) - count), count)
    spread = to.say("Expand", to.constant(places), shape=[*outer, count])
    return to.say(
        "GatherND", data, to.say("Concat", spread, to.cast(indices, DType.INT64), axis=-1)
    )


def trilu(to: Translator, node: Node) -> Outcome:
    data, zero, one = node.inputs[0], to.constant(0), to.constant(1)
    rows, columns = (to.say("Range", zero, _size(to, data, axis), one) for axis in (-2, -1))
    diagonal = to.say("Add", to.say("Unsqueeze", rows, axes=[1]), node.input(1) or zero)
    dropped = to.say("Less" if node.attrs.get("upper", 1) else "Greater", columns, diagonal)
    if to.dtype(data) == DType.BOOL:
        return to.say("And", data, to.say("Not", dropped))
    return to.say("Where", dropped, to.like(data, 0), data)


def pad_of_all_axes(to: Translator, node: Node) -> Node:
    if not node.input(3):
        return node
    data, pads = node.inputs[0], pad_amounts(to, node)
    sides = [pads.get(axis, (0, 0)) for axis in range(len(to.shape(data)))]
    return node.replace((data, to.constant(np.transpose(sides).ravel()), node.inputs[2]))


def pad_without_wrap(to: Translator, node: Node) -> Outcome:
    if node.attrs.get("mode") != "wrap":
        return node
    result = node.inputs[0]
    for axis, (before, after) in pad_amounts(to, node).items():
        if min(before, after) < 0:
            raise Inexpressible("it both crops and wraps, and `wrap` came in opset 19")
        if before or after:
            places = np.pad(np.arange(to.size(result, axis)), (before, after), "wrap")
            result = to.say("Gather", result, to.constant(places), axis=axis)
    return result


def pad_with_inputs(to: Translator, node: Node) -> Node:
    data, attrs = node.inputs[0], dict(node.attrs)
    pads, value = to.constant(attrs.pop("pads")), attrs.pop("value", 0)
    return node.replace((data, pads, to.like(data, value) if value else ""), attrs=attrs)


def top_k_with_input(to: Translator, node: Node) -> Node:
    attrs = dict(node.attrs)
    return node.replace((node.inputs[0], to.constant([attrs.pop("k")])), attrs=attrs)


def scatter_elements(to: Translator, node: Node) -> Outcome:
    return to.say("ScatterElements", *node.inputs, **node.attrs)


def dft_with_attribute(to: Translator, node: Node) -> Node:
    """Its default axis was 1, and is -2."""
    (axis,) = to.argument(node, "axis") or [-2]
    attrs = {**node.attrs, "axis": axis % len(to.shape(node.inputs[0]))}
    return node.replace(node.inputs[:2], attrs=attrs)


def element_of_optional(to: Translator, node: Node) -> Outcome:
    """From opset 18 on, the input need not be an optional."""
    value = node.input(0)
    if value and (to.types[value] == UNKNOWN or spelled(to.types[value]).startswith("optional")):
        return node
    return value if node.op == "OptionalGetElement" else to.constant(bool(value), DType.BOOL)
