"""Operators that move elements to places which are known, as one Gather along one axis."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.passes.opset.translator import Inexpressible, Outcome
from gearsweep_workers.passes.target.ranks import slices_of
from gearsweep_workers.passes.target.rewriter import Rewriter

_MOST_PLACES = 1 << 24
COMBINED_BY = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
"""The operator of each `reduction` of a scatter."""


def _numbered(to: Rewriter, value: str) -> Array:
    if (size := math.prod(to.dims(value))) > _MOST_PLACES:
        raise Inexpressible(f"{value!r} has too many elements to follow")
    return np.arange(size).reshape(to.dims(value))


def _indexed(to: Rewriter, node: Node) -> Array:
    """Return the numbers of the data's elements that a gather reads, or a scatter writes."""
    indices, numbers = to.values(node.inputs[1]), _numbered(to, node.inputs[0])
    if node.op.endswith("ND"):
        batch = np.indices(indices.shape[:-1], sparse=True)[: node.attrs.get("batch_dims", 0)]
        key = [*batch, *np.moveaxis(indices, -1, 0)]
    else:
        key = list(np.indices(indices.shape, sparse=True))
        key[node.attrs.get("axis", 0)] = indices
    try:
        return np.asarray(numbers[tuple(key)])
    except IndexError:
        raise Inexpressible("an index is out of range") from None


def _picked(to: Rewriter, sources: Sequence[str], numbers: Array) -> str:
    """Return the elements of some values, which are numbered on from one value to the next.

    The first value's outer and inner axes stay whole as far as they can, so the Gather is short.
    """
    dims, sizes = to.dims(sources[0]), [math.prod(to.dims(each)) for each in sources]
    cuts = itertools.combinations_with_replacement(range(len(dims) + 1), 2)
    views = {(math.prod(dims[:first]), math.prod(dims[last:])) for first, last in cuts}
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    for outer, inner in sorted(views, key=lambda view: (-math.prod(view), view)):
        if not numbers.size or any(size % (outer * inner) for size in (*sizes, numbers.size)):
            continue
        given = np.concatenate([part.reshape(outer, -1, inner) for part in parts], 1)
        wanted = numbers.reshape(outer, -1, inner)
        picks = np.searchsorted(given[0, :, 0], wanted[0, :, 0]) % given.shape[1]
        if np.array_equal(given[:, picks], wanted):
            shapes = ([outer, size // (outer * inner), inner] for size in sizes)
            rows = list(map(to.reshaped, sources, shapes))
            result = to.say("Concat", *rows, axis=1) if rows[1:] else rows[0]
            if not np.array_equal(picks, np.arange(given.shape[1])):
                result = to.say("Gather", result, to.constant(picks), axis=1)
            return to.reshaped(result, numbers.shape)
    raise Inexpressible("it moves nothing")


def constant_gather(to: Rewriter, node: Node) -> Outcome:
    return _picked(to, node.inputs[:1], _indexed(to, node))


def constant_scatter(to: Rewriter, node: Node) -> Outcome:
    data, _, updates = node.inputs
    written, numbers = _indexed(to, node), _numbered(to, data)
    if (reduction := node.attrs.get("reduction", "none")) != "none":
        if reduction not in COMBINED_BY or np.unique(written).size < written.size:
            raise Inexpressible("it combines several updates in one place")
        updates = to.say(COMBINED_BY[reduction], _picked(to, [data], written), updates)
    numbers.flat[written.ravel()] = numbers.size + np.arange(written.size)
    return _picked(to, [data, updates], numbers)


def slice_as_gathers(to: Rewriter, node: Node) -> Outcome:
    data = node.inputs[0]
    for axis, bounds in slices_of(to, node).items():
        if bounds["steps"] == [1]:
            data = to.say("Slice", data, axes=[axis], **bounds)
        else:
            places = to.say(
                "Slice", to.constant(np.arange(to.size(data, axis))), axes=[0], **bounds
            )
            data = to.say("Gather", data, to.constant(to.values(places)), axis=axis)
    return data


def repeats_as_gathers(to: Rewriter, node: Node) -> Outcome:
    """Expand or Tile."""
    data, wanted = node.inputs[0], to.dims(node.outputs[0])
    data = to.reshaped(data, [1] * (len(wanted) - len(to.dims(data))) + to.dims(data))
    for axis, (old, new) in enumerate(zip(to.dims(data), wanted, strict=True)):
        if old != new:
            data = to.say("Gather", data, to.constant(np.arange(new) % old), axis=axis)
    return data


def without_empty_tensors(to: Rewriter, node: Node) -> Outcome:
    def is_full(name: str) -> bool:
        return 0 not in to.shape(name)

    if not any(map(is_full, filter(None, node.outputs))):
        return tuple(name and to.like(name, np.zeros(to.dims(name))) for name in node.outputs)
    if node.op == "Concat" and not all(map(is_full, node.inputs)):
        parts = tuple(filter(is_full, node.inputs))
        return node.replace(parts) if parts[1:] else parts[0]
    if node.op == "Split" and all(node.outputs) and not all(map(is_full, node.outputs)):
        axis = node.attrs.get("axis", 0)
        ends = itertools.accumulate((to.size(name, axis) for name in node.outputs), initial=0)
        return tuple(
            to.say("Slice", node.inputs[0], starts=[start], ends=[end], axes=[axis])
            for start, end in itertools.pairwise(ends)
        )
    return node
