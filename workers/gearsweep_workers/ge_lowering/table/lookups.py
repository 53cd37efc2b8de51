"""PyTorch's ways to read and write by index, as torchair exports them."""

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from gearsweep_workers.contract.errors import InvalidGear, Unsupported
from gearsweep_workers.ge_lowering.node_view import GeNodeView
from gearsweep_workers.ge_lowering.operator_row import row
from gearsweep_workers.ir.dtypes import DType


def _scatter_elements(view: GeNodeView) -> str:
    return view.op("ScatterElements", *view.values, axis=view["axis"], reduction=view["reduction"])


def _as_strided(view: GeNodeView) -> str:
    steps = list(zip(view.ints("size"), view.ints("stride"), strict=True))
    (start,) = view.ints("storage_offset")
    last = start + sum((size - 1) * stride for size, stride in steps)
    if all(size for size, _ in steps) and last >= view.count(view.x):
        raise InvalidGear(f"it reads element {last} of a tensor of {view.count(view.x)}")
    places = view.builder.constant(start)
    for size, stride in steps:
        along = view.builder.constant(np.arange(size) * stride)
        places = view.op("Add", view.op("Unsqueeze", places, axes=[-1]), along)
    return view.op("Gather", view.reshape(view.x, [-1]), places)


def _index(view: GeNodeView) -> str:
    """As in NumPy, the indices' axes replace those that they index if adjacent, or else lead."""
    indices, mask = view.inputs("indices"), view["indices_mask"]
    axes = [axis for axis, is_set in enumerate(mask or [1] * len(indices)) if is_set]
    if len(axes) != len(indices) or any(view.dtype(each) != DType.INT64 for each in indices):
        raise Unsupported("it needs one int64 index for each axis of its indices_mask")
    if len(axes) == 1:
        return view.op("Gather", view.x, indices[0], axis=axes[0])
    common = reduce(partial(view.op, "Add"), indices)
    spread = (view.op("Expand", each, view.op("Shape", common)) for each in indices)
    places = view.op("Concat", *(view.op("Unsqueeze", each, axes=[-1]) for each in spread), axis=-1)
    others = [axis for axis in range(view.rank(view.x)) if axis not in axes]
    picked = view.op("GatherND", view.transpose(view.x, axes + others), places)
    before = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    order, count = list(range(view.rank(picked))), view.rank(common)
    return view.transpose(
        picked, order[count : count + before] + order[:count] + order[count + before :]
    )


def _bag_numbers(view: GeNodeView, length: int) -> tuple[str, int]:
    """Return the bag of each index, and the number of bags, which also stands for none."""
    dims, offsets = view.dims(view.input("indices")), view.input("offsets")
    if len(dims) != (1 if offsets else 2):
        raise Unsupported("it needs a list of indices with offsets, or rows of indices without")
    if not offsets:
        return view.builder.constant(np.arange(dims[0]).repeat(dims[1])), dims[0]
    zeros, ones = (
        view.builder.constant(np.full(size, fill))
        for size, fill in ((length + 1, 0), (view.count(offsets), 1))
    )
    starts = view.op("ScatterElements", zeros, offsets, ones, reduction="add")
    begun = view.op("CumSum", view.op("Slice", starts, starts=[0], ends=[length]), axis=0)
    return view.affine(begun, 1, -1), view.count(offsets) - bool(view["include_last_offset"])


def _embedding_bag(view: GeNodeView) -> Sequence[str]:
    mode, weight = view["mode"], view.input("weight")
    if mode not in ("sum", "mean", "max"):
        raise Unsupported(f"its mode {mode!r} is not sum, mean or max")
    length = view.count(view.input("indices"))
    indices = view.reshape(view.input("indices"), [length])
    bags, count = _bag_numbers(view, length)
    if view["padding_idx"] >= 0:
        is_padding = view.op("Equal", indices, view.scalar(view["padding_idx"], indices))
        bags = view.op("Where", is_padding, view.scalar(count, bags), bags)
    bags = view.reshape(bags, [length, 1])

    def by_bag(rows: str, start: float, reduction: str) -> str:
        dims = view.dims(rows)
        blank = view.op("Expand", view.scalar(start, rows), shape=[count + 1, dims[1]])
        places = view.op("Expand", bags, shape=list(dims))
        joined = view.op("ScatterElements", blank, places, rows, reduction=reduction)
        return view.op("Slice", joined, starts=[0], ends=[count])

    rows = view.cast(view.op("Gather", weight, indices), DType.FLOAT)
    if factors := view.like("per_sample_weights", rows):
        rows = view.op("Mul", rows, view.reshape(factors, [length, 1]))
    result = by_bag(rows, -math.inf, "max") if mode == "max" else by_bag(rows, 0, "add")
    if mode != "sum":
        sizes = by_bag(view.builder.constant(np.ones((length, 1)), DType.FLOAT), 0, "add")
        result = view.op("Div", result, sizes) if mode == "mean" else result
        result = view.op("Where", view.cast(sizes, DType.BOOL), result, view.scalar(0, result))
    return view.cast(result, view.dtype(weight)), *(view.device_mask() for _ in range(3))


ROWS = (
    row(
        "ScatterElements", "data indices updates -> y", _scatter_elements, axis=0, reduction="none"
    ),
    row("AsStrided", "x size stride storage_offset -> y", _as_strided),
    row("IndexByTensor", "x indices* -> y", _index, indices_mask=()),
    row(
        "EmbeddingBag",
        "weight indices offsets? per_sample_weights? -> y offset2bag bag_size max_indices",
        _embedding_bag,
        mode="mean",
        scale_grad_by_freq=False,
        sparse=False,
        include_last_offset=False,
        padding_idx=-1,
    ),
)
