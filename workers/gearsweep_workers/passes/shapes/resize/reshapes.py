"""Operators that regroup axes, or make them from a list of sizes."""

import math
from collections import deque
from collections.abc import Sequence

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.passes.shapes.resize.readings import STAYS, counts
from gearsweep_workers.passes.shapes.resize.sizes import UNKNOWN_SIZE, Size, product
from gearsweep_workers.passes.shapes.resize.tracer import (
    LONGEST_PLAIN_COUNT,
    MEND,
    Axes,
    SizeTracer,
)

_BOUNDS = "start", "limit", "delta"
_USUAL_RATIOS = 1, 1 / 2, 1 / 4, 2, 4


def reshape(tracer: SizeTracer, node: Node) -> Axes:
    given, dims = tracer.read(node), tracer.dims(node.outputs[0])
    if min([1, *dims, *(size.old for size in given)]) < 1:
        tracer.doubt_if_moved(given, f"{node} has sizes that depend on the data")
        return tracer.unchanged(node.outputs[0])
    target = tracer.argument(node, "shape") if node.op == "Reshape" else None
    axes = _regrouped(tracer, node, given, dims, target or ())
    if target is None:
        return axes
    copied = [at for at, dim in enumerate(target) if dim == 0]
    if any(axes[at].found is not given[at].found for at in copied if dims[at] > 1):
        axes = _as_written(tracer, node, given, target, axes)
    for at, size in tracer.live(node, "shape").items():
        if size.old == dims[at] > 1:
            tracer.equate(node, axes[at], size)

    def wanted(shape: list[int]) -> list[int]:
        meant = [given[at].now if size == 0 else size for at, size in enumerate(shape)]
        new = [size.now for size in axes]
        return shape if all(a in (-1, b) for a, b in zip(meant, new, strict=True)) else new

    tracer.set_argument(node, "shape", wanted)
    return axes


def _as_written(
    tracer: SizeTracer, node: Node, given: Axes, target: Sequence[int], regrouped: Axes
) -> Axes:
    """A 0 copies the axis in its place, even where another just as long lies there in memory."""
    axes = [given[at] if dim == 0 else regrouped[at] for at, dim in enumerate(target)]
    if -1 in target:
        at = target.index(-1)
        whole, rest = product(given), product([*axes[:at], *axes[at + 1 :]])
        axes[at] = tracer.derived(
            node, axes[at].old, [whole, rest], lambda: whole.now // max(rest.now, 1)
        )
    return axes


def _regrouped(
    tracer: SizeTracer, node: Node, given: Axes, dims: Sequence[int], target: Sequence[int]
) -> Axes:
    """Deal the input's factors out in order: [c, h*w] to [2, c/2, h, w] splits only c."""
    factors = [factor for size in given for factor in size.factors()]
    tracer.fix(node, (f for f in factors if f.old == 1), "loses track of an axis of size 1")
    waiting, axes = deque(factor for factor in factors if factor.old > 1), []
    for at, dim in enumerate(dims):
        taken = []
        while dim > 1:
            factor = waiting.popleft()
            if dim % factor.old == 0:
                taken.append(factor)
                dim //= factor.old
            elif factor.old % dim == 0:
                inferred = target.index(-1) - at if -1 in target else None
                waiting.extendleft(reversed(_split(tracer, node, factor, dim, inferred)))
            else:
                pair = [factor, waiting.popleft()]
                tracer.give_up(node, pair, "cuts across two axes")
                waiting.appendleft(Size.fixed(product(pair).old))
        axes.append(product(taken))
    return axes


def _split(tracer: SizeTracer, node: Node, size: Size, outer: int, inferred: int | None) -> Axes:
    """`inferred` says how many axes after the outer factor's the target has its -1."""
    parts = tracer.solver.split(size, outer, f"{node} splits an axis of {size.old}")

    def guess() -> None:
        if not size.moves or any(part.new is not None for part in parts):
            return
        finding = f"{node} splits an axis of {size.old} into {outer} x {size.old // outer}"
        if size.found.parts:
            raise Unsupported(
                f"{finding}, and nothing says which of the two follows the input's size: {MEND}"
            )
        kept = {"grows in the first": 1, "grows in the second": 0}
        values = dict(reversed(kept.items())) if inferred == 1 else kept
        stays = tracer.readings.choose(finding, values, has_likelier=inferred in (0, 1))
        tracer.fix(node, [parts[stays]])

    tracer.guesses.append(guess)
    return parts


def squeeze(tracer: SizeTracer, node: Node) -> Axes:
    given = tracer.read(node)
    ones = [at for at, size in enumerate(given) if size.old == 1]
    dropped = [axis % len(given) for axis in tracer.argument(node, "axes") or ones]
    tracer.fix(node, (given[at] for at in dropped), "drops an axis of size 1")
    return [size for at, size in enumerate(given) if at not in dropped]


def unsqueeze(tracer: SizeTracer, node: Node) -> Axes:
    given, rank = iter(tracer.read(node)), len(tracer.dims(node.outputs[0]))
    added = [axis % rank for axis in tracer.argument(node, "axes") or ()]
    return [Size.fixed(1) if at in added else next(given) for at in range(rank)]


def _count(tracer: SizeTracer, node: Node, at: int, old: int, live: Size | None) -> Size:
    """Return how often a node repeats something, which is for the readers to say."""
    if live and live.old == old:
        return live
    size, finding = Size.free(old), f"{node} makes axis {at}"
    if node.inputs[0] not in tracer.from_data or old <= LONGEST_PLAIN_COUNT:
        tracer.doubt_if_alike(size, finding, _USUAL_RATIOS)
        return size

    def values() -> dict[str, int]:
        found = {STAYS: old}
        for other in tracer.changed_sizes() if size.is_open else ():
            found |= counts(old, other.old, other.now, tracer.describe(other))
        return found

    tracer.guess_last(size, f"{finding} of {old}, which may follow a size", values)
    return size


def expand(tracer: SizeTracer, node: Node) -> Axes:
    given, dims = tracer.read(node), tracer.dims(node.outputs[0])
    axes = [*(Size.fixed(1) for _ in range(len(dims) - len(given))), *given]
    skipped, live = (
        len(dims) - len(tracer.argument(node, "shape") or ()),
        tracer.live(node, "shape"),
    )
    for at, dim in enumerate(dims):
        size = live.get(at - skipped)
        if axes[at].old != dim:
            tracer.fix(node, [axes[at]], "broadcasts an axis")
            axes[at] = _count(tracer, node, at, dim, size)
        elif size and size.old == dim > 1:
            tracer.equate(node, axes[at], size)

    def wanted(shape: list[int]) -> list[int]:
        pairs = zip(shape, axes[skipped:], strict=True)
        return [1 if dim == 1 else size.now for dim, size in pairs]

    tracer.set_argument(node, "shape", wanted)
    return axes


def _counts(tracer: SizeTracer, node: Node, name: str) -> Axes:
    live, listed = tracer.live(node, name), tracer.argument(node, name) or ()
    sizes = [_count(tracer, node, at, old, live.get(at)) for at, old in enumerate(listed)]
    tracer.set_argument(node, name, lambda _: [size.now for size in sizes])
    return sizes


def tile(tracer: SizeTracer, node: Node) -> Axes:
    pairs = list(zip(_counts(tracer, node, "repeats"), tracer.read(node), strict=True))

    def edit() -> None:
        for at, (count, size) in enumerate(pairs):
            if count.is_open and size.moves:  # As often as it takes to reach some length?
                finding = f"{node} repeats axis {at} of {size.old} {count.old} times"
                tracer.doubt_if_moved([size], finding, count=count.old)

    tracer.edits.append(edit)
    return [product(size for size in pair if size.old != 1 or size.root) for pair in pairs]


def fill(tracer: SizeTracer, node: Node) -> Axes:
    return _counts(tracer, node, "input")


def range_(tracer: SizeTracer, node: Node) -> Axes:
    start, limit, delta = (tracer.number(node, name) for name in _BOUNDS)
    [old] = tracer.dims(node.outputs[0])
    live = [size for name in node.inputs for size in tracer.elements.get(name, ()) if size]

    def length() -> int:
        first, end, step = (tracer.current_argument(node, name)[0] for name in _BOUNDS)
        return max(math.ceil(float(end - first) / step), 0)

    if tracer.live(node, "limit"):
        is_plain = len(live) == 1 and (start, delta) == (0, 1) and isinstance(live[0].old, int)
        return live if is_plain else [tracer.derived(node, old, live, length)]
    size = _count(tracer, node, 0, old, None)

    def edit() -> None:
        if not size.moves:
            return
        if live or not (delta >= 1 and delta % 1 == 0 and 0 <= start <= 2 * delta):
            raise Unsupported(
                f"{node} counts from {start} to {limit} by {delta}, and nothing says how it "
                f"would for {size.now}: {MEND}"
            )
        end = Tensor.of(start + size.now * delta, tracer.type(node.inputs[1]).dtype)
        tracer.set_input(node, [1], end, f"its limit {limit} became {end.tolist()[0]}")

    tracer.edits.append(edit)
    return [size] if old != UNKNOWN_SIZE else tracer.unchanged(node.outputs[0])
