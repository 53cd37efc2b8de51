"""Operators that join, cut, pick from or pad tensors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gearsweep_workers.contract.errors import InvalidGear, Unsupported
from gearsweep_workers.ge_lowering.layout_family import LayoutFamily
from gearsweep_workers.ge_lowering.node_view import GeNodeView
from gearsweep_workers.ge_lowering.operator_row import Growth, required, row
from gearsweep_workers.ir.dtypes import INT64_MAX, DType
from gearsweep_workers.specialise.kernels import slice_along

_Arguments = Mapping[str, Sequence[int]]


def _concat(view: GeNodeView) -> str:
    return view.op("Concat", *view.inputs("x"), axis=view.ints("concat_dim")[0])


def _pack(view: GeNodeView) -> str:
    parts = (view.op("Unsqueeze", x, axes=[view["axis"]]) for x in view.inputs("x"))
    return view.op("Concat", *parts, axis=view["axis"])


def _unpack(view: GeNodeView) -> Sequence[str]:
    axis = view["axis"]
    parts = view.builder.op_with_outputs(
        "Split", view["num"], view.x, axis=axis, split=[1] * view["num"]
    )
    return [view.op("Squeeze", part, axes=[axis]) for part in parts]


def _split_axis(view: GeNodeView) -> int:
    return view.ints("split_dim")[0] % view.rank(view.x)


def _split_evenly(view: GeNodeView) -> Sequence[str]:
    axis, count = _split_axis(view), view["num_split"]
    size = view.shape(view.x)[axis]
    if isinstance(size, int) and size % count:
        raise InvalidGear(f"an axis of size {size} cannot be split into {count} equal parts")
    return view.builder.op_with_outputs("Split", count, view.x, axis=axis, num_outputs=count)


def _split_by_sizes(view: GeNodeView) -> Sequence[str]:
    axis, sizes = _split_axis(view), view.ints("size_splits")
    if -1 in sizes:
        sizes[sizes.index(-1)] = view.dims(view.x, slice(axis, axis + 1))[0] - sum(sizes) - 1
    return view.builder.op_with_outputs("Split", len(sizes), view.x, axis=axis, split=sizes)


def _resize_split(view: GeNodeView, growth: Growth) -> _Arguments:
    axis = _split_axis(view)
    return {"size_splits": [dims[axis] for dims in growth.outputs]} if axis == growth.axis else {}


def _slice(view: GeNodeView) -> str:
    if view.is_known("offsets") and view.is_known("size"):
        starts = view.ints("offsets")
        ends = [
            INT64_MAX if n < 0 else at + n for at, n in zip(starts, view.ints("size"), strict=True)
        ]
        for start, end, size in zip(starts, ends, view.shape(view.x), strict=True):
            if isinstance(size, int) and (start if end == INT64_MAX else end) > size:
                raise InvalidGear(f"it takes up to element {end} of an axis of size {size}")
        return view.op("Slice", view.x, starts=starts, ends=ends)
    first, sizes = view.sizes("offsets"), view.sizes("size")
    to_the_end = view.op("Less", sizes, view.builder.constant(0))
    last = view.op(
        "Where", to_the_end, view.builder.constant(INT64_MAX), view.op("Add", first, sizes)
    )
    return view.op("Slice", view.x, first, last)


def _resize_slice(view: GeNodeView, growth: Growth) -> _Arguments:
    offsets = view.ints("offsets")
    if growth.axis is not None:
        offsets[growth.axis] = growth.scaled(offsets[growth.axis])
    return {"offsets": offsets, "size": growth.outputs[0]}


class _Cut(NamedTuple):
    """One entry of a strided slice that applies to an axis of the input."""

    entry: int
    axis: int
    start: int
    end: int
    step: int
    drops_axis: bool


def _is_set(view: GeNodeView, mask: str, entry: int) -> bool:
    return bool(view.get(f"{mask}_mask", 0) >> entry & 1)


def _entry_axes(view: GeNodeView) -> Iterator[tuple[int, int]]:
    """Yield each entry with the axis that it cuts or, for a new axis, comes before."""
    count, rank = len(view.ints("begin")), view.rank(view.x)
    if "axes" in view.ports and view.ints("axes"):
        yield from enumerate(axis % rank for axis in view.ints("axes"))
        return
    axis = 0
    for entry in range(count):
        if _is_set(view, "ellipsis", entry):
            axis = rank - sum(not _is_set(view, "new_axis", at) for at in range(entry + 1, count))
        else:
            yield entry, axis
            axis += not _is_set(view, "new_axis", entry)


def _cuts(view: GeNodeView) -> Iterator[_Cut]:
    begin, end = view.ints("begin"), view.ints("end")
    steps = view.ints("strides") or [1] * len(begin)
    for entry, axis in _entry_axes(view):
        if _is_set(view, "new_axis", entry):
            continue
        start, stop, step = begin[entry], end[entry], steps[entry]
        if _is_set(view, "shrink_axis", entry):
            yield _Cut(entry, axis, start, start + 1 or INT64_MAX, 1, drops_axis=True)
            continue
        if _is_set(view, "begin", entry):
            start = 0 if step > 0 else -1
        if _is_set(view, "end", entry):
            stop = INT64_MAX if step > 0 else -INT64_MAX
        yield _Cut(entry, axis, start, stop, step, drops_axis=False)


def _strided_slice(view: GeNodeView) -> str:
    result, cuts = view.x, list(_cuts(view))
    if cuts:
        _, axes, starts, ends, steps, _ = map(list, zip(*cuts, strict=True))
        result = view.op("Slice", result, starts=starts, ends=ends, axes=axes, steps=steps)
    if dropped := [cut.axis for cut in cuts if cut.drops_axis]:
        result = view.op("Squeeze", result, axes=dropped)
    before = [axis for entry, axis in _entry_axes(view) if _is_set(view, "new_axis", entry)]
    added = [axis + at - sum(gone < axis for gone in dropped) for at, axis in enumerate(before)]
    return view.op("Unsqueeze", result, axes=added) if added else result


def _resize_strided_slice(view: GeNodeView, growth: Growth) -> _Arguments:
    cut = next((cut for cut in _cuts(view) if cut.axis == growth.axis), None)
    if cut is None:
        return {}
    rows = slice_along(view.dims(view.x)[cut.axis], cut.start, cut.end, cut.step)
    if cut.drops_axis or cut.step != 1:
        raise Unsupported("it takes single samples out of the batch")
    begin, end = view.ints("begin"), view.ints("end")
    begin[cut.entry], end[cut.entry] = growth.scaled(rows.start), growth.scaled(rows.stop)
    return {"begin": begin, "end": end}


def _gather(view: GeNodeView) -> str:
    indices = view.input("indices")
    shared = view.get("batch_dims", 0)
    shared += view.rank(indices) if shared < 0 else 0
    has_axis = "axis" in view.ports or view.node.op == "GatherV2D"
    axis = view.ints("axis")[0] % view.rank(view.x) if has_axis else shared
    if not shared:
        return view.op("Gather", view.x, indices, axis=axis)
    # Each sample has its own indices: [B,P,n,Q] is picked from by [B,1,I,1], spread over P and Q.
    dims, picks = view.dims(view.x), view.dims(indices)[shared:]
    batch, between, after = dims[:shared], dims[shared:axis], dims[axis + 1 :]
    spread = [*batch, *between, math.prod(picks), *after]
    lined_up = [*batch, *[1] * len(between), math.prod(picks), *[1] * len(after)]
    indices = view.op("Expand", view.reshape(indices, lined_up), shape=spread)
    picked = view.op("GatherElements", view.x, indices, axis=axis)
    return view.reshape(picked, [*batch, *between, *picks, *after])


def _one_hot(view: GeNodeView) -> str:
    """Unlike in ONNX, a negative index sets nothing."""
    axis = view["axis"] % (view.rank(view.x) + 1)
    indices = view.op("Unsqueeze", view.cast(view.x, DType.INT64), axes=[axis])
    classes = view.along(view.builder.constant(np.arange(view.ints("depth")[0])), axis, indices)
    is_on = view.op("Equal", indices, classes)
    return view.op("Where", is_on, view.input("on_value"), view.input("off_value"))


def _pads(view: GeNodeView) -> list[int]:
    pads, rank = view.ints("paddings"), view.rank(view.x)
    if len(pads) != 2 * rank:
        raise Unsupported(f"its {len(pads)} paddings are not two for each of {rank} axes")
    return pads[::2] + pads[1::2] if view.get("paddings_contiguous", True) else pads


def _pad(view: GeNodeView) -> str:
    fill = view.reshape(view.like("constant_values", view.x), [])
    if view.get("constant_values"):
        fill = view.scalar(view["constant_values"], view.x)
    mode = str(view.get("mode", "constant")).lower()
    if mode == "symmetric":
        return _pad_symmetrically(view)
    mode = "wrap" if mode == "circular" else mode
    return view.op("Pad", view.x, view.builder.constant(_pads(view)), fill, mode=mode)


def _pad_symmetrically(view: GeNodeView) -> str:
    result, pads, rank = view.x, _pads(view), view.rank(view.x)
    for axis, widths in enumerate(zip(pads[:rank], pads[rank:], strict=True)):
        if any(widths):
            (size,) = view.dims(view.x, slice(axis, axis + 1))
            taken = np.pad(np.arange(size), widths, "symmetric")
            result = view.op("Gather", result, indices=taken, axis=axis)
    return result


def _reverse(view: GeNodeView) -> str:
    axes = view.ints("axis")
    starts, ends, steps = ([number] * len(axes) for number in (-1, -INT64_MAX, -1))
    return (
        view.op("Slice", view.x, starts=starts, ends=ends, axes=axes, steps=steps)
        if axes
        else view.x
    )


def _triangle(view: GeNodeView, upper: int) -> str:
    return view.op("Trilu", view.x, k=view["diagonal"], upper=upper)


_MASKS = {f"{name}_mask": 0 for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")}
_GATHER = {"batch_dims": 0, "is_preprocessed": False, "negative_index_support": False}
_PAD_V3 = {"mode": "constant", "paddings_contiguous": True}
_WITH_AXES = "x begin end axes? strides? -> y"

ROWS = (
    *row("Concat", "concat_dim x* -> y", _concat, LayoutFamily.CONCAT, N=1).and_d_form(
        concat_dim=required(int)
    ),
    *row("ConcatV2", "x* concat_dim -> y", _concat, LayoutFamily.CONCAT, N=1).and_d_form(
        concat_dim=required(int)
    ),
    row("Pack", "x* -> y", _pack, axis=0, N=1),
    row("Unpack", "x -> y*", _unpack, num=required(int), axis=0),
    *row(
        "Split", "split_dim x -> y*", _split_evenly, LayoutFamily.SPLIT, num_split=required(int)
    ).and_d_form(split_dim=required(int)),
    *row(
        "SplitV",
        "x size_splits split_dim -> y*",
        _split_by_sizes,
        _resize_split,
        LayoutFamily.SPLIT,
        num_split=required(int),
    ).and_d_form(size_splits=required(list[int]), split_dim=required(int)),
    *row("Slice", "x offsets size -> y", _slice, _resize_slice, LayoutFamily.RESIZING).and_d_form(
        offsets=required(list[int]), size=required(list[int])
    ),
    *row(
        "StridedSlice",
        "x begin end strides -> y",
        _strided_slice,
        _resize_strided_slice,
        LayoutFamily.STRIDED_SLICE,
        **_MASKS,
    ).and_d_form(begin=required(list[int]), end=required(list[int]), strides=required(list[int])),
    row("StridedSliceV2", _WITH_AXES, _strided_slice, _resize_strided_slice, **_MASKS),
    row("StridedSliceV3", _WITH_AXES, _strided_slice, _resize_strided_slice),
    row("Gather", "x indices -> y", _gather, validate_indices=True, **_GATHER),
    row("GatherV2", "x indices axis -> y", _gather, LayoutFamily.GATHER, **_GATHER),
    row("GatherV2D", "x indices -> y", _gather, LayoutFamily.GATHER, axis=required(int)),
    row(
        "GatherNd",
        "x indices -> y",
        lambda view: view.op("GatherND", view.x, view.cast(view.input("indices"), DType.INT64)),
        negative_index_support=False,
    ),
    row(
        "GatherElements",
        "x index -> y",
        lambda view: view.op("GatherElements", *view.values, axis=view["dim"]),
        dim=0,
    ),
    *row("OneHot", "x depth on_value off_value -> y", _one_hot, axis=-1).and_d_form(
        depth=required(int)
    ),
    *row("Pad", "x paddings -> y", _pad, LayoutFamily.RESIZING).and_d_form(
        paddings=required(list[list[int]])
    ),
    *row("PadV2", "x paddings constant_values -> y", _pad, LayoutFamily.FILLING).and_d_form(
        paddings=required(list[list[int]])
    ),
    row("PadV3", "x paddings constant_values? -> y", _pad, LayoutFamily.FILLING, **_PAD_V3),
    row(
        "PadV3D",
        "x -> y",
        _pad,
        LayoutFamily.FILLING,
        paddings=required(list[list[int]]),
        constant_values=0,
        **_PAD_V3,
    ),
    row("MirrorPad", "x paddings -> y", _pad, LayoutFamily.RESIZING, mode=required(str)),
    *row("ReverseV2", "x axis -> y", _reverse).and_d_form(axis=required(list[int])),
    row("Tril", "x -> y", lambda view: _triangle(view, upper=0), diagonal=0),
    row("Triu", "x -> y", lambda view: _triangle(view, upper=1), diagonal=0),
)
