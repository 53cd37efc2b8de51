"""Rules for softmaxes, normalisations and other layers."""

import numpy as np

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import numpy_type
from gearsweep_workers.passes.opset.translator import Inexpressible, Outcome, Translator

_EPSILON = 1e-5


def flattening_softmax(to: Translator, node: Node) -> Outcome:
    """Before opset 13, it works on `axis` and all later axes together."""
    data, axis = node.inputs[0], node.attrs.get("axis", -1)
    if axis == -1 and to.types[data].shape is None:
        return node.replace(attrs={"axis": -1})
    shape = to.shape(data)
    axis %= len(shape)
    if all(size == 1 for size in shape[axis + 1 :]):
        return node.replace(attrs={"axis": axis})
    swap = list(range(len(shape)))
    swap[axis], swap[-1] = swap[-1], axis
    return to.say("Transpose", to.say(node.op, to.say("Transpose", data, perm=swap)), perm=swap)


def axis_softmax(to: Translator, node: Node) -> Outcome:
    data, axis = node.inputs[0], node.attrs.get("axis", 1)
    shape = to.types[data].shape
    if axis == -1 or (shape and all(size == 1 for size in shape[axis:][1:])):
        return node.replace(attrs={"axis": axis})
    rows = to.say(node.op, to.say("Flatten", data, axis=axis))
    return _shaped_like(to, rows, data)


def _shaped_like(to: Translator, value: str, other: str) -> str:
    return to.say("Reshape", value, to.say("Shape", other), allowzero=1)


def layer_normalization(to: Translator, node: Node) -> Outcome:
    """The form that compilers fuse. ONNX's body takes E[x²] - E[x]², which cancels badly."""
    data, scale, bias = node.inputs[0], node.inputs[1], node.input(2)
    axis = node.attrs.get("axis", -1)
    axes = list(range(axis if axis < 0 else axis - len(to.shape(data)), 0))
    dtype, stashed = to.dtype(scale), node.attrs.get("stash_type", DType.FLOAT)
    exact = dtype if dtype == DType.DOUBLE else DType.FLOAT
    wide = data if dtype == exact else to.cast(data, exact)
    mean = to.say("ReduceMean", wide, axes=axes)
    centred = to.say("Sub", wide, mean)
    variance = to.say("ReduceMean", to.say("Pow", centred, to.constant(2, exact)), axes=axes)
    epsilon = to.constant(node.attrs.get("epsilon", _EPSILON), exact)
    deviation = to.say("Sqrt", to.say("Add", variance, epsilon))
    normal = to.say("Div", centred, deviation)
    result = to.say("Mul", normal if dtype == exact else to.cast(normal, dtype), scale)
    result = to.say("Add", result, bias) if bias else result
    if not any(node.outputs[1:]):
        return result
    return result, to.cast(mean, stashed), to.cast(to.say("Reciprocal", deviation), stashed)


def group_normalization(to: Translator, node: Node) -> Outcome:
    """Its scale and bias are per group before opset 21 and per channel since; sizes tell which."""
    data, groups = node.inputs[0], node.attrs["num_groups"]
    dtype, channels = to.dtype(data), to.size(data, 1)
    wide = data if dtype == DType.DOUBLE else to.cast(data, DType.FLOAT)
    normal = to.say(
        "InstanceNormalization",
        to.reshape(wide, [0, groups, -1]),
        to.like(wide, [1] * groups),
        to.like(wide, [0] * groups),
        epsilon=node.attrs.get("epsilon", _EPSILON),
    )
    result = to.cast(_shaped_like(to, normal, data), dtype)
    for op, values in zip(("Mul", "Add"), node.inputs[1:], strict=True):
        if (count := to.size(values, 0)) != channels:
            owners = [channel * count // channels for channel in range(channels)]
            values = to.say("Gather", values, to.constant(owners))
        result = to.say(op, result, to.reshape(values, [-1] + [1] * (len(to.shape(data)) - 2)))
    return result


def dropout(to: Translator, node: Node) -> Outcome:
    """Outside training it does nothing, but opsets differ on what its mask then holds."""
    if node.input(2) and to.scalar(node.inputs[2]) != 0:
        raise Inexpressible("it may be in training mode, which came in opset 12")
    if any(map(to.is_read, node.outputs[1:])):
        raise Inexpressible("its mask is used, and has other values there")
    return node.inputs[0]


def time_major(to: Translator, node: Node) -> Outcome:
    """`layout = 1` puts the batch first in the data, the states and the results."""
    if not node.attrs.get("layout"):
        return node
    inputs = [
        to.say("Transpose", name, perm=[1, 0, 2]) if name and at in (0, 5, 6) else name
        for at, name in enumerate(node.inputs)
    ]
    attrs = {name: value for name, value in node.attrs.items() if name != "layout"}
    outputs = to.op_with_outputs(node.op, len(node.outputs), *inputs, **attrs)
    perms = ([2, 0, 1, 3], [1, 0, 2], [1, 0, 2])
    return tuple(to.say("Transpose", y, perm=perm) for y, perm in zip(outputs, perms, strict=False))


def attention_with_whole_mask(to: Translator, node: Node) -> Outcome:
    """From opset 24 on, a mask may be shorter than the keys, and an input may count them."""
    if node.input(6):
        return attention_as_its_body(to, node)
    keys, mask, past = node.inputs[1], node.input(3), node.input(4)
    if mask and to.size(mask, -1) != to.size(keys, -2) + (to.size(past, -2) if past else 0):
        return attention_as_its_body(to, node)
    return node


def attention_as_its_body(to: Translator, node: Node) -> Outcome:
    """A row that is wholly masked gives zeros. ONNX Runtime takes the lowest float for masked
    too, where ONNX's body takes only minus infinity."""
    mask = node.input(3)
    if not mask or to.dtype(mask) not in (DType.FLOAT, DType.FLOAT16):
        return to.expanded(node)
    lowest = to.like(mask, np.finfo(numpy_type(to.dtype(mask))).min)
    strict = to.say("Where", to.say("Equal", mask, lowest), to.like(mask, -np.inf), mask)
    results = to.expanded(node.replace((*node.inputs[:3], strict, *node.inputs[4:])))
    shows_the_mask = any(node.outputs[3:]) and node.attrs.get("qk_matmul_output_mode") == 2
    return (*results[:3], to.expanded(node)[3]) if shows_the_mask else results
