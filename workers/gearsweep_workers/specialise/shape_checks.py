"""Impossible shapes that ONNX's inference lets through.

A check gets a node whose inputs have static shapes, and the shape inferred for its first output.
It yields what is wrong.
"""

import math
from collections.abc import Callable, Iterator
from itertools import cycle

from gearsweep_workers.ir.dtypes import Type, shape_text
from gearsweep_workers.ops import einsum
from gearsweep_workers.ops.axes import recurrent_labels
from gearsweep_workers.ops.operators import CONVOLUTIONS, POOLS, QUANTISERS, RECURRENT
from gearsweep_workers.ops.tables import table
from gearsweep_workers.specialise.typed_node import TypedNode

Check = Callable[[TypedNode, Type], Iterator[str]]


def _broadcasts_to(small: tuple[int, ...], large: tuple[int, ...]) -> bool:
    pairs = zip(reversed(small), reversed(large), strict=False)
    return len(small) <= len(large) and all(size in (1, target) for size, target in pairs)


def _reshape(typed: TypedNode, output: Type) -> Iterator[str]:
    count = math.prod(typed.type(0).dims)
    if output.is_static and count != math.prod(output.dims):
        yield f"{count} elements do not fit the shape {shape_text(output.shape)}"


def _window(typed: TypedNode, output: Type) -> Iterator[str]:
    if output.is_static and min(output.dims[2:], default=1) < 1:
        yield "the window is larger than the padded input"


def _conv(typed: TypedNode, output: Type) -> Iterator[str]:
    data, weight = typed.type(0).dims, typed.type(CONVOLUTIONS[typed.node.op]).dims
    attrs, transposed = typed.node.attrs, typed.node.op == "ConvTranspose"
    channels = weight[0] if transposed else weight[1] * attrs.get("group", 1)
    if data[1] != channels:
        yield f"the filter is for {channels} channels, not {data[1]}"
    yield from _window(typed, output)
    if not transposed and not attrs.get("auto_pad", "").startswith("SAME"):
        # Inference rounds a negative quotient towards zero, and so finds room for one window.
        rank = len(data) - 2
        pads, dilations = attrs.get("pads", (0, 0) * rank), attrs.get("dilations", (1,) * rank)
        for axis in range(rank):
            span = (weight[2 + axis] - 1) * dilations[axis] + 1
            if data[2 + axis] + pads[axis] + pads[rank + axis] < span:
                yield "the window is larger than the padded input"


def _gemm(typed: TypedNode, output: Type) -> Iterator[str]:
    data = typed.type(0).dims
    left = data[-2 if typed.node.attrs.get("transA") and len(data) > 1 else -1]
    right = typed.type(1).dims[1 if typed.node.attrs.get("transB") else 0]
    if left != right:
        yield f"the inner sizes {left} and {right} differ"
    bias = typed.type(2).dims if typed.node.input(2) else ()
    if output.is_static and not _broadcasts_to(bias, output.dims):
        yield f"the bias does not broadcast to {shape_text(output.shape)}"


def _parameters_broadcast(typed: TypedNode, output: Type) -> Iterator[str]:
    for index, name in enumerate(typed.node.inputs[1:], 1):
        if name and typed.opset >= 7 and not _broadcasts_to(typed.type(index).dims, output.dims):
            yield f"input {index} does not broadcast to the first"


def _prelu(typed: TypedNode, output: Type) -> Iterator[str]:
    pairs = zip(reversed(typed.type(0).dims), reversed(typed.type(1).dims), strict=False)
    if typed.opset >= 7 and any(a != b and 1 not in (a, b) for a, b in pairs):
        yield "the slope does not broadcast to the data"


def _per_channel(typed: TypedNode, output: Type) -> Iterator[str]:
    data, scale = typed.type(0).dims, typed.type(1).dims
    if len(data) > 1 and len(scale) == 1 and data[1] != scale[0]:
        yield f"the scale is for {scale[0]} channels, not {data[1]}"


def _gather(typed: TypedNode, output: Type) -> Iterator[str]:
    data, axis = typed.type(0).dims, typed.node.attrs.get("axis", 0)
    if typed.node.op != "Gather":
        pairs = enumerate(zip(typed.type(1).dims, data, strict=False))
        if any(count > size and at != axis % len(data) for at, (count, size) in pairs):
            yield "the indices are larger than the data"
        if typed.node.op != "GatherElements" and typed.shape(1) != typed.shape(2):
            yield "the indices and the updates differ in shape"
    for index in typed.argument("indices") or ():
        if not -data[axis] <= index < data[axis]:
            yield f"index {index} is outside an axis of size {data[axis]}"


def _scatter_nd(typed: TypedNode, output: Type) -> Iterator[str]:
    data, indices, updates = (typed.type(index).dims for index in range(3))
    if indices and updates != (needed := indices[:-1] + data[indices[-1] :]):
        yield f"the updates should have the shape {shape_text(needed)}"
    yield from _index_tuples(typed, output)


def _index_tuples(typed: TypedNode, output: Type) -> Iterator[str]:
    sizes = typed.type(0).dims[typed.node.attrs.get("batch_dims", 0) :][: typed.type(1).dims[-1]]
    for index, size in zip(typed.argument("indices") or (), cycle(sizes)):
        if not -size <= index < size:
            yield f"index {index} is outside an axis of size {size}"


def _scale_per_axis(typed: TypedNode, output: Type) -> Iterator[str]:
    data, scale, axis = typed.type(0).dims, typed.type(1).dims, typed.node.attrs.get("axis", 1)
    is_per_axis = len(scale) == 1 and scale != (1,) and not typed.node.attrs.get("block_size")
    if is_per_axis and -len(data) <= axis < len(data) and scale[0] != data[axis]:
        yield f"the scale is for {scale[0]} channels, not {data[axis]}"


def _blocks(typed: TypedNode, output: Type) -> Iterator[str]:
    if output.is_static and math.prod(typed.type(0).dims) != math.prod(output.dims):
        yield f"the sizes are not multiples of the block size {typed.node.attrs['blocksize']}"


def _recurrent(typed: TypedNode, output: Type) -> Iterator[str]:
    data, weight = typed.type(0).dims, typed.type(1).dims
    if data[2] != weight[2]:
        yield f"the weights are for {weight[2]} features, not {data[2]}"
    axes = {at: labels.index("batch") for at, labels in recurrent_labels(typed.node).inputs.items()}
    for index, axis in axes.items():
        if typed.node.input(index) and typed.type(index).dims[axis] != data[axes[0]]:
            yield f"input {index} is for a batch of {typed.type(index).dims[axis]}"


def _einsum(typed: TypedNode, output: Type) -> Iterator[str]:
    sizes: dict[str, int] = {}
    for index, term in enumerate(einsum.terms(typed.node)[0]):
        dims = typed.type(index).dims
        for label, size in zip(einsum.labels(term, len(dims)), dims, strict=False):
            if isinstance(label, str) and size != 1 and sizes.setdefault(label, size) != size:
                yield f"{label!r} is both {sizes[label]} and {size}"


def _pad(typed: TypedNode, output: Type) -> Iterator[str]:
    if typed.node.attrs.get("mode") == "reflect":
        dims, pads = typed.type(0).dims, typed.argument("pads") or []
        axes = typed.argument("axes") or range(len(dims))
        for axis, pad in zip([*axes, *axes], pads, strict=False):
            if pad >= dims[axis] > 0:
                yield f"an axis of size {dims[axis]} is too short to reflect {pad} elements"


CHECKS: dict[str, Check] = table(
    ("Einsum", _einsum),
    ("GatherND", _index_tuples),
    ("Gemm", _gemm),
    ("Pad", _pad),
    ("PRelu", _prelu),
    ("Reshape", _reshape),
    ("ScatterND", _scatter_nd),
    ("BatchNormalization InstanceNormalization", _per_channel),
    (CONVOLUTIONS, _conv),
    ("DepthToSpace SpaceToDepth", _blocks),
    (QUANTISERS, _scale_per_axis),
    ("Gather GatherElements Scatter ScatterElements", _gather),
    ("LayerNormalization RMSNormalization", _parameters_broadcast),
    (POOLS, _window),
    (RECURRENT, _recurrent),
)
