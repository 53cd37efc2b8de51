"""How a layout passes through an operator. Rules say what is legal, never what is worth doing.

A port is an index into an operator's inputs followed by its outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, cast

from gearsweep_workers.ir.dtypes import Shape
from gearsweep_workers.packing.recipes import (
    NEW_AXIS,
    Dims,
    Layout,
    arranged,
    as_is,
    block_sizes,
    is_filter_format,
    is_solid,
    storage_axes,
)


class Placement:
    """Where an operator's axes end up in a layout, for restating its arguments."""

    def __init__(self, frame: Layout, result: Shape) -> None:
        self.result = result
        """The stored shape of the first output."""
        self.is_blocked = frame.tiling is not None
        self._blocks = {frame.order[at]: size for at, size in block_sizes(frame).items()}
        stored = storage_axes(frame)
        self._stored = dict(zip(frame.order, stored, strict=True))
        self._rank = sum(map(len, stored))

    def axis(self, axis: int) -> int:
        """Return the stored axis; for one that is cut into blocks, that which counts them."""
        return self._stored[axis][0]

    def axes(self, axes: Collection[int]) -> list[int]:
        return [stored for axis in axes for stored in self._stored[axis]]

    def block(self, axis: int) -> int:
        return self._blocks.get(axis, 1)

    def per_axis(self, values: Sequence[Any], neutral: Any) -> list[Any]:
        """Reorder a list such as Tile's repeats: [1, 1, 2, 3] is [1, 2, 3, 1] in NHWC."""
        stored = [neutral] * self._rank
        for axis, value in enumerate(values):
            stored[self.axis(axis)] = value
        return stored


Restate = Callable[[Placement], dict[str, Any]]


class LayoutPlan(NamedTuple):
    """One way to run an operator. A port that is not listed keeps its own axis order."""

    layouts: Mapping[int, Layout]
    frame: Layout = Layout(())
    """The layout of the operator's own axes; it tells the plans of one operator apart."""
    rule: LayoutRule | None = None


UNCHANGED = LayoutPlan({})


class LayoutRule(Protocol):
    def offer(self, port: int, layout: Layout) -> LayoutPlan | None:
        """Return the plan that has a port in a layout, or None if there is none."""


@dataclass(slots=True, eq=False)
class Wished:
    """The formats that a target gives an operator, which then is no standard one."""

    layouts: Mapping[int, Layout]
    formats: Mapping[str, str]
    """The formats' names, by the attribute that states each."""

    @property
    def plan(self) -> LayoutPlan:
        return LayoutPlan(self.layouts, next(iter(self.layouts.values())), self)

    def offer(self, port: int, layout: Layout) -> LayoutPlan | None:
        return self.plan if self.layouts.get(port) == layout else None


class PadValues(IntEnum):
    """What an operator leaves in the padding of a blocked format.

    Padding is always finite, so that the zeros of a packed filter cancel it. In matrices and
    filters, whose products sum over it, it is always zero.
    """

    ZERO = 0
    FINITE = 1
    UNSAFE = 2


@dataclass(slots=True, eq=False)
class Aligned:
    """An operator whose ports share a frame of axes, which can be stored in any order."""

    frame: Shape
    shapes: Mapping[int, Shape]
    """The shape of each port that follows the frame."""
    padding: PadValues = PadValues.ZERO
    along: Collection[int] = ()
    """The axes that the operator works along, rather than element by element."""
    restate: Restate | None = None
    axes: Mapping[int, Dims] | None = None
    """For ports of a lower rank, the frame axes that they have. By default, the last ones."""
    spreads: bool = False
    """Whether a port of size 1 stands for a whole axis, as in a broadcast or a reduction."""
    takes: Callable[[Layout], bool] | None = None
    takes_blocks: Callable[[int, int], bool] | None = None
    """Whether the operator can work along an axis that is cut into blocks of a size."""

    _layouts: dict[Layout, dict[int, Layout] | None] = field(default_factory=dict, init=False)
    """By frame. Plans are not kept: they name their rule, and would form a cycle with it."""

    def offer(self, port: int, layout: Layout) -> LayoutPlan | None:
        frame = self._frame_layout(port, layout) if port in self.shapes else None
        if frame is None:
            return None
        try:
            layouts = self._layouts[frame]
        except KeyError:
            layouts = self._layouts[frame] = self._ports_in(frame)
        if layouts is None:
            return None
        return LayoutPlan(layouts, frame, self) if layouts else UNCHANGED

    def _ports_in(self, frame: Layout) -> dict[int, Layout] | None:
        if self.takes and not self.takes(frame):
            return None
        if frame == as_is(len(self.frame)):
            return {}
        if frame.tiling and not self._can_be_blocked(frame):
            return None
        stored = self._blocked if frame.tiling else self._plain
        return {port: stored(port, frame) for port in self.shapes}

    def _axes(self, port: int) -> Dims:
        if self.axes and port in self.axes:
            return self.axes[port]
        return as_is(len(self.frame)).order[len(self.frame) - len(self.shapes[port]) :]

    def _frame_layout(self, port: int, layout: Layout) -> Layout | None:
        is_whole = len(self.shapes[port]) == len(self.frame)
        if layout.tiling or (is_whole and len(layout.order) == len(self.frame)):
            return layout if is_whole else None
        axes = self._axes(port)
        order = list(range(len(self.frame)))  # Axes that the port lacks stay where they are.
        moved = (axes[axis] for axis in layout.order if axis != NEW_AXIS)
        for position, axis in zip(axes, moved, strict=True):
            order[position] = axis
        return Layout(tuple(order))

    def _own_order(self, port: int, frame: Layout) -> list[int]:
        axes = self._axes(port)
        return [axes.index(axis) if axis in axes else NEW_AXIS for axis in frame.order]

    def _plain(self, port: int, frame: Layout) -> Layout:
        if len(self.shapes[port]) == len(self.frame):
            return frame
        order = self._own_order(port, frame)
        if self.axes and port in self.axes:
            return Layout(tuple(axis for axis in order if axis != NEW_AXIS))
        # Broadcasting supplies the leading axes: a [C,1,1] bias is [1,1,C] in NHWC.
        first = next(at for at, axis in enumerate(order) if axis != NEW_AXIS)
        return Layout(tuple(order[first:]))

    def _blocked(self, port: int, frame: Layout) -> Layout:
        assert frame.tiling
        order, tiling, shape = self._own_order(port, frame), frame.tiling, self.shapes[port]
        blocks = block_sizes(frame)
        for at in blocks if self.spreads else ():
            is_single = order[at] == NEW_AXIS or shape[order[at]] == 1
            if is_single and frame.order[at] != NEW_AXIS and self.frame[frame.order[at]] != 1:
                tiling = tiling._replace(c0=1) if at == max(blocks) else tiling._replace(rows=1)
        return Layout(tuple(order), tiling)

    def _can_be_blocked(self, frame: Layout) -> bool:
        assert frame.tiling
        if not all(map(is_solid, (self.frame, *self.shapes.values()))):
            return False
        if self.axes and not self.spreads:
            return False
        is_filter = is_filter_format(frame.tiling.name)
        if is_filter and (self.restate or self.along or set(self.shapes.values()) != {self.frame}):
            return False
        for at, size in block_sizes(frame).items():
            axis = frame.order[at]
            if axis in self.along and not (self.takes_blocks and self.takes_blocks(axis, size)):
                return False
        worst = PadValues.ZERO if len(block_sizes(frame)) > 1 else PadValues.FINITE
        return self.padding <= worst or not (self._padded_axes(frame) or frame.tiling.groups > 1)

    def _padded_axes(self, frame: Layout) -> list[int]:
        sizes = cast(Dims, arranged(self.frame, frame.order, 1))
        return [frame.order[at] for at, block in block_sizes(frame).items() if sizes[at] % block]

    def sums_padding(self, frame: Layout) -> bool:
        """Say whether the result is right only if the first input's padding is zero."""
        return self.spreads and any(axis in self.along for axis in self._padded_axes(frame))


def is_plain(layout: Layout) -> bool:
    return layout.tiling is None


Groups = tuple[tuple[Dims, Dims], ...]


@lru_cache(maxsize=1024)
def axis_groups(before: Dims, after: Dims) -> Groups:
    """Pair the runs of axes that a Reshape turns into each other.

    [N,6,H,W] to [N,2,3,H,W] pairs (0,) with (0,), (1,) with (1, 2), (2,) with (3,), and so on.
    """
    groups: list[tuple[Dims, Dims]] = []
    i = j = 0
    while i < len(before) and j < len(after):
        first_i, first_j, left, right = i, j, before[i], after[j]
        while left != right:
            if left < right:
                left *= before[i := i + 1]
            else:
                right *= after[j := j + 1]
        i, j = i + 1, j + 1
        groups.append((tuple(range(first_i, i)), tuple(range(first_j, j))))
    ours, theirs = groups.pop() if groups else ((), ())  # Trailing 1s join the last group.
    return (*groups, ((*ours, *range(i, len(before))), (*theirs, *range(j, len(after)))))


@dataclass(slots=True, eq=False)
class Regrouped:
    """A Reshape. It can run in any order that keeps together the axes that it splits or merges."""

    shapes: Mapping[int, Dims]

    def offer(self, port: int, layout: Layout) -> LayoutPlan | None:
        if port not in self.shapes or layout.tiling:
            return None
        (other,) = self.shapes.keys() - {port}
        order = _regrouped(self.shapes[port], self.shapes[other], layout.order)
        if order is None:
            return None
        layouts = {port: Layout(tuple(a for a in layout.order if a != NEW_AXIS)), other: order}
        return LayoutPlan(layouts, Layout(layouts[0].order + layouts[max(layouts)].order), self)


@lru_cache(maxsize=1024)
def _regrouped(shape: Dims, other: Dims, order: Dims) -> Layout | None:
    solid = [axis for axis in order if axis != NEW_AXIS and shape[axis] != 1]
    placed = []
    for ours, theirs in axis_groups(shape, other):
        run = [axis for axis in ours if shape[axis] != 1]
        if run and solid[solid.index(run[0]) :][: len(run)] != run:
            return None
        placed.append((order.index((run or ours)[0]) if ours else 0, theirs))
    return Layout(tuple(axis for _, theirs in sorted(placed) for axis in theirs))
