"""Nodes of a high rank, done on views of their tensors in which neighbouring axes are one."""

import math
from collections.abc import Sequence

from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops.axes import ALONG, pad_amounts, permutation, worked_axes
from gearsweep_workers.ops.operators import (
    CHANNEL_NORMS,
    ELEMENTWISE,
    GLOBAL_POOLS,
    LAYER_NORMS,
    POOLS,
    QUANTISERS,
    REDUCTIONS,
    RESHAPES,
)
from gearsweep_workers.ops.tables import table
from gearsweep_workers.passes.opset.translator import Inexpressible, Outcome
from gearsweep_workers.passes.target import windows
from gearsweep_workers.passes.target.rewriter import Rewrite, Rewriter

LOW_RANK = 4
"""Every target takes it."""


def around(dims: Sequence[int], first: int, last: int | None = None) -> list[int]:
    """Return the view [before, these axes, after]."""
    first %= len(dims)
    end = (first if last is None else last) + 1
    return [math.prod(dims[:first]), math.prod(dims[first:end]), math.prod(dims[end:])]


def slices_of(to: Rewriter, node: Node) -> dict[int, dict[str, list[int]]]:
    """Return a Slice's bounds by axis, as the arguments of a Slice of that axis alone."""
    starts, ends = (to.argument(node, name) or [] for name in ("starts", "ends"))
    axes = to.argument(node, "axes") or range(len(starts))
    steps = to.argument(node, "steps") or [1] * len(starts)
    rank = len(to.shape(node.inputs[0]))
    return {
        axis % rank: {"starts": [start], "ends": [end], "steps": [step]}
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }


def _as_outputs(to: Rewriter, node: Node, values: Sequence[str]) -> tuple[str, ...]:
    pairs = zip(node.outputs, values, strict=False)
    return tuple(name and to.reshaped(value, to.dims(name)) for name, value in pairs)


def _aligned(to: Rewriter, value: str, rank: int) -> list[int]:
    return [1] * (rank - len(to.dims(value))) + to.dims(value)


def _reshape(to: Rewriter, node: Node) -> Outcome:
    return _as_outputs(to, node, node.inputs[:1])


def _transpose(to: Rewriter, node: Node) -> Outcome:
    """Axes that stay neighbours move as one. If many are left, each in turn moves to its place."""
    data, dims = node.inputs[0], to.dims(node.inputs[0])
    order = [axis for axis in range(len(dims)) if dims[axis] > 1]
    runs: list[list[int]] = []
    for axis in (axis for axis in permutation(node, len(dims)) if axis in order):
        if runs and order.index(axis) == order.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    sizes = [math.prod(dims[axis] for axis in run) for run in runs]
    places = sorted(range(len(runs)), key=runs.__getitem__)
    if 1 < len(runs) <= (to.npu.rank or LOW_RANK):
        view = to.reshaped(data, [sizes[run] for run in places])
        data = to.say("Transpose", view, perm=[places.index(run) for run in range(len(runs))])
        return _as_outputs(to, node, [data])
    for run in range(len(runs)):
        start = end = places.index(run)
        while places[end : end + 1] == [run + end - start]:
            end += 1
        parts = places[:run], places[run:start], places[start:end], places[end:]
        data = to.swapped(data, [math.prod(sizes[each] for each in part) for part in parts])
        places = parts[0] + parts[2] + parts[1] + parts[3]
    return _as_outputs(to, node, [data])


def _elementwise(to: Rewriter, node: Node) -> Outcome:
    """Neighbouring axes join where each operand has both or neither. Failing that, one expands."""
    full, values = to.dims(node.outputs[0]), list(node.inputs)
    tensors = [at for at, name in enumerate(values) if name and to.dims(name)]
    for expanded in (None, *tensors):
        if expanded is not None and to.dims(values[expanded]) != full:
            values[expanded] = to.say("Expand", values[expanded], shape=full)
        shapes = [_aligned(to, values[at], len(full)) for at in tensors]
        columns = [list(sizes) for sizes in zip(*shapes, strict=True) if max(sizes) > 1]
        for axis in reversed(range(1, len(columns))):
            pairs = list(zip(columns[axis - 1], columns[axis], strict=True))
            if len(columns) > LOW_RANK and all((a == 1) == (b == 1) for a, b in pairs):
                columns[axis - 1 : axis + 1] = [[a * b for a, b in pairs]]
        if len(columns) <= LOW_RANK:
            break
    for place, at in enumerate(tensors):
        values[at] = to.reshaped(values[at], [sizes[place] for sizes in columns])
    return _as_outputs(to, node, to.again(node, *values))


def _along(to: Rewriter, node: Node) -> Outcome:
    """The axes that it works along become the middle one of three."""
    data, dims = node.inputs[0], to.dims(node.inputs[0])
    worked = sorted(axis % len(dims) for axis in worked_axes(to, node))
    if not worked:
        return _elementwise(to, node) if node.op in QUANTISERS else node
    if worked[-1] - worked[0] >= len(worked):  # Only a reduction's may lie apart.
        perm = [axis for axis in range(len(dims)) if axis not in worked] + worked
        data, dims = to.say("Transpose", data, perm=perm), [dims[axis] for axis in perm]
        worked = list(range(len(dims) - len(worked), len(dims)))
    view, others = around(dims, worked[0], worked[-1]), list(node.inputs[1:])
    view = view[:2] if view[2] == 1 else view
    if node.op in LAYER_NORMS:
        if any(name and to.dims(name) != dims[worked[0] :] for name in others):
            raise Inexpressible("its scale is broadcast")
        others = [name and to.reshaped(name, view[1:]) for name in others]
    elif node.op == "Gather":
        others = [to.reshaped(others[0], [math.prod(to.dims(others[0]))])]
    elif node.attrs.get("block_size"):
        raise Inexpressible("it has a scale for each block")
    axis = {"axes": [1]} if node.op in REDUCTIONS else {"axis": 1}
    return _as_outputs(to, node, to.again(node, to.reshaped(data, view), *others, **axis))


def _concat_or_split(to: Rewriter, node: Node) -> Outcome:
    axis = node.attrs.get("axis", 0)
    tensors = node.inputs if node.op == "Concat" else node.inputs[:1]
    views = [to.reshaped(name, around(to.dims(name), axis)) for name in tensors]
    return _as_outputs(to, node, to.again(node, *views, *node.inputs[len(views) :], axis=1))


def _axis_by_axis(to: Rewriter, node: Node) -> Outcome:
    """Slice, Pad, Tile and Expand treat each axis apart from the others."""
    data, wanted = node.inputs[0], to.dims(node.outputs[0])
    dims = _aligned(to, data, len(wanted))
    slices = slices_of(to, node) if node.op == "Slice" else {}
    pads = pad_amounts(to, node) if node.op == "Pad" else {}
    for axis, size in enumerate(wanted):
        if size == dims[axis] and axis not in slices and not any(pads.get(axis, ())):
            continue
        data = to.reshaped(data, around(dims, axis))
        if node.op == "Slice":
            data = to.say("Slice", data, axes=[1], **slices[axis])
        elif node.op == "Pad":
            amounts = to.constant([0, pads[axis][0], 0, 0, pads[axis][1], 0])
            data = to.say("Pad", data, amounts, node.input(2), **node.attrs)
        else:
            data = to.say(node.op, data, to.constant([1, size // dims[axis], 1]))
        dims[axis] = size
    return _as_outputs(to, node, [data])


def _matmul(to: Rewriter, node: Node) -> Outcome:
    left, right = node.inputs
    if len(to.dims(right)) <= 2:
        rows = to.reshaped(left, around(to.dims(left), -1)[:2])
        return _as_outputs(to, node, [to.say("MatMul", rows, right)])
    if len(to.dims(left)) == 1:
        return node
    batch, stacks = to.dims(node.outputs[0])[:-2], []
    for value in node.inputs:
        *own, rows_count, columns_count = to.dims(value)
        is_whole = math.prod(own) in (1, math.prod(batch))
        stack = value if is_whole else to.say("Expand", value, shape=[*batch, 1, 1])
        stacks.append(
            to.reshaped(stack, [math.prod(to.dims(stack)[:-2]), rows_count, columns_count])
        )
    return _as_outputs(to, node, [to.say("MatMul", *stacks)])


def _per_channel(to: Rewriter, node: Node) -> Outcome:
    """All the axes of space are alike to it."""
    dims = to.dims(node.inputs[0])
    image = to.reshaped(node.inputs[0], [*dims[:2], math.prod(dims[2:-1]), dims[-1]])
    return _as_outputs(to, node, to.again(node, image, *node.inputs[1:]))


_ONE_AXIS = {op for op, row in ALONG.items() if row.argument == "axis"}
REWRITES: dict[str, Rewrite] = table(
    (RESHAPES, _reshape),
    ("Transpose", _transpose),
    ((op for op in ELEMENTWISE if "." not in op), _elementwise),
    (_ONE_AXIS - {"GatherElements", "Scatter", "ScatterElements"}, _along),
    (REDUCTIONS | LAYER_NORMS | QUANTISERS | {"Hardmax", "LogSoftmax", "Softmax"}, _along),
    ("Concat Split", _concat_or_split),
    ("Expand Pad Slice Tile", _axis_by_axis),
    ("MatMul", _matmul),
    (CHANNEL_NORMS | GLOBAL_POOLS, _per_channel),
    ("Conv", windows.planar_convolution),
    (POOLS, windows.planar_pools),
)
