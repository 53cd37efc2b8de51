"""Padding and cropping arrays, and finding the node at which padding reaches the real data."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, get_args

import numpy as np

from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.runtimes.compare import Difference, difference
from gearsweep_workers.runtimes.loading import Loader
from gearsweep_workers.verify.feeds import Feeds

Side = Literal["end", "front"]

_MAX_SHOWN_BYTES = 1 << 29


def cropped(array: Array, shape: Sequence[int], side: Side) -> Array:
    """Return a view of an array without its padding."""
    pairs = zip(array.shape, shape, strict=True)
    return array[
        (*(slice(n) if side == "end" else slice(full - n, full) for full, n in pairs), ...)
    ]


def padded_feeds(feeds: Feeds, gear: Model, side: Side) -> Feeds:
    padded = {}
    for name in gear.graph.inputs:
        data, wanted = feeds[name], gear.type(name)
        shape = wanted.dims if wanted.is_static else data.shape
        padded[name] = np.full(shape, "" if data.dtype == object else 0, data.dtype)
        cropped(padded[name], data.shape, side)[...] = data
    return padded


def first_leak(
    small: Model, gear: Model, feeds: Feeds, ends: Iterable[str], tolerance: float, loader: Loader
) -> Node | None:
    """Walk back from the ends through wrong tensors only, since a mask may mend the others."""
    names = list(_comparable(small, gear))
    want, got = (
        loader.session(each, names).run(padded_feeds(feeds, each, "end")) for each in (small, gear)
    )
    reached, first = set(ends), None
    for node in reversed(gear.graph.nodes):
        for name in reached.intersection(node.outputs):
            if not isinstance(got.get(name), np.ndarray):
                reached.update(node.reads())
            elif real_difference(want[name], got[name], tolerance).fault:
                reached.update(node.reads())
                first = node
    return first


def real_difference(real: Array, padded: Array, tolerance: float) -> Difference:
    """Compare a tensor with the part of its padded form that matches it best."""
    best = Difference(math.inf, "has another shape")
    for side in get_args(Side):  # A sequence may have been reversed.
        for part in _real_parts(padded, real.shape, side):
            found = difference(real, part, tolerance)
            if not found.fault:
                return found
            best = min(best, found)
    return best


def _comparable(small: Model, gear: Model) -> Iterator[str]:
    in_small = {name for node in small.graph.nodes for name in node.outputs}
    budget = _MAX_SHOWN_BYTES
    for node in gear.graph.nodes:
        for name in in_small.intersection(node.outputs).difference(("", *gear.graph.outputs)):
            budget -= gear.type(name).nbytes
            if budget >= 0 and gear.type(name).is_static and small.type(name).is_static:
                yield name


def _real_parts(array: Array, shape: tuple[int, ...], side: Side) -> Iterator[Array]:
    """Yield where the data may lie. In [batch * tokens, width], each sample ends in padding."""
    if array.ndim != len(shape) or any(np.less(array.shape, shape)):
        return
    yield cropped(array, shape, side)
    for axis in np.flatnonzero(np.not_equal(array.shape, shape)):
        common = math.gcd(array.shape[axis], shape[axis])
        for blocks in (n for n in range(2, common + 1) if common % n == 0 and shape[axis]):
            full, real = (
                (*dims[:axis], blocks, dims[axis] // blocks, *dims[axis + 1 :])
                for dims in (array.shape, shape)
            )
            yield cropped(array.reshape(full), real, side).reshape(shape)
